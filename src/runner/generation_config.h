// How a checkpoint asks to be sampled and stopped.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "backend/sampling.h"
#include "checkpoint/checkpoint.h"

namespace moerun {

// A fractional field of SamplingRule, with the values that a config or a user may give it.
struct SamplingParameter {
  std::string_view name;  // In generation_config.json.
  float SamplingRule::* field;
  double lowest;
  double highest;
  std::string_view meaning;
};

constexpr std::array<SamplingParameter, 6> kSamplingParameters{{
    {"temperature", &SamplingRule::temperature, 0, 100, "0 always takes the likeliest token"},
    {"top_p", &SamplingRule::top_p, 0, 1, "Keep the likeliest tokens that hold this probability"},
    {"min_p", &SamplingRule::min_p, 0, 1, "Keep tokens at least this likely, relative to the best"},
    {"repetition_penalty", &SamplingRule::repetition_penalty, 0.01, 100,
     "Divides the logits of tokens in the prompt or the reply; 1 is off"},
    {"presence_penalty", &SamplingRule::presence_penalty, -100, 100,
     "Taken from the logits of tokens in the reply"},
    {"frequency_penalty", &SamplingRule::frequency_penalty, -100, 100,
     "Taken from a logit for each time that its token is in the reply"},
}};

struct GenerationConfig {
  SamplingRule sampling;  // Greedy unless the checkpoint sets do_sample.
  std::vector<TokenId> stop_tokens;
};

using TokenFinder = std::function<std::optional<TokenId>(std::string_view token_text)>;

// Reads generation_config.json, and the stop tokens of config.json and tokenizer_config.json too.
// Any of them may be absent. Throws an Error that names the file and the field of a bad value.
GenerationConfig read_generation_config(const Checkpoint& checkpoint,
                                        const TokenFinder& find_token);

}  // namespace moerun
