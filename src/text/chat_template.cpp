#include "text/chat_template.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "base/lfs_pointer.h"
#include "text/chat/variables.h"
#include "text/jinja/template.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

jinja::Template parse_template(const std::string& source, const std::string& name,
                               const jinja::Rewrite& rewrite) {
  try {
    return {source, name, rewrite};
  } catch (const Error& error) {
    fail("{}. If the file is damaged, get it again; or give another with --chat-template",
         error.what());
  }
}

struct SourcedTemplate {
  SourcedTemplate(const std::string& text, const std::string& place,
                  const jinja::Rewrite& rewrite = {})
      : source(text), name(place), parsed(parse_template(text, place, rewrite)) {}

  std::string source;
  std::string name;
  jinja::Template parsed;
};

// By name: "default", and "tool_use" for requests with tools.
using Templates = std::map<std::string, SourcedTemplate>;
using SpecialTokens = std::map<std::string, std::string>;

constexpr const char* kConfig = "tokenizer_config.json";

void add_template_file(Templates& templates, const std::string& name, const fs::path& path) {
  // The path may be that of the weights, by mistake.
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) {
    jinja::require_template_size(fs::file_size(path), path.string());
  }
  const std::string source = read_file(path);
  refuse_lfs_pointer(source, path.string());
  if (source.empty()) {
    fail("{} is empty: get it again, or give another with --chat-template", path.string());
  }
  templates.try_emplace(name, source, path.string());
}

Templates templates_in_json(const Json& config, const fs::path& path) {
  Templates templates;
  const auto add = [&](const Json& name, const Json& source) {
    if (!name.is_string() || !source.is_string()) {
      fail("{}: chat_template must be a string, or a list of names and templates", path.string());
    }
    if (name == "default" || name == "tool_use") {
      templates.try_emplace(name.get<std::string>(), source.get<std::string>(),
                            fmt::format("the chat template in {}", path.string()));
    }
  };
  const Json& entry = field(config, "chat_template");
  if (entry.is_array()) {
    for (const Json& named : entry) {
      add(field(named, "name"), field(named, "template"));
    }
  } else if (entry.is_object()) {
    for (const auto& [name, source] : entry.items()) {
      add(name, source);
    }
  } else if (!entry.is_null()) {
    add("default", entry);
  }
  return templates;
}

Templates find_templates(const Checkpoint& checkpoint, const Json& config) {
  Templates templates;
  for (const auto& [name, file] : {std::pair("default", "chat_template.jinja"),
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (const std::optional<fs::path> path = checkpoint.file(file)) {
      add_template_file(templates, name, *path);
    }
  }
  if (templates.empty()) {
    templates = templates_in_json(config, checkpoint.place_of(kConfig));
  }
  if (templates.empty()) {
    constexpr const char* kName = "chat_template.json";
    templates = templates_in_json(checkpoint.document(kName), checkpoint.place_of(kName));
  }
  if (templates.empty() && checkpoint.gguf() != nullptr) {
    fail("{} has no Jinja chat template: give one with --chat-template, or use generate --raw",
         checkpoint.path().string());
  }
  if (templates.empty()) {
    fail(
        "{} has no default chat template in chat_template.jinja, tokenizer_config.json or "
        "chat_template.json: give one with --chat-template, or use generate --raw",
        checkpoint.path().string());
  }
  return templates;
}

void add_special_tokens(SpecialTokens& tokens, const Json& config) {
  const auto add = [&](const std::string& name, const Json& token) {
    if (const Json& text = token.is_object() ? field(token, "content") : token; text.is_string()) {
      tokens[name] = text.get<std::string>();
    } else {
      tokens.erase(name);
    }
  };
  for (const auto& [name, value] : config.items()) {
    if (name.ends_with("_token")) {
      add(name, value);
    } else if (name == "extra_special_tokens" && value.is_object()) {
      for (const auto& [extra_name, token] : value.items()) {
        add(extra_name, token);
      }
    }
  }
}

// As in transformers, special_tokens_map.json wins only over a config of the older layout.
SpecialTokens find_special_tokens(const Checkpoint& checkpoint, const Json& config) {
  SpecialTokens tokens;
  add_special_tokens(tokens, config);
  if (!config.contains("added_tokens_decoder")) {
    add_special_tokens(tokens, checkpoint.document("special_tokens_map.json"));
  }
  return tokens;
}

}  // namespace

struct ChatTemplate::Parts {
  Templates templates;
  SpecialTokens special_tokens;

  [[nodiscard]] const SourcedTemplate* choose(bool with_tools) const {
    const auto chosen =
        templates.find(with_tools && templates.contains("tool_use") ? "tool_use" : "default");
    return chosen == templates.end() ? nullptr : &chosen->second;
  }
};

ChatTemplate ChatTemplate::load(const Checkpoint& checkpoint, const std::optional<fs::path>& file) {
  const Json config = checkpoint.document(kConfig);
  auto parts = std::make_shared<Parts>();
  if (file) {
    add_template_file(parts->templates, "default", *file);
  } else {
    parts->templates = find_templates(checkpoint, config);
  }
  parts->special_tokens = find_special_tokens(checkpoint, config);
  return ChatTemplate(std::move(parts));
}

ChatTemplate ChatTemplate::of_source(const std::string& source, const std::string& name) {
  auto parts = std::make_shared<Parts>();
  parts->templates.try_emplace("default", source, name);
  return ChatTemplate(std::move(parts));
}

std::string ChatTemplate::render(const Json& request, std::int64_t max_steps,
                                 std::vector<std::size_t>* message_ends) const {
  jinja::Dict variables;
  for (const auto& [name, text] : parts_->special_tokens) {
    variables.set(name, text);
  }
  chat::add_request(variables, request);

  const SourcedTemplate* chosen = parts_->choose(!field(request, "tools").is_null());
  if (chosen == nullptr) {
    fail("the model has a chat template only for requests with tools");
  }
  return chosen->parsed.render(variables, max_steps, message_ends);
}

ChatTemplate ChatTemplate::rewritten(const jinja::Rewrite& rewrite) const {
  auto parts = std::make_shared<Parts>();
  for (const auto& [use, original] : parts_->templates) {
    parts->templates.try_emplace(use, original.source, original.name, rewrite);
  }
  for (const auto& [name, text] : parts_->special_tokens) {
    parts->special_tokens[name] = rewrite(text);
  }
  return ChatTemplate(std::move(parts));
}

const std::string& ChatTemplate::source(bool with_tools) const {
  static const std::string none;
  const SourcedTemplate* chosen = parts_->choose(with_tools);
  return chosen == nullptr ? none : chosen->source;
}

std::optional<std::string> named_token(const Checkpoint& checkpoint, const std::string& name) {
  const SpecialTokens tokens = find_special_tokens(checkpoint, checkpoint.document(kConfig));
  const auto found = tokens.find(name);
  return found == tokens.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace moerun
