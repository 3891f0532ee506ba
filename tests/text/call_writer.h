// Random calls, written as each markup has them.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "text/markup.h"
#include "text/reply_parser.h"

namespace moerun {

inline constexpr const char* kRandomTools = R"({
  "now": {},
  "run": {"properties": {"cmd": {"type": "string"}}, "required": ["cmd"]},
  "read": {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"},
                          "note": {"type": "string"}}, "required": ["path"]},
  "write": {"properties": {"path": {"type": "string"}, "text": {"type": "string"}},
            "required": ["path", "text"]},
  "plan": {"$defs": {"text": {"type": "string"}, "step": {"type": "object", "properties": {
             "text": {"$ref": "#/$defs/text"}, "days": {"type": "array", "items": {"type": "number"}}}}},
           "properties": {"text": {"$ref": "#/$defs/text"}, "first": {"$ref": "#/$defs/step"},
             "steps": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/step"}}, {"type": "null"}]},
             "done": {"type": ["boolean", "null"]}}}})";

struct WrittenCall {
  std::string name;
  Json arguments = Json::object();

  bool operator==(const WrittenCall&) const = default;
};

struct Piece {
  enum class Kind : std::uint8_t {
    structure,  // A tag or a brace.
    layout,
    value,
  };

  Kind kind;
  std::string text;
};

using Pieces = std::vector<Piece>;

class CallWriter {
 public:
  // GLM-4.7 has no line breaks among its tags.
  CallWriter(Markup markup, bool has_lines)
      : markup_(markup), syntax_(syntax_of(markup)), has_lines_(has_lines) {}

  Pieces write(const std::vector<WrittenCall>& calls) {
    const bool is_list = syntax_.lists_calls && syntax_.form != CallForm::elements;
    for (const WrittenCall& call : calls) {
      const bool is_first = &call == &calls.front();
      const bool is_last = &call == &calls.back();
      if (markup_ == Markup::harmony) {
        write_message(call, is_first, is_last);
        continue;
      }
      if (is_first || !syntax_.lists_calls) {
        tag(syntax_.is_bare ? "" : syntax_.block_starts[0]);
        line(markup_ != Markup::argument_tags);
      }
      is_list&& is_first ? tag("[") : layout(is_list ? ", " : "");
      write_call(call);
      if (is_last || !syntax_.lists_calls) {
        tag(is_list ? "]" : "");
        tag(syntax_.is_bare || markup_ == Markup::json_list ? "" : syntax_.block_end);
        line(!is_last);
      }
    }
    return std::move(pieces_);
  }

 private:
  void add(Piece::Kind kind, std::string_view text) {
    if (!text.empty()) {
      pieces_.push_back({kind, std::string(text)});
    }
  }

  void tag(std::string_view text) { add(Piece::Kind::structure, text); }
  void layout(std::string_view text) { add(Piece::Kind::layout, text); }
  void line(bool is_wanted = true) { layout(is_wanted && has_lines_ ? "\n" : ""); }

  void write_message(const WrittenCall& call, bool is_first, bool is_last) {
    tag(is_first ? "" : "<|start|>");
    layout(is_first ? "" : "assistant");
    tag("<|channel|>");
    layout(fmt::format("commentary to=functions.{} ", call.name));
    tag("<|constrain|>");
    layout("json");
    tag("<|message|>");
    write_literal(call.arguments);
    tag(is_last ? "<|call|>" : "<|end|>");
  }

  void write_call(const WrittenCall& call) {
    if (syntax_.form == CallForm::elements) {
      return write_elements(call, *syntax_.elements);
    }
    if (syntax_.form == CallForm::json) {
      write_literal({{"name", call.name}, {"arguments", call.arguments}});
      return line();
    }
    layout(fmt::format("{}{}", syntax_.name_prefix, call.name));
    write_literal(call.arguments, syntax_.form == CallForm::python);
  }

  void write_literal(const Json& value, bool in_parentheses = false) {
    const bool is_braced = syntax_.form == CallForm::braced;
    if (value.is_string() && is_braced) {
      tag(syntax_.quote);
      add(Piece::Kind::value, value.get<std::string>());
      return tag(syntax_.quote);
    }
    if (!value.is_structured()) {
      return add(Piece::Kind::value, value.dump());
    }
    tag(in_parentheses ? "(" : value.is_array() ? "[" : "{");
    for (auto item = value.begin(); item != value.end(); ++item) {
      layout(item == value.begin() ? "" : is_braced ? "," : ", ");
      if (value.is_object()) {
        layout(in_parentheses ? item.key() + '='
               : is_braced    ? item.key() + ':'
                              : Json(item.key()).dump() + ": ");
      }
      write_literal(*item);
    }
    tag(in_parentheses ? ")" : value.is_array() ? "]" : "}");
  }

  void write_named(std::string_view start, const std::string& name, const ElementTags& tags) {
    if (tags.name_end.empty()) {
      tag(start);
      layout(name);
    } else {
      tag(fmt::format("{}{}{}", start, name, tags.name_end));
    }
  }

  void write_elements(const WrittenCall& call, const ElementTags& tags) {
    write_named(tags.call_start, call.name, tags);
    line();
    for (const auto& [key, value] : call.arguments.items()) {
      write_named(tags.key_start, key, tags);
      tag(tags.key_end);
      line(!tags.key_end.empty() || tags.pads_values);
      tag(tags.value_start);
      add(Piece::Kind::value, value.is_string() ? value.get<std::string>() : value.dump());
      line(tags.pads_values);
      tag(tags.value_end);
      line();
    }
    tag(tags.call_end);
    line(!tags.call_end.empty());
  }

  Markup markup_;
  const Syntax& syntax_;
  bool has_lines_;
  Pieces pieces_;
};

// Follows a `$ref`, if the schema is one.
inline const Json& resolved(const Json& schema, const Json& root) {
  return schema.contains("$ref")
             ? root.at(Json::json_pointer(schema["$ref"].get<std::string>().substr(1)))
             : schema;
}

class CallDrawer {
 public:
  CallDrawer(const Json& tools, Markup markup, bool has_lines, unsigned seed)
      : tools_(tools), markup_(markup), has_lines_(has_lines), random_(seed) {}

  // Without `holds_markup`, strings are mere words.
  std::vector<WrittenCall> calls(bool holds_markup) {
    std::vector<WrittenCall> drawn(1 + below(3));
    for (WrittenCall& call : drawn) {
      call = one_call(holds_markup);
    }
    return drawn;
  }

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  WrittenCall one_call(bool holds_markup) {
    const auto tool = std::next(tools_.begin(), static_cast<int>(below(tools_.size())));
    return {tool.key(), object(*tool, *tool, holds_markup)};
  }

  Json object(const Json& schema, const Json& root, bool holds_markup) {
    const Json properties = schema.value("properties", Json::object());
    const Json required = schema.value("required", Json::array());
    std::vector<std::string> keys;
    for (const auto& [key, member] : properties.items()) {
      if (below(2) == 0 || std::ranges::count(required, Json(key)) > 0) {
        keys.insert(keys.begin() + static_cast<int>(below(keys.size() + 1)), key);
      }
    }
    Json members = Json::object();
    for (const std::string& key : keys) {
      members[key] = value(properties[key], root, holds_markup);
    }
    return members;
  }

  Json value(const Json& given, const Json& root, bool holds_markup) {
    const Json& schema = resolved(given, root);
    if (schema.contains("anyOf")) {
      return value(schema["anyOf"][below(2)], root, holds_markup);
    }
    const Json& type = schema["type"].is_array() ? schema["type"][below(2)] : schema["type"];
    if (type == "array") {
      Json items = Json::array();
      for (std::size_t count = below(3); count > 0; --count) {
        items.push_back(value(schema["items"], root, holds_markup));
      }
      return items;
    }
    return type == "string"    ? Json(text(holds_markup))
           : type == "object"  ? object(schema, root, holds_markup)
           : type == "integer" ? Json(below(100))
           : type == "number"  ? Json(static_cast<double>(below(100)) / -8)
           : type == "boolean" ? Json(below(2) == 0)
                               : Json();
  }

  // Words, and any stretch of a reply: one tag, the end of one call and the start of the next, or
  // whole calls.
  std::string text(bool holds_markup) {
    static const std::vector<std::string> words{
        "a.txt", "é 😀", "12", "None", "\n", " ", "it's", "\"", "\\", "x < y", "[1]", "}", ", b="};
    static const std::vector<std::string> other_tags{"<think>", "</think>", "<|end|>",
                                                     "</b>",    "<path>.",  "</param>."};
    std::string text;
    for (std::size_t count = below(4); count > 0; --count) {
      if (!holds_markup || below(2) == 0) {
        text += holds_markup && below(4) == 0 ? other_tags[below(other_tags.size())]
                                              : words[below(words.size())];
        continue;
      }
      const Pieces pieces = CallWriter(markup_, has_lines_).write(calls(false));
      const std::size_t begin = below(4) == 0 ? 0 : below(pieces.size());
      const std::size_t length = below(4) == 0 ? pieces.size() : 1 + below(6);
      for (std::size_t index = begin; index < std::min(begin + length, pieces.size()); ++index) {
        text += pieces[index].text;
      }
    }
    return text;
  }

  const Json& tools_;
  Markup markup_;
  bool has_lines_;
  std::mt19937 random_;
};

}  // namespace moerun
