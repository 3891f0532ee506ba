#include "text/chat/conventions.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace moerun::chat {
namespace {

// A tag that gives each markup away. Harmony's is first because it decides more than calls.
constexpr std::array<std::pair<std::string_view, Markup>, 7> kSigns{{
    {"<|channel|>", Markup::harmony},
    {"<|tool_call|>", Markup::json_list},
    {"<tool_call>", Markup::tagged},
    {"<|tool_call_start|>", Markup::tagged_python},
    {"<|tool_list_start|>", Markup::tagged_python},
    {"<|header_start|>", Markup::bare},
    {"<|start_header_id|>", Markup::bare},
}};

// So that all the probes of a template that never ends cost less than one rendering.
constexpr std::int64_t kProbeSteps = jinja::kMaxSteps / 20;

constexpr std::string_view kUser = R"({"role": "user", "content": "Hello"})";
constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "probe_tool",
    "description": "A tool", "parameters": {"type": "object", "properties": {}}}}])";

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

Markup find_markup(const std::string& source, const Tokenizer& tokenizer) {
  for (const auto& [tag, markup] : kSigns) {
    if (contains(source, tag)) {
      return markup;
    }
  }
  // Some templates list the tools and leave the form of a call to the model.
  for (const auto& [tag, markup] : kSigns) {
    if (markup != Markup::harmony && tokenizer.find(tag)) {
      return markup;
    }
  }
  return Markup::none;
}

std::string probe(const ChatTemplate& chat_template, std::string_view messages,
                  std::string_view tools = "null") {
  const std::string request = fmt::format(R"({{"messages": [{}], "tools": {}}})", messages, tools);
  return try_render(chat_template, parse_json(request, "a probe"), kProbeSteps);
}

int count_calls_per_message(const ChatTemplate& chat_template) {
  std::string calls;
  for (int count = 0; count < 2; ++count) {
    const std::string name = fmt::format("probe_call_{}", count);
    calls += fmt::format(R"({}{{"id": "abcdefgh{}", "type": "function", )"
                         R"("function": {{"name": "{}", "arguments": {{}}}}}})",
                         count == 0 ? "" : ",", count, name);
    const std::string messages = fmt::format(
        R"({}, {{"role": "assistant", "content": "", "tool_calls": [{}]}})", kUser, calls);
    if (!contains(probe(chat_template, messages, kTools), name)) {
      return count;
    }
  }
  return 2;
}

// The special token that closes an assistant's message, which configs do not always list.
std::optional<TokenId> find_end_of_turn(const ChatTemplate& chat_template,
                                        const Tokenizer& tokenizer) {
  constexpr std::string_view kReply = "probe_reply";
  const std::string text =
      probe(chat_template,
            fmt::format(R"({0}, {{"role": "assistant", "content": "{1}"}}, {0})", kUser, kReply));
  const std::size_t start = text.find(kReply);
  if (start == text.npos) {
    return std::nullopt;
  }
  const std::vector<TokenId> after = tokenizer.encode(text.substr(start + kReply.size()));
  return !after.empty() && tokenizer.is_special(after[0]) ? std::optional(after[0]) : std::nullopt;
}

std::vector<TokenId> find_stop_tokens(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                      Markup markup) {
  // Harmony's <|end|> closes one message of several.
  const std::vector<std::optional<TokenId>> found =
      markup == Markup::harmony
          ? std::vector{tokenizer.find("<|call|>"), tokenizer.find("<|return|>")}
          : std::vector{find_end_of_turn(chat_template, tokenizer)};
  std::vector<TokenId> tokens;
  for (const std::optional<TokenId>& token : found) {
    if (token) {
      tokens.push_back(*token);
    }
  }
  return tokens;
}

}  // namespace

std::string try_render(const ChatTemplate& chat_template, const Json& request,
                       std::int64_t max_steps) {
  try {
    return chat_template.render(request, max_steps);
  } catch (const Error&) {
    return "";
  }
}

Conventions find_conventions(const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  const std::string source = chat_template.source(false) + chat_template.source(true);
  const std::string with_system =
      fmt::format(R"({{"role": "system", "content": "probe_system"}}, {})", kUser);
  Conventions found;
  found.markup = find_markup(source, tokenizer);
  found.may_think = contains(source, "think>") || tokenizer.find("<think>");
  found.takes_tools =
      found.markup != Markup::none && contains(probe(chat_template, kUser, kTools), "probe_tool");
  // A template that rejects even one message shows nothing about what else it rejects.
  const bool is_unknown = probe(chat_template, kUser).empty();
  found.takes_system = is_unknown || contains(probe(chat_template, with_system), "probe_system");
  found.takes_repeated_roles =
      is_unknown || !probe(chat_template, fmt::format("{0}, {0}", kUser)).empty();
  found.calls_per_message = count_calls_per_message(chat_template);
  found.stop_tokens = find_stop_tokens(chat_template, tokenizer, found.markup);
  return found;
}

}  // namespace moerun::chat
