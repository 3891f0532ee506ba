#include "text/chat_format.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/chat/normalize.h"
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
std::vector<std::size_t> find_boundaries(const ChatTemplate& chat_template, Json request,
                                         std::string_view text) {
  std::vector<std::size_t> offsets;
  const auto render = [&](bool with_header) {
    request["chat_template_kwargs"]["add_generation_prompt"] = with_header;
    return chat::try_render(chat_template, request);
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

}  // namespace

struct ChatFormat::Parts {
  Parts(ChatTemplate loaded, Tokenizer vocabulary)
      : chat_template(std::move(loaded)),
        tokenizer(std::move(vocabulary)),
        conventions(chat::find_conventions(chat_template, tokenizer)) {}

  ChatTemplate chat_template;
  Tokenizer tokenizer;
  chat::Conventions conventions;
};

ChatFormat ChatFormat::load(const std::filesystem::path& folder, Tokenizer tokenizer,
                            const std::optional<std::filesystem::path>& file) {
  ChatTemplate chat_template = folder.empty() && !file
                                   ? ChatTemplate::of_source(kPlainTemplate, "the plain template")
                                   : ChatTemplate::load(folder, file);
  return ChatFormat(std::make_shared<const Parts>(std::move(chat_template), std::move(tokenizer)));
}

ChatPrompt ChatFormat::prompt(const Json& request) const {
  const auto& [chat_template, tokenizer, conventions] = *parts_;
  Json normal = chat::normalize(request, conventions, tokenizer);
  const std::string text = chat_template.render(normal);
  std::vector<std::size_t> boundaries = find_boundaries(chat_template, std::move(normal), text);

  ChatPrompt prompt;
  prompt.tokens = tokenizer.encode_prompt(text, boundaries);
  if (prompt.tokens.empty()) {
    fail("the chat template makes an empty prompt of these messages");
  }
  std::ranges::sort(boundaries);
  for (const std::size_t length : boundaries) {
    const std::size_t last = prompt.snapshots.empty() ? 0 : prompt.snapshots.back();
    if (length > last && length < prompt.tokens.size()) {
      prompt.snapshots.push_back(static_cast<int>(length));
    }
  }
  prompt.stop_tokens = conventions.stop_tokens;
  prompt.reply.markup = conventions.markup;
  prompt.reply.starts_text = true;
  prompt.reply.may_think = conventions.may_think;
  prompt.reply.is_thinking = conventions.may_think && reply::trim_end(text).ends_with("<think>");
  prompt.reply.tools = parameter_schemas(field(request, "tools"));
  return prompt;
}

const std::string& ChatFormat::source() const {
  return parts_->chat_template.source(/*with_tools=*/false);
}

}  // namespace moerun
