#include "server/demands.h"

#include <array>
#include <nlohmann/json.hpp>

namespace moerun::server {
namespace {

using Form = ReplyDemand::Form;

// For the shapes that wait to be written, the rules and their text.
constexpr std::size_t kMemoryToWriteGrammar = 4 << 20;

struct Spelling {
  const char* parent;  // Null for the request itself.
  const char* name;
  Form form;
};

// vLLM's, its older ones, and llama.cpp's.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"structured_outputs", "json", Form::schema},
    {"structured_outputs", "regex", Form::regex},
    {"structured_outputs", "choice", Form::choice},
    {"structured_outputs", "grammar", Form::grammar},
    {nullptr, "guided_json", Form::schema},
    {nullptr, "guided_regex", Form::regex},
    {nullptr, "guided_choice", Form::choice},
    {nullptr, "guided_grammar", Form::grammar},
    {nullptr, "json_schema", Form::schema},
    {nullptr, "grammar", Form::grammar},
});

// Clients send these for a field that they do not use.
bool is_empty(const Field& value) {
  return value.is_text() ? value.text().empty() : value.json().empty();
}

// A schema may come as its text, which `parsed` then holds.
void read_answer(const ApiRequest& request, ReplyDemand& demand, Json& parsed) {
  static const Json json_object = {{"type", "json_object"}};
  const Field& body = request.body;
  demand.read_format(body["response_format"]);
  demand.read_format(body["text"]["format"]);
  demand.read_format(body["output_config"]["format"], /*is_strict=*/true);
  demand.read_format(body["output_format"], /*is_strict=*/true);
  if (const Field wanted = body["structured_outputs"]["json_object"]; wanted.flag_or(false)) {
    demand.read_format(Field(json_object, wanted.path()));
  }
  for (const auto& [parent, name, form] : kSpellings) {
    Field source = (parent == nullptr ? body : body[parent])[name];
    if (!source || (parent == nullptr && is_empty(source))) {
      continue;
    }
    if (form == Form::schema && source.is_text()) {
      request.need(memory_to_parse(source.text()));
      parsed = parse_json(source.text(), source.place(), {.members = 1000});
      source = Field(parsed, source.path());
    }
    demand.set_answer({form, source});
  }
}

// Nothing for -1, or if the reply would end before it.
std::optional<int> read_budget(const Field& body, const ReplyOptions& options) {
  for (const Field& given : {body["thinking"]["budget_tokens"], body["thinking_token_budget"],
                             body["thinking_budget_tokens"], body["reasoning_budget"],
                             body["reasoning_budget_tokens"]}) {
    if (const int budget = given ? given.integer(-1) : -1;
        budget >= 0 && budget < options.max_tokens.value_or(kMaxContext)) {
      return budget;
    }
  }
  return std::nullopt;
}

}  // namespace

void constrain(const ApiRequest& request, Generation& generation,
               std::vector<ReplyDemand::Tool> tools) {
  Json parsed;
  ReplyDemand demand{.tools = std::move(tools),
                     .allows_one_call = generation.options.ends_at_first_call,
                     .reasoning_budget = read_budget(request.body, generation.options)};
  read_answer(request, demand, parsed);
  demand.read_tool_choice(request.body["tool_choice"]);
  if (demand.binds_content()) {
    request.need(kMemoryToWriteGrammar);
  }
  request.model.runner.constrain(generation.prompts.front(), demand);
}

}  // namespace moerun::server
