#include "text/chat_format.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/chat/normalize.h"
#include "text/marks.h"
#include "text/reply/text_stream.h"
#include "text/utf8.h"

namespace moerun {
namespace {

constexpr const char* kPlainTemplate =
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}";

// In bytes, and of whole characters.
std::size_t shared_length(std::string_view text, std::string_view other) {
  std::size_t length = std::ranges::mismatch(text, other).in1 - text.begin();
  while (length > 0 && length < text.size() && is_continuation(text[length])) {
    --length;
  }
  return length;
}

// A message that starts as no real one does.
Json stand_in_message() {
  Json message;
  message["role"] = "user";
  message["content"] = "\x01";
  return message;
}

// The byte offsets of ChatPrompt::snapshots in `text`, the rendering of `request`. Each is found by
// rendering less of the conversation, and seeing how far that agrees.
std::vector<std::size_t> find_snapshots(const chat::Renderer& renderer, Json request,
                                        std::string_view text) {
  std::vector<std::size_t> offsets;
  const auto render = [&](bool with_header) {
    request["chat_template_kwargs"]["add_generation_prompt"] = with_header;
    return renderer.try_render(request);
  };
  auto& messages = request["messages"].get_ref<Json::array_t&>();
  const bool has_system = messages.front()["role"] == "system";
  const auto last_user = std::find_if(messages.rbegin(), messages.rend(), [](const Json& message) {
    return message["role"] == "user";
  });
  if (last_user != messages.rbegin() && last_user != messages.rend()) {
    messages.erase(last_user.base(), messages.end());
    offsets.push_back(shared_length(text, render(false)));
  }

  messages.resize(has_system ? 1 : 0);
  messages.push_back(stand_in_message());
  if (has_system || request.contains("tools")) {
    offsets.push_back(shared_length(text, render(false)));
  }

  messages.assign(1, stand_in_message());
  request.erase("tools");
  const std::string with_header = render(true);
  const std::string header = with_header.substr(shared_length(with_header, render(false)));
  if (text.ends_with(header)) {
    offsets.push_back(text.size() - header.size());
  }
  return offsets;
}

std::shared_ptr<const Json> parameter_schemas(const Json& tools) {
  if (tools.empty()) {
    return nullptr;
  }
  auto schemas = std::make_shared<Json>(Json::object());
  auto& members = schemas->get_ref<Json::object_t&>();
  members.reserve(tools.size());
  for (const Json& tool : tools) {
    const Json& function = tool["function"];
    members.emplace_back(function["name"].get<std::string>(), field(function, "parameters"));
  }
  return schemas;
}

bool ends_in_reasoning(std::string_view text, const Syntax& syntax) {
  const std::string opening = fmt::format("{}{}", syntax.reasoning_start, syntax.reasoning_label);
  return reply::trim_end(text).ends_with(reply::trim_end(opening));
}

// Cuts the rendering off where the last message's content ends.
void end_in_content(chat::Rendering& rendering) {
  const std::size_t end = rendering.text.rfind(kEndMark);
  if (end == std::string::npos) {
    Field(Json(), "continue_final_message")
        .reject("cannot be obeyed: the chat template does not show the last message");
  }
  rendering.text.resize(end);
  std::erase_if(rendering.message_ends, [&](std::size_t offset) { return offset >= end; });
}

// Sets the prompt's tokens, and its positions from these byte offsets.
void encode(const Tokenizer& tokenizer, chat::Rendering rendering,
            const std::vector<std::size_t>& snapshots, ChatPrompt& prompt) {
  std::vector<std::size_t>& offsets = rendering.message_ends;
  offsets.insert(offsets.end(), snapshots.begin(), snapshots.end());
  std::ranges::sort(offsets);
  std::vector<std::size_t> positions = offsets;
  prompt.tokens = tokenizer.encode_prompt(rendering.text, positions);
  if (prompt.tokens.empty()) {
    fail("the chat template makes an empty prompt of these messages");
  }
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    const auto add_to = [position = static_cast<int>(positions[index]), &prompt](auto& list) {
      if (position > (list.empty() ? 0 : list.back()) && position < std::ssize(prompt.tokens)) {
        list.push_back(position);
      }
    };
    add_to(prompt.message_ends);
    if (std::ranges::count(snapshots, offsets[index]) > 0) {
      add_to(prompt.snapshots);
    }
  }
}

}  // namespace

struct ChatFormat::Parts {
  Parts(const ChatTemplate& chat_template, Tokenizer tokenizer)
      : source(chat_template.source(/*with_tools=*/false)),
        renderer(chat_template, std::move(tokenizer)),
        conventions(chat::find_conventions(source + chat_template.source(true), renderer)) {}

  std::string source;
  chat::Renderer renderer;
  chat::Conventions conventions;
};

ChatFormat ChatFormat::load(const Checkpoint& checkpoint, Tokenizer tokenizer,
                            const std::optional<std::filesystem::path>& file) {
  const ChatTemplate chat_template =
      checkpoint.empty() && !file ? ChatTemplate::of_source(kPlainTemplate, "the plain template")
                                  : ChatTemplate::load(checkpoint, file);
  return ChatFormat(std::make_shared<const Parts>(chat_template, std::move(tokenizer)));
}

ChatPrompt ChatFormat::prompt(const Json& request) const {
  const auto& [source, renderer, conventions] = *parts_;
  const Syntax& syntax = syntax_of(conventions.markup);
  chat::Normal normal = chat::normalize(request, conventions, renderer);
  const bool shuns_thinking =
      field(field(normal.request, "chat_template_kwargs"), "enable_thinking") == false;
  chat::Rendering rendering = renderer.render(normal.request);
  std::string& text = rendering.text;
  const bool continues_content = normal.continues == chat::Continues::content;
  if (continues_content) {
    end_in_content(rendering);
  }
  std::vector<std::size_t> snapshots = find_snapshots(renderer, std::move(normal.request), text);
  if (continues_content && !rendering.message_ends.empty()) {
    snapshots.push_back(rendering.message_ends.back());
  }

  ChatPrompt prompt;
  prompt.reply.may_think = conventions.may_think && !continues_content;
  prompt.reply.is_thinking = prompt.reply.may_think && ends_in_reasoning(text, syntax);
  prompt.reply.expects_reasoning = prompt.reply.may_think && !shuns_thinking &&
                                   source.find(syntax.reasoning_end) != std::string::npos &&
                                   !reply::trim_end(text).ends_with(syntax.reasoning_end);
  if (normal.continues == chat::Continues::reasoning) {
    if (!std::exchange(prompt.reply.is_thinking, true)) {
      text.append(syntax.reasoning_start).append(syntax.reasoning_label);
    }
    text += normal.reasoning;
  }
  encode(renderer.tokenizer(), std::move(rendering), snapshots, prompt);
  prompt.stop_tokens = conventions.stop_tokens;
  prompt.reply.markup = conventions.markup;
  prompt.reply.continues = continues_content || !normal.reasoning.empty();
  prompt.reply.starts_text = !prompt.reply.continues;
  prompt.reply.tools = parameter_schemas(field(request, "tools"));
  return prompt;
}

const std::vector<TokenId>& ChatFormat::stop_tokens() const {
  return parts_->conventions.stop_tokens;
}

const std::string& ChatFormat::source() const {
  return parts_->source;
}

}  // namespace moerun
