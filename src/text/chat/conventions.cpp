#include "text/chat/conventions.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>

namespace moerun::chat {
namespace {

// In the order in which their signs are looked for, since several share `tagged`'s tags.
constexpr std::array kMarkups{Markup::harmony,       Markup::braced,        Markup::invoke_tags,
                              Markup::argument_tags, Markup::function_tags, Markup::json_list,
                              Markup::tagged,        Markup::tagged_python, Markup::bare};

constexpr std::string_view kSystem = R"({"role": "system", "content": "probe_system"})";
constexpr std::string_view kUser = R"({"role": "user", "content": "Hello"})";
constexpr std::string_view kAnswer = R"({"role": "assistant", "content": "probe_answer"})";
constexpr std::string_view kResult =
    R"({"role": "tool", "tool_call_id": "abcdefgh0", "content": "probe_result"})";
constexpr std::string_view kTools = R"("tools": [{"type": "function", "function": {
    "name": "probe_tool", "description": "A tool",
    "parameters": {"type": "object", "properties": {}}}}])";

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

Markup find_markup(const std::string& source, const Tokenizer& tokenizer) {
  // Some templates list the tools and leave the form of a call to the model.
  for (const bool in_source : {true, false}) {
    for (const Markup markup : kMarkups) {
      const auto is_there = [&](std::string_view sign) {
        return !sign.empty() && (in_source ? contains(source, sign)
                                           : markup != Markup::harmony && tokenizer.find(sign));
      };
      if (std::ranges::any_of(syntax_of(markup).signs, is_there)) {
        return markup;
      }
    }
  }
  return Markup::none;
}

// An assistant's message, where `text` is its other fields.
std::string calling(int count, std::string_view text = R"("content": "")") {
  std::string calls;
  for (int index = 0; index < count; ++index) {
    calls += fmt::format(R"({0}{{"id": "abcdefgh{1}", "type": "function", )"
                         R"("function": {{"name": "probe_call_{1}", "arguments": {{}}}}}})",
                         index == 0 ? "" : ",", index);
  }
  return fmt::format(R"({{"role": "assistant", {}, "tool_calls": [{}]}})", text, calls);
}

class Prober {
 public:
  using Messages = std::initializer_list<std::string_view>;

  explicit Prober(Renderer& renderer) : renderer_(renderer) {}

  // Empty if the template rejects them. `more` is other fields of the request.
  [[nodiscard]] std::string text(Messages messages, std::string_view more = "") const {
    std::string list;
    for (const std::string_view message : messages) {
      list.append(list.empty() ? "" : ",").append(message);
    }
    const std::string request =
        fmt::format(R"({{"messages": [{}]{}{}}})", list, more.empty() ? "" : ",", more);
    return renderer_.probe(parse_json(request, "a probe"));
  }

  [[nodiscard]] bool shows(std::string_view part, Messages messages,
                           std::string_view more = "") const {
    return contains(text(messages, more), part);
  }

 private:
  Renderer& renderer_;
};

void try_roles(const Prober& prober, Conventions& found) {
  // A template that rejects even one message shows nothing about what else it rejects.
  if (prober.text({kUser}).empty()) {
    found.takes_system = found.takes_repeated_roles = true;
    return;
  }
  found.takes_system = prober.shows("probe_system", {kSystem, kUser});
  found.needs_last_user_for_system = !prober.shows("probe_system", {kSystem, kUser, kAnswer});
  found.takes_repeated_roles = !prober.text({kUser, kUser}).empty();
  found.needs_first_user = !prober.shows("probe_answer", {kAnswer, kUser});
  found.needs_some_user = !prober.shows("probe_answer", {kAnswer}) ||
                          prober.text({kSystem}, found.takes_tools ? kTools : "").empty();
  const Syntax& syntax = syntax_of(found.markup);
  const std::string tagged =
      fmt::format(R"({{"role": "assistant", "content": "probe_a{}probe_b{}probe_c"}})",
                  syntax.reasoning_end, syntax.reasoning_start);
  const std::string text = prober.text({kUser, tagged, kUser});
  found.cuts_at_reasoning_tags = !contains(text, "probe_a") || !contains(text, "probe_c");
}

bool shows_content_beside_calls(const Prober& prober) {
  const std::string said = calling(1, R"("content": "probe_said")");
  const std::string later = prober.text({kUser, said, kResult, kAnswer, kUser}, kTools);
  return later.find("probe_said") < later.find("probe_result");
}

void try_calls(const Prober& prober, Conventions& found) {
  for (int count = 1; count <= 2 && found.calls_per_message == count - 1; ++count) {
    const std::string last = fmt::format("probe_call_{}", count - 1);
    found.calls_per_message += prober.shows(last, {kUser, calling(count)}, kTools) ? 1 : 0;
  }
  found.takes_results = prober.shows("probe_result", {kUser, calling(1), kResult}, kTools);
  found.takes_lone_results = prober.shows("probe_result", {kUser, kResult}, kTools);
  if (found.calls_per_message == 0) {
    return;
  }
  // Llama's template takes the first message for the user's, whatever it is.
  found.needs_first_user |= !prober.shows("probe_call_0", {calling(1), kResult, kUser}, kTools);
  if (shows_content_beside_calls(prober)) {
    return;
  }
  const std::string thought = calling(1, R"("content": "", "reasoning_content": "probe_thought")");
  const bool shows_thought = prober.shows("probe_thought", {kUser, thought, kResult}, kTools);
  found.beside_calls = shows_thought ? BesideCalls::reasoning : BesideCalls::own_message;
  found.user_ends_reasoning =
      !prober.shows("probe_thought", {kUser, thought, kResult, kUser}, kTools);
}

// The special token that closes an assistant's message, which configs do not always list.
std::optional<TokenId> find_end_of_turn(const Prober& prober, const Tokenizer& tokenizer) {
  constexpr std::string_view kText = "probe_answer";
  const std::string text = prober.text({kUser, kAnswer, kUser});
  const std::size_t start = text.find(kText);
  if (start == text.npos) {
    return std::nullopt;
  }
  const std::vector<TokenId> after = tokenizer.encode(text.substr(start + kText.size()));
  return !after.empty() && tokenizer.is_special(after[0]) ? std::optional(after[0]) : std::nullopt;
}

std::vector<TokenId> find_stop_tokens(const Prober& prober, const Tokenizer& tokenizer,
                                      Markup markup) {
  std::vector<TokenId> tokens;
  const auto add = [&](std::optional<TokenId> token) {
    if (token) {
      tokens.push_back(*token);
    }
  };
  if (markup != Markup::harmony) {  // Whose <|end|> closes one message of several.
    add(find_end_of_turn(prober, tokenizer));
  }
  for (const std::string_view tag : syntax_of(markup).stop_tags) {
    add(tag.empty() ? std::nullopt : tokenizer.find(tag));
  }
  return tokens;
}

}  // namespace

Conventions find_conventions(const std::string& source, Renderer& renderer) {
  const Prober prober(renderer);
  const Tokenizer& tokenizer = renderer.tokenizer();
  Conventions found;
  found.markup = find_markup(source, tokenizer);
  const Syntax& syntax = syntax_of(found.markup);
  found.may_think = contains(source, syntax.reasoning_start) ||
                    contains(source, syntax.reasoning_end) ||
                    tokenizer.find(syntax.reasoning_start);
  found.takes_tools = found.markup != Markup::none && prober.shows("probe_tool", {kUser}, kTools);
  try_roles(prober, found);
  if (found.takes_tools) {
    try_calls(prober, found);
  }
  found.efforts = find_effort_scale([&](std::string_view effort) {
    constexpr std::string_view kVariables =
        R"("chat_template_kwargs": {{"enable_thinking": true, "reasoning_effort": "{}"}})";
    return prober.text({kUser}, fmt::format(kVariables, effort));
  });
  // For the tokens that it may put together.
  std::ignore = prober.text({kUser}, R"("chat_template_kwargs": {"enable_thinking": false})");
  found.stop_tokens = find_stop_tokens(prober, tokenizer, found.markup);
  return found;
}

}  // namespace moerun::chat
