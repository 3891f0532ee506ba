#include "server/generation.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runner/generation_config.h"

namespace moerun::server {
namespace {

constexpr int kMaxChoices = 1024;
constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 1024;

// Nothing for -1, which asks for any.
std::optional<std::uint64_t> read_seed(const Field& seed) {
  if (!seed.json().is_number_integer()) {
    seed.reject("must be a whole number");
  }
  const bool asks_for_any = !seed.json().is_number_unsigned() && seed.json() == -1;
  return asks_for_any ? std::nullopt : std::optional(seed.json().get<std::uint64_t>());
}

// The request's choices, over those of the server's flags.
SamplingOptions read_sampling(SamplingOptions options, const Field& body) {
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    const SamplingParameter& parameter = kSamplingParameters.at(index);
    if (const Field value = body[parameter.name]) {
      options.parameters[index] =
          static_cast<float>(value.number(parameter.lowest, parameter.highest));
    }
  }
  if (const Field top_k = body["top_k"]) {
    options.top_k = std::max(top_k.integer(-1), 0);
  }
  if (const Field seed = body["seed"]) {
    options.seed = read_seed(seed);
  }
  return options;
}

std::vector<std::string> read_stops(const Field& field) {
  std::vector<std::string> stops;
  for (const Field& stop : field.one_or_more()) {
    stops.push_back(stop.text());
    if (stops.size() > kMaxStops || stops.back().size() > kMaxStopBytes) {
      field.reject(fmt::format("takes up to {} strings of {} bytes", kMaxStops, kMaxStopBytes));
    }
  }
  return stops;
}

bool has_system_message(const Field& messages) {
  return std::ranges::any_of(messages.items(), [](const Field& message) {
    return message["role"].text() == "system" || message["role"].text() == "developer";
  });
}

}  // namespace

void require_fit(const ServedModel& model, const std::vector<TokenId>& prompt) {
  if (prompt.empty()) {
    throw ApiError(400, "the prompt is empty");
  }
  if (std::ssize(prompt) > model.context) {
    const std::string message =
        fmt::format("prompt is too long: {} tokens > {} maximum", prompt.size(), model.context);
    throw ApiError(400, message, "", kOverflowCode);
  }
}

Generation raw_generation(const ServedModel& model, const Field& body, const ReplyBounds& bounds,
                          const std::vector<std::vector<TokenId>>& prompts, int copies) {
  const ConversationOptions& defaults = model.defaults;
  const int limit = bounds.max_tokens ? bounds.max_tokens.integer(0)
                                      : defaults.max_tokens.value_or(model.context);
  if (std::ssize(prompts) * copies > kMaxChoices) {
    throw ApiError(400, fmt::format("a request may ask for at most {} choices", kMaxChoices));
  }
  Generation generation;
  generation.stops = bounds.stop ? read_stops(bounds.stop) : defaults.stops;
  generation.copies = copies;
  generation.keeps_tokens = limit > 0;
  Request request;
  request.sampling = model.sampling(read_sampling(defaults.sampling, body));
  request.max_tokens = std::clamp(limit, 1, model.context);
  request.stop_tokens = model.config.stop_tokens;
  request.reuse_prefix = true;
  for (const std::vector<TokenId>& prompt : prompts) {
    generation.prompt_tokens += std::ssize(prompt);
    request.prompt = prompt;
    for (int copy = 0; copy < copies; ++copy) {
      generation.choices.emplace_back(request).sampling.seed += copy;
    }
  }
  return generation;
}

ChatPrompt chat_prompt(const ServedModel& model, Json conversation) {
  if (!model.chat) {
    throw ApiError(400,
                   "this model has no usable chat template: use /v1/completions, or start the "
                   "server with --chat-template");
  }
  const ConversationOptions& defaults = model.defaults;
  const Field fields(conversation);
  // As everywhere else, null means absent.
  if (Json& variables = conversation["chat_template_kwargs"]; variables.is_object()) {
    for (auto member = variables.begin(); member != variables.end();) {
      member = member->is_null() ? variables.erase(member) : std::next(member);
    }
  }
  if (defaults.system && fields["messages"] && !has_system_message(fields["messages"])) {
    Json& messages = conversation["messages"];
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *defaults.system}});
  }
  if (defaults.think && !fields["reasoning_effort"] &&
      !fields["chat_template_kwargs"]["enable_thinking"]) {
    conversation["chat_template_kwargs"]["enable_thinking"] = *defaults.think;
  }
  return model.chat->prompt(conversation);
}

Generation chat_generation(const ServedModel& model, const Field& body, const ReplyBounds& bounds,
                           const ChatPrompt& prompt, int copies) {
  require_fit(model, prompt.tokens);
  Generation generation = raw_generation(model, body, bounds, {prompt.tokens}, copies);
  generation.format = prompt.reply;
  generation.ends_at_first_call = !body["parallel_tool_calls"].flag_or(true);
  for (Request& choice : generation.choices) {
    choice.snapshot_positions = prompt.snapshots;
    std::ranges::copy(prompt.stop_tokens, std::back_inserter(choice.stop_tokens));
  }
  return generation;
}

bool allows_tools(const Field& tool_choice) {
  if (!tool_choice) {
    return true;
  }
  const std::string kind = (tool_choice.is_text() ? tool_choice : tool_choice["type"]).text();
  if (kind != "auto" && kind != "none") {
    tool_choice.reject(fmt::format("other than auto or none {}", kUnconstrained));
  }
  return kind == "auto";
}

void require_plain_text(const Field& format) {
  if (format && format["type"].text() != "text") {
    format.reject(fmt::format("other than text, such as a JSON schema, {}", kUnconstrained));
  }
}

Json text_part(const std::string& text) {
  return {{"type", "text"}, {"text", text}};
}

Json function_tool(const std::string& name, const std::string& description, const Json& schema) {
  Json function = {{"name", name}};
  if (!description.empty()) {
    function["description"] = description;
  }
  if (!schema.is_null()) {
    function["parameters"] = schema;
  }
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json function_call(const std::string& id, const std::string& name, const Json& arguments) {
  Json function = {{"name", name}, {"arguments", arguments}};
  return {{"id", id}, {"type", "function"}, {"function", std::move(function)}};
}

Json tool_message(const std::string& call_id, Json content) {
  return {{"role", "tool"}, {"tool_call_id", call_id}, {"content", std::move(content)}};
}

std::vector<TokenId> token_ids(const ServedModel& model, const Field& list) {
  if (!list.is_list()) {
    list.reject("must be a list of token ids");
  }
  std::vector<TokenId> tokens;
  for (const Field& id : list.items()) {
    tokens.push_back(id.integer(0, model.vocab_size - 1));
  }
  return tokens;
}

std::string text_of(const ServedModel& model, const std::vector<TokenId>& tokens) {
  std::vector<TokenId> shown(tokens.size());
  std::ranges::transform(tokens, shown.begin(), [&](TokenId token) { return model.shown(token); });
  return valid_text(model.tokenizer.decode(shown));
}

}  // namespace moerun::server
