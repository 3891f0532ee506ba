#include "runner/options.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "engine/capacity.h"
#include "runner/generation_config.h"

namespace moerun {
namespace {

// By DraftMode.
constexpr std::array<std::string_view, 4> kDraftModeNames{"off", "auto", "ngram", "mtp"};

template <class Number>
void check_range(std::string_view name, Number value, Number lowest, Number highest) {
  if (!(value >= lowest && value <= highest)) {
    throw BadArgument(
        fmt::format("{} must be from {} to {}, not {}", name, lowest, highest, value));
  }
}

}  // namespace

CacheType parse_cache_type(std::string_view name) {
  for (const CacheType type : {CacheType::bf16, CacheType::q8}) {
    if (name == cache_type_name(type)) {
      return type;
    }
  }
  throw BadArgument(fmt::format("the cache type must be bf16 or q8, not '{}'", name));
}

std::string_view cache_type_name(CacheType type) {
  return type == CacheType::q8 ? "q8" : "bf16";
}

DraftMode parse_draft_mode(std::string_view name) {
  const auto* const found = std::ranges::find(kDraftModeNames, name);
  if (found == kDraftModeNames.end()) {
    throw BadArgument(fmt::format("draft must be auto, off, ngram or mtp, not '{}'", name));
  }
  return static_cast<DraftMode>(found - kDraftModeNames.begin());
}

std::string_view draft_mode_name(DraftMode mode) {
  return kDraftModeNames.at(static_cast<std::size_t>(mode));
}

SamplingRule SamplingOptions::applied_to(SamplingRule rule) const {
  // A filter would do nothing to a greedy rule, so it asks for sampling unless a temperature
  // follows.
  const bool filters = top_k || std::ranges::any_of(parameters, [](const auto& given) {
                         const auto field = kSamplingParameters.at(given.first).field;
                         return field == &SamplingRule::top_p || field == &SamplingRule::min_p;
                       });
  if (filters && rule.temperature == 0) {
    rule.temperature = 1;
  }
  for (const auto& [index, value] : parameters) {
    rule.*kSamplingParameters.at(index).field = value;
  }
  rule.top_k = top_k.value_or(rule.top_k);
  rule.seed = seed.value_or(rule.seed);
  return rule;
}

SamplingOptions read_sampling(const Field& object, SamplingOptions options) {
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    const SamplingParameter& parameter = kSamplingParameters.at(index);
    if (const Field value = object[parameter.name]) {
      options.parameters[index] =
          static_cast<float>(value.number(parameter.lowest, parameter.highest));
    }
  }
  if (const Field top_k = object["top_k"]) {
    options.top_k = std::max(top_k.integer(-1), 0);
  }
  return options;
}

void check_options(const ModelOptions& options, int parallel) {
  if (!is_device_name(options.device)) {
    throw BadArgument(fmt::format("'{}' is not the name of a device, such as auto, cpu or cuda:0",
                                  options.device));
  }
  check_range("threads", options.threads, 0, kMaxThreads);
  check_range("context", options.context.value_or(1), 1, kMaxContext);
  if (options.gpu_memory.value_or(1) < 1) {
    throw BadArgument(fmt::format("gpu_memory must be positive, not {}", *options.gpu_memory));
  }
  check_range("parallel", parallel, 1, kMaxSequences);
}

void check_options(const ReplyOptions& options) {
  for (const auto& [index, value] : options.sampling.parameters) {
    const SamplingParameter& parameter = kSamplingParameters.at(index);
    check_range(parameter.name, value, static_cast<float>(parameter.lowest),
                static_cast<float>(parameter.highest));
  }
  constexpr int kMost = std::numeric_limits<int>::max();
  check_range("top_k", options.sampling.top_k.value_or(0), 0, kMost);
  check_range("max_tokens", options.max_tokens.value_or(1), 1, kMost);
  if (std::ranges::any_of(options.stops, &std::string::empty)) {
    throw BadArgument("a stop string cannot be empty");
  }
}

}  // namespace moerun
