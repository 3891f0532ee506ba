// What a user may choose, through any front end.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/cache_layout.h"
#include "backend/sampling.h"
#include "base/error.h"
#include "base/json_field.h"
#include "checkpoint/quantization.h"
#include "engine/draft_mode.h"

namespace moerun {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSequences = 4096;

// The fault is in what the caller passed, and not in the checkpoint or the machine.
class BadArgument : public Error {
 public:
  explicit BadArgument(const std::string& message, std::string field_path = "")
      : Error(message), field(std::move(field_path)) {}

  std::string field;  // Of a chat request, if the fault is in one.
};

// Calls `work`, whose every Error is the caller's fault.
template <class Work>
auto blaming_caller(const Work& work) {
  try {
    return work();
  } catch (const FieldError& error) {
    throw BadArgument(error.what(), error.path);
  } catch (const Error& error) {
    throw BadArgument(error.what());
  }
}

struct ModelOptions {
  std::string model;  // A path or a hub id; empty if synthetic.
  std::optional<std::string> synthetic;
  int layers = 0;
  std::optional<Quantization> quantize;
  std::string device = "auto";
  int threads = 0;
  std::optional<int> context;
  std::optional<std::int64_t> gpu_memory;  // Bytes of each card.
  CacheType cache_type = CacheType::bf16;
  DraftMode draft = DraftMode::automatic;
};

// "bf16" or "q8". Throws a BadArgument for any other name.
CacheType parse_cache_type(std::string_view name);
std::string_view cache_type_name(CacheType type);

// "auto", "off", "ngram" or "mtp", likewise.
DraftMode parse_draft_mode(std::string_view name);
std::string_view draft_mode_name(DraftMode mode);

// What the user set, over the defaults.
struct SamplingOptions {
  std::map<int, float> parameters;  // By index in kSamplingParameters.
  std::optional<int> top_k;
  std::optional<std::uint64_t> seed;

  [[nodiscard]] SamplingRule applied_to(SamplingRule rule) const;
};

// The options with those that a request or a generation_config.json has, which are all but a seed.
SamplingOptions read_sampling(const Field& object, SamplingOptions options = {});

struct ReplyOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;
  std::vector<std::string> stops;
  std::vector<TokenId> stop_tokens{};  // Besides the model's.
  int copies = 1;                      // Choices for each prompt, whose seeds count up.
  bool keeps_tokens = true;            // False to score a prompt alone. One token is still drawn.
  bool ends_at_first_call = false;

  // As a Request's.
  std::optional<int> top_logprobs{};
  bool prompt_logprobs = false;
  std::string cache_scope{};
  std::vector<TokenBias> biases{};
  int min_tokens = 0;

  bool ignores_eos = false;  // The model's own stop tokens, unless the reply is constrained.
};

struct ConversationOptions : ReplyOptions {
  std::optional<std::string> system;
  std::optional<bool> think;
};

// Each throws a BadArgument that names the option at fault.
void check_options(const ModelOptions& options, int parallel);
void check_options(const ReplyOptions& options);

}  // namespace moerun
