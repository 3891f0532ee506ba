#include "api/options.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "runner/generation_config.h"

namespace moerun::api {
namespace {

// A new field must not land in what was padding, where an older caller leaves anything.
static_assert(sizeof(moerun_load_options) == offsetof(moerun_load_options, draft) + sizeof(void*));
static_assert(sizeof(moerun_generate_options) ==
              offsetof(moerun_generate_options, schema) + sizeof(void*));

// Beyond any release, so most likely never set.
constexpr std::size_t kMaxStructBytes = 1024;

void check_size(std::size_t size) {
  if (size == 0 || size > kMaxStructBytes || size % sizeof size != 0) {
    throw BadArgument(fmt::format("the options' size is {}: set it to their sizeof", size));
  }
}

template <class Options>
Options laid_over(Options defaults, const Options* given) {
  if (given == nullptr) {
    return defaults;
  }
  check_size(given->size);
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  const std::size_t known = std::min(bytes.size(), sizeof defaults);
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    throw BadArgument(fmt::format("an option is set that moerun {} lacks", moerun_version()));
  }
  std::memcpy(&defaults, given, known);
  return defaults;
}

moerun_generate_options defaults_of(const SamplingRule& rule) {
  return {.size = sizeof(moerun_generate_options),
          .max_tokens = INT32_MAX,
          .top_k = rule.top_k,
          .temperature = rule.temperature,
          .top_p = rule.top_p,
          .min_p = rule.min_p,
          .repetition_penalty = rule.repetition_penalty,
          .presence_penalty = rule.presence_penalty,
          .frequency_penalty = rule.frequency_penalty,
          .seed = MOERUN_RANDOM_SEED,
          .stops = nullptr,
          .schema = nullptr};
}

}  // namespace

moerun_load_options completed(const moerun_load_options* given) {
  return laid_over(moerun_load_options{}, given);
}

moerun_generate_options completed(const moerun_generate_options* given, const SamplingRule& rule) {
  return laid_over(defaults_of(rule), given);
}

void write_defaults(moerun_generate_options& options, const SamplingRule& rule) {
  moerun_generate_options defaults = defaults_of(rule);
  defaults.size = options.size;
  check_size(defaults.size);
  std::memset(&options, 0, defaults.size);
  std::memcpy(&options, &defaults, std::min(defaults.size, sizeof defaults));
}

std::optional<std::string> optional_text(const char* text) {
  return text == nullptr ? std::nullopt : std::optional<std::string>(text);
}

ModelOptions model_options(const char* model, const moerun_load_options& options) {
  ModelOptions result;
  result.model = model;
  result.device = optional_text(options.device).value_or(result.device);
  result.threads = options.threads;
  if (options.quantize != nullptr) {
    result.quantize = blaming_caller([&] { return parse_quantization(options.quantize); });
  }
  if (options.context != 0) {
    result.context = options.context;
  }
  if (options.gpu_memory != 0) {
    result.gpu_memory = options.gpu_memory;
  }
  if (options.cache_type != nullptr) {
    result.cache_type = parse_cache_type(options.cache_type);
  }
  if (options.draft != nullptr) {
    result.draft = parse_draft_mode(options.draft);
  }
  return result;
}

ReplyOptions reply_options(const moerun_generate_options& options) {
  const SamplingRule rule{.temperature = options.temperature,
                          .top_p = options.top_p,
                          .min_p = options.min_p,
                          .repetition_penalty = options.repetition_penalty,
                          .presence_penalty = options.presence_penalty,
                          .frequency_penalty = options.frequency_penalty};
  ReplyOptions result;
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    result.sampling.parameters[index] = rule.*kSamplingParameters.at(index).field;
  }
  result.sampling.top_k = options.top_k;
  if (options.seed != MOERUN_RANDOM_SEED) {
    result.sampling.seed = options.seed;
  }
  result.max_tokens = options.max_tokens;
  for (const char* const* stop = options.stops; stop != nullptr && *stop != nullptr; ++stop) {
    result.stops.emplace_back(*stop);
  }
  return result;
}

}  // namespace moerun::api
