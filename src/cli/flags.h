// How a flag's value is read, and the flags that several commands have. CLI11 is slow to compile,
// so main.cpp alone includes this.
#pragma once

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>

#include "backend/device.h"
#include "base/fail.h"
#include "base/parse_number.h"
#include "base/size_text.h"
#include "checkpoint/quantization.h"
#include "checkpoint/synthetic_weights.h"
#include "cli/commands.h"
#include "cli/values.h"
#include "engine/capacity.h"
#include "runner/generation_config.h"
#include "server/access.h"

namespace moerun::cli {

constexpr const char* kModelHelp = "A folder, a GGUF file, or a Hugging Face OWNER/NAME[:TAG]";
constexpr const char* kTemplateHelp = "A Jinja chat template to use in place of the model's";

// Takes a flag's value exactly as typed. An Error that it throws is wrong usage.
using Reader = std::function<void(const std::string& value)>;

inline CLI::Option* add_value(CLI::App& command, const std::string& flag,
                              const std::string& placeholder, const std::string& help,
                              Reader read) {
  const auto take = [read = std::move(read), flag](const CLI::results_t& values) {
    try {
      std::ranges::for_each(values, read);
    } catch (const Error& error) {
      throw CLI::ValidationError(flag, error.what());
    }
    return true;
  };
  return command.add_option(flag, CLI::callback_t(take), help)->type_name(placeholder);
}

template <class Target>
Reader text_into(Target& target) {
  return [&target](const std::string& value) { target = value; };
}

template <class Target>
Reader nonempty_into(Target& target) {
  return [&target](const std::string& value) {
    if (value.empty()) {
      fail("it cannot be empty");
    }
    target = value;
  };
}

template <class Target>
Reader count_into(Target& target, int lowest, int highest = kMaxContext) {
  return [=, &target](const std::string& value) { target = number_within(value, lowest, highest); };
}

// A number of tokens, as "4096" or "32k".
inline int context_from(std::string_view text) {
  constexpr int kThousand = 1024;
  const bool is_short = text.ends_with('k') || text.ends_with('K');
  const int unit = is_short ? kThousand : 1;
  const std::optional<int> count = parse_number<int>(text.substr(0, text.size() - is_short));
  if (!count || *count < 1 || *count > kMaxContext / unit) {
    fail("'{}' is not a whole number from 1 to {}, such as 4096 or 32k", text, kMaxContext);
  }
  return *count * unit;
}

inline void require_one_of(const CLI::Option* first, const CLI::Option* second) {
  if (first->empty() && second->empty()) {
    throw CLI::RequiredError(first->get_name() + " or " + second->get_name());
  }
}

inline CLI::Option* add_device(CLI::App& command, std::string& device) {
  const auto read = [&](const std::string& name) {
    if (!is_device_name(name)) {
      fail(
          "'{}' is not auto, cuda, cuda:N, hip, hip:N, cpu or reference, nor a list like "
          "cuda:0,cuda:1",
          name);
    }
    device = name;
  };
  return add_value(command, "--device", "NAME",
                   "auto (default), cuda[:N], hip[:N], cpu, reference, or cuda:0,cuda:1", read);
}

inline CLI::Option* add_threads(CLI::App& command, int& threads) {
  return add_value(command, "--threads", "N", "CPU threads (default: the physical cores)",
                   count_into(threads, 1, kMaxThreads));
}

inline void add_device_flags(CLI::App& command, ModelOptions& options) {
  const auto read_format = [&](const std::string& name) {
    const bool is_any_format = options.synthetic && name != Quantization::q4m().name();
    options.quantize = is_any_format ? parse_synthetic_format(name) : parse_quantization(name);
  };
  const auto read_context = [&](const std::string& text) { options.context = context_from(text); };
  const auto read_memory = [&](const std::string& size) {
    options.gpu_memory = parse_size(size, "it");
  };
  const auto read_cache_type = [&](const std::string& name) {
    options.cache_type = parse_cache_type(name);
  };
  for (CLI::Option* option : {
           add_device(command, options.device),
           add_threads(command, options.threads),
           add_value(command, "--context", "N",
                     "The longest sequence, as 32k (default: the model's own, or what fits)",
                     read_context),
           add_value(command, "--gpu-memory", "SIZE",
                     "The most to take of each card, as 10GB (default: what is free)", read_memory),
           add_value(command, "--cache-type", "TYPE", "Keys and values as bf16 (default) or q8",
                     read_cache_type),
           add_value(command, "--quantize", "FORMAT",
                     "Quantize float weights while loading: q4m, q8, mxfp4, ...", read_format),
       }) {
    option->group("Model");
  }
}

inline void add_draft(CLI::App& command, ModelOptions& options) {
  add_value(command, "--draft", "MODE",
            fmt::format("Guess tokens ahead: auto, off, ngram or mtp (default: {})",
                        draft_mode_name(options.draft)),
            [&](const std::string& name) { options.draft = parse_draft_mode(name); })
      ->group("Model");
}

// MODEL, or random weights in its place.
inline void add_model_or_synthetic(CLI::App& command, ModelOptions& options) {
  CLI::Option* model = add_value(command, "MODEL", "", kModelHelp, text_into(options.model));
  CLI::Option* synthetic =
      add_value(command, "--synthetic", "CONFIG", "Random weights at the shapes of a config.json",
                text_into(options.synthetic));
  synthetic->excludes(model)->group("Model");
  add_value(command, "--layers", "N", "Keep the first N layers", count_into(options.layers, 1))
      ->needs(synthetic)
      ->group("Model");
  add_device_flags(command, options);
  command.parse_complete_callback([=] { require_one_of(model, synthetic); });
}

inline void add_sampling_flags(CLI::App& command, SamplingOptions& options,
                               const std::string& group) {
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    const SamplingParameter& parameter = kSamplingParameters.at(index);
    std::string flag = fmt::format("--{}", parameter.name);
    std::ranges::replace(flag, '_', '-');
    const auto read = [&, index](const std::string& value) {
      options.parameters[index] = number_within(value, parameter.lowest, parameter.highest);
    };
    add_value(command, flag, "X", std::string(parameter.meaning), read)->group(group);
  }
  add_value(command, "--top-k", "N", "Keep the N likeliest tokens; 0 keeps all",
            count_into(options.top_k, 0))
      ->group(group);
  const auto read_seed = [&](const std::string& value) {
    options.seed =
        number_within<std::uint64_t>(value, 0, std::numeric_limits<std::uint64_t>::max());
  };
  add_value(command, "--seed", "N", "The same seed draws the same tokens", read_seed)->group(group);
}

inline void add_reply_flags(CLI::App& command, ChatOptions& options) {
  add_draft(command, options.model);
  add_value(command, "-n,--max-tokens", "N", "The longest reply (default: until it stops)",
            count_into(options.max_tokens, 1));
  add_value(command, "--system", "TEXT", "A system message", text_into(options.system));
  const auto read_think = [&](const std::string& value) { options.think = is_on(value); };
  add_value(command, "--think", "on|off", "Reason before answering, if the template can switch",
            read_think);
  add_value(command, "--chat-template", "FILE", kTemplateHelp, text_into(options.chat_template));
  const auto read_stop = [&](const std::string& value) {
    if (value.empty()) {
      fail("a stop string cannot be empty");
    }
    options.stops.push_back(value);
  };
  add_value(command, "--stop", "TEXT", "End the reply before this text; may repeat", read_stop)
      ->take_all();
  add_sampling_flags(command, options.sampling, "Sampling (default: generation_config.json)");
}

inline void add_access_flags(CLI::App& command, ServeOptions& options) {
  add_value(command, "--api-key", "KEY", "A key that clients must send (default: $MOERUN_API_KEY)",
            nonempty_into(options.api_key));
  add_value(command, "--api-key-file", "FILE", "Keys, one a line; each has its own prefix cache",
            nonempty_into(options.api_key_file));
  const auto read_origin = [&](const std::string& value) {
    options.origins.push_back(server::parse_origin(value));
  };
  add_value(command, "--allow-origin", "ORIGIN", "Let its pages call without a key; may repeat",
            read_origin)
      ->take_all();
}

inline void add_operating_flags(CLI::App& command, ServeOptions& options) {
  constexpr int kLeastMib = 16;
  constexpr double kLongestDrain = 86'400;
  add_value(command, "--request-memory", "MIB", "For all requests and answers (default: 256)",
            count_into(options.request_memory_mib, kLeastMib));
  const auto read_drain = [&](const std::string& value) {
    options.drain_seconds = number_within(value, 0.0, double{kLongestDrain});
  };
  add_value(command, "--drain", "SECONDS", "For open requests after SIGTERM (default: 30)",
            read_drain);
  const auto read_log = [&](const std::string& value) {
    if (value != "text" && value != "json" && value != "off") {
      fail("'{}' is not text, json or off", value);
    }
    options.log = value;
  };
  add_value(command, "--log", "FORMAT", "A line for each request: text (default), json or off",
            read_log);
}

}  // namespace moerun::cli
