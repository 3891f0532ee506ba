#include "server/refused_fields.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace moerun::server {
namespace {

constexpr unsigned only(Api api) {
  return 1U << static_cast<unsigned>(api);
}

constexpr unsigned kOneChoice = only(Api::responses) | only(Api::messages);
constexpr unsigned kConversations = only(Api::chat) | kOneChoice;
constexpr unsigned kGenerations = only(Api::completions) | kConversations;

constexpr std::string_view kSampler =
    "is not supported: sampling has a temperature, top_k, top_p, min_p and three penalties";
constexpr std::string_view kPlain = "is not supported";
constexpr std::string_view kOnlyText = "is not supported: this model reads and writes only text";
constexpr std::string_view kNeverCut = "is not supported: a prompt is never cut or compacted";
constexpr std::string_view kOtherRoute = "is not supported on this route";

struct Refusal {
  std::string_view path;  // Names, joined by dots.
  std::string_view complaint;
  std::string_view harmless = "[]";  // A JSON list of the values that ask for nothing.
  unsigned apis = kGenerations;
};

constexpr std::string_view kFalse = "[false]";
constexpr std::string_view kTrue = "[true]";
constexpr std::string_view kZero = "[0, false]";
constexpr std::string_view kOne = "[1]";
constexpr std::string_view kOff = "[-1, 0]";

// A field that only tunes one of these, such as mirostat_tau, needs no row.
constexpr auto kRefusals = std::to_array<Refusal>({
    {"structural_tag", kPlain},
    {"structured_outputs.structural_tag", kPlain},
    {"structured_outputs.whitespace_pattern", kPlain},
    {"structured_outputs.disable_any_whitespace", kPlain, kFalse},
    {"allowed_token_ids", "is not supported: use 'logit_bias'"},
    {"bad_words", "is not supported: use 'logit_bias'"},

    {"best_of", kSampler, kOne},
    {"use_beam_search", kSampler, kFalse},
    {"logits_processors", kSampler},
    {"vllm_xargs", kSampler},
    {"repetition_detection", kSampler},
    {"samplers", kSampler},
    {"min_keep", kSampler, "[0, 1]"},
    {"typical_p", kSampler, kOne},
    {"tfs_z", kSampler, kOne},
    {"top_n_sigma", kSampler, kOff},
    {"dynatemp_range", kSampler, kZero},
    {"dry_multiplier", kSampler, kZero},
    {"xtc_probability", kSampler, kZero},
    {"mirostat", kSampler, kZero},
    {"adaptive_target", kSampler, "[-1]"},
    {"repeat_penalty", "is not supported: use 'repetition_penalty'", kOne},
    {"repeat_last_n", "is not supported: a penalty counts the whole text", "[-1]"},

    {"audio", kOnlyText},
    {"modalities", kOnlyText, R"([["text"]])"},
    {"prompt_embeds", kOnlyText},
    {"image_data", kOnlyText},

    {"truncation", kNeverCut, R"(["disabled"])"},
    {"truncate_prompt_tokens", kNeverCut},
    {"compaction", kNeverCut},
    {"context_management", kNeverCut, "[]", kGenerations & ~only(Api::messages)},

    {"previous_response_id", kStateless},
    {"conversation", kStateless},
    {"prompt.id", kStateless},
    {"background", kStateless, kFalse},
    {"container", kStateless},
    {"thread", kStateless},
    {"resumption", kStateless},

    {"suffix", "is not supported: write the model's fill-in tokens in the prompt"},
    {"functions", "is not supported: use 'tools'"},
    {"function_call", "is not supported: use 'tool_choice'", R"(["auto", "none"])"},
    {"documents", "is not supported: put their text in a message"},
    {"chat_template", "is not supported: start the server with --chat-template"},
    {"add_special_tokens", "is not supported: the template writes them", kFalse, kConversations},
    {"skip_special_tokens", kPlain, kFalse},
    {"spaces_between_special_tokens", kPlain, kFalse},
    {"include_stop_str_in_output", kPlain, kFalse},
    {"include_reasoning", kPlain, kTrue},
    {"reasoning_format", kPlain, R"(["auto", "deepseek"])"},
    {"reasoning.mode", kPlain, R"(["standard"])"},
    {"reasoning.experimental", kPlain},
    {"thinking_forced_open", kPlain, kFalse},
    {"parse_tool_calls", kPlain, kTrue},
    {"output_config.task_budget", kPlain},
    {"prompt_cache_options.prewarm", kPlain, kFalse},
    {"web_search_options", kPlain},
    {"mcp_servers", kPlain},
    {"moderation", kPlain},
    {"lora", kPlain},
    {"n_indent", kPlain, kOff},
    {"t_max_predict_ms", kPlain, kOff},
    {"response_fields", kPlain},
    {"return_token_ids", kPlain, kFalse},
    {"return_tokens", kPlain, kFalse},
    {"return_tokens_as_token_ids", kPlain, kFalse},
    {"logprob_token_ids", kPlain},
    {"post_sampling_probs", kPlain, kFalse},
    {"prompt_logprobs", "is not supported: use 'echo' and 'logprobs' in a completion"},
    {"n_probs", "is not supported: use 'logprobs'", kZero},
    {"n_cmpl", "is not supported: use 'n'", kOne},

    {"n", kOtherRoute, kOne, kOneChoice},
    {"logprobs", kOtherRoute, kZero, kOneChoice},
    {"top_logprobs", kOtherRoute, kZero, kOneChoice | only(Api::completions)},
    {"echo", kOtherRoute, kFalse, kConversations},
    {"continue_final_message", kOtherRoute, kFalse, only(Api::completions)},

    {"add_special", "is not supported: use 'add_special_tokens'", "[]", only(Api::tokenizer)},
    {"parse_special", kPlain, kTrue, only(Api::tokenizer)},
    {"with_pieces", kPlain, kFalse, only(Api::tokenizer)},
    {"return_token_strs", kPlain, kFalse, only(Api::tokenizer)},
});

// Null if it is absent, or in what is no object.
const Json& find(const Json& object, std::string_view path) {
  const std::size_t dot = path.find('.');
  const Json& first = field(object, path.substr(0, dot));
  return dot == path.npos ? first : find(first, path.substr(dot + 1));
}

// An object may leave out members of the harmless one, and have empty ones besides.
bool asks_nothing(const Json& value, const Json& harmless) {
  if (value.is_object()) {
    const auto& members = value.get_ref<const Json::object_t&>();
    return std::ranges::all_of(members, [&](const auto& member) {
      return asks_nothing(member.second, field(harmless, member.first));
    });
  }
  const bool is_empty =
      value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
  return is_empty || value == harmless;
}

}  // namespace

void refuse_fields(const Field& object, Api api) {
  for (const Refusal& refusal : kRefusals) {
    const Json& value = find(object.json(), refusal.path);
    if ((refusal.apis & only(api)) == 0 || asks_nothing(value, Json())) {
      continue;
    }
    const Json harmless = parse_json(refusal.harmless, refusal.path);
    if (std::ranges::none_of(harmless, [&](const Json& one) { return asks_nothing(value, one); })) {
      object.member(refusal.path, value).reject(refusal.complaint);
    }
  }
}

}  // namespace moerun::server
