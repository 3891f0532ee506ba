#include "text/chat_template.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/jinja/template.h"
#include "text/json_field.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;
using jinja::Dict;
using jinja::Value;

struct SourcedTemplate {
  SourcedTemplate(const std::string& text, const std::string& name)
      : source(text), parsed(text, name) {}

  std::string source;
  jinja::Template parsed;
};

// By name: "default", and "tool_use" for requests with tools.
using Templates = std::map<std::string, SourcedTemplate>;
using SpecialTokens = std::map<std::string, std::string>;

// A broken link counts, so that an unfinished download is reported and not passed over.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_optional_object(const fs::path& path) {
  if (!is_present(path)) {
    return Json::object();
  }
  Json object = read_json_file(path);
  if (!object.is_object()) {
    fail("{} is not a JSON object", path.string());
  }
  return object;
}

// An empty path is no folder, rather than the current one.
Json read_config(const fs::path& folder, const char* name = "tokenizer_config.json") {
  return folder.empty() ? Json::object() : read_optional_object(folder / name);
}

void add_template_file(Templates& templates, const std::string& name, const fs::path& path) {
  const std::string source = read_file(path);
  if (source.empty()) {
    fail("{} is empty", path.string());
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

Templates find_templates(const fs::path& folder, const Json& config) {
  Templates templates;
  for (const auto& [name, file] : {std::pair("default", "chat_template.jinja"),
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (is_present(folder / file)) {
      add_template_file(templates, name, folder / file);
    }
  }
  if (templates.empty()) {
    templates = templates_in_json(config, folder / "tokenizer_config.json");
  }
  if (templates.empty()) {
    const fs::path path = folder / "chat_template.json";
    templates = templates_in_json(read_optional_object(path), path);
  }
  if (templates.empty()) {
    fail(
        "{} has no default chat template in chat_template.jinja, tokenizer_config.json or "
        "chat_template.json: give one with --chat-template, or use generate --raw",
        folder.string());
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
SpecialTokens find_special_tokens(const fs::path& folder, const Json& config) {
  SpecialTokens tokens;
  add_special_tokens(tokens, config);
  if (!config.contains("added_tokens_decoder")) {
    add_special_tokens(tokens, read_config(folder, "special_tokens_map.json"));
  }
  return tokens;
}

Value to_value(const Json& json) {
  switch (json.type()) {
    case Json::value_t::boolean:
      return json.get<bool>();
    case Json::value_t::number_integer:
      return json.get<std::int64_t>();
    case Json::value_t::number_unsigned:
      return json.get<std::uint64_t>();
    case Json::value_t::number_float:
      return json.get<double>();
    case Json::value_t::string:
      return json.get_ref<const std::string&>();
    case Json::value_t::array: {
      jinja::Values elements;
      for (const Json& element : json) {
        elements.push_back(to_value(element));
      }
      return Value::list(std::move(elements));
    }
    case Json::value_t::object: {
      auto dict = std::make_shared<Dict>();
      for (const auto& [key, value] : json.items()) {
        dict->set(key, to_value(value));
      }
      return Value::dict(std::move(dict));
    }
    default:
      return Value::none();
  }
}

// As transformers does, drops null fields and offers reasoning under both names that templates
// read.
Value to_message(const Json& message) {
  std::optional<Value> reasoning;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (const Json& text = field(message, name); !reasoning && !text.is_null()) {
      reasoning = to_value(text);
    }
  }
  auto dict = std::make_shared<Dict>();
  if (reasoning) {
    dict->set("thinking", *reasoning);
  }
  for (const auto& [key, value] : message.items()) {
    if (!value.is_null()) {
      dict->set(key, to_value(value));
    }
  }
  if (reasoning) {
    dict->set("reasoning_content", *reasoning);
  }
  return Value::dict(std::move(dict));
}

Value list_of_objects(const Json& list, std::string_view name, Value (*convert)(const Json&)) {
  if (!list.is_array()) {
    fail("the request's '{}' must be a list", name);
  }
  jinja::Values elements;
  for (const Json& element : list) {
    if (!element.is_object()) {
      fail("the request's {}[{}] must be an object", name, elements.size());
    }
    elements.push_back(convert(element));
  }
  return Value::list(std::move(elements));
}

void add_request(Dict& variables, const Json& request) {
  const Value messages = list_of_objects(field(request, "messages"), "messages", to_message);
  if (messages.length() == 0) {
    fail("the request's 'messages' is empty");
  }
  const Json& tools = field(request, "tools");
  variables.set("messages", messages);
  variables.set("tools",
                tools.is_null() ? Value::none() : list_of_objects(tools, "tools", to_value));
  variables.set("documents", Value::none());
  variables.set("add_generation_prompt", true);

  const Json& options = field(request, "chat_template_kwargs");
  if (!options.is_null() && !options.is_object()) {
    fail("the request's 'chat_template_kwargs' must be an object");
  }
  for (const auto& [name, value] : options.items()) {
    if (name == "messages" || name == "tools") {
      fail("'{}' belongs in the request itself, not in its 'chat_template_kwargs'", name);
    }
    variables.set(name, to_value(value));
  }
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

ChatTemplate ChatTemplate::load(const fs::path& folder, const std::optional<fs::path>& file) {
  const Json config = read_config(folder);
  auto parts = std::make_shared<Parts>();
  if (file) {
    add_template_file(parts->templates, "default", *file);
  } else {
    parts->templates = find_templates(folder, config);
  }
  parts->special_tokens = find_special_tokens(folder, config);
  return ChatTemplate(std::move(parts));
}

ChatTemplate ChatTemplate::of_source(const std::string& source, const std::string& name) {
  auto parts = std::make_shared<Parts>();
  parts->templates.try_emplace("default", source, name);
  return ChatTemplate(std::move(parts));
}

std::string ChatTemplate::render(const Json& request) const {
  Dict variables;
  for (const auto& [name, text] : parts_->special_tokens) {
    variables.set(name, text);
  }
  add_request(variables, request);

  const SourcedTemplate* chosen = parts_->choose(!field(request, "tools").is_null());
  if (chosen == nullptr) {
    fail("the model has a chat template only for requests with tools");
  }
  return chosen->parsed.render(variables);
}

const std::string& ChatTemplate::source(bool with_tools) const {
  static const std::string none;
  const SourcedTemplate* chosen = parts_->choose(with_tools);
  return chosen == nullptr ? none : chosen->source;
}

std::optional<std::string> named_token(const fs::path& folder, const std::string& name) {
  const SpecialTokens tokens = find_special_tokens(folder, read_config(folder));
  const auto found = tokens.find(name);
  return found == tokens.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace moerun
