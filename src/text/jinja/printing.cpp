#include "text/jinja/printing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/parse_number.h"
#include "text/jinja/operators.h"
#include "text/jinja/unicode.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

// fmt picks the same digits as Python, and changes to an exponent at the same sizes.
std::string float_repr(double number) {
  std::string digits = std::isnan(number) ? "nan" : fmt::format("{}", number);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

// Writes the backslash and letter of a character in `characters`, if it is there.
bool write_short_escape(TextBuffer& out, char32_t code_point, std::u32string_view characters,
                        std::string_view letters) {
  const std::size_t index = characters.find(code_point);
  if (index == std::u32string_view::npos) {
    return false;
  }
  out += "\\";
  out += letters.substr(index, 1);
  return true;
}

void write_string_repr(TextBuffer& out, std::string_view text) {
  const bool use_double = text.find('\'') != text.npos && text.find('"') == text.npos;
  const std::string_view quote = use_double ? "\"" : "'";
  const std::u32string_view escaped = use_double ? U"\\\n\r\t" : U"\\\n\r\t'";
  out += quote;
  while (!text.empty()) {
    const std::string_view character = pop_front(text);
    const char32_t code_point = code_point_of(character);
    if (!write_short_escape(out, code_point, escaped, "\\nrt'")) {
      out += is_printable(code_point) ? std::string(character) : python_escape(code_point);
    }
  }
  out += quote;
}

void write_repr(TextBuffer& out, const Value& value);

void write_elements(TextBuffer& out, const Value& value, std::string_view open,
                    std::string_view close) {
  out += open;
  std::string_view separator;
  for (const Value& element : value.elements()) {
    out += std::exchange(separator, ", ");
    write_repr(out, element);
  }
  out += close;
}

void write_entries(TextBuffer& out, const Dict& entries) {
  out += "{";
  std::string_view separator;
  for (const auto& [key, value] : entries) {
    out += std::exchange(separator, ", ");
    write_repr(out, key);
    out += ": ";
    write_repr(out, value);
  }
  out += "}";
}

void write_repr(TextBuffer& out, const Value& value) {
  switch (value.kind()) {
    case Kind::kUndefined:
      out += "Undefined";
      break;
    case Kind::kNone:
      out += "None";
      break;
    case Kind::kBool:
      out += value.truth() ? "True" : "False";
      break;
    case Kind::kInt:
      out += fmt::format("{}", value.integer());
      break;
    case Kind::kFloat:
      out += float_repr(value.real());
      break;
    case Kind::kString:
      out += value.is_markup() ? "Markup(" : "";
      write_string_repr(out, value.text());
      out += value.is_markup() ? ")" : "";
      break;
    case Kind::kList:
      write_elements(out, value, "[", "]");
      break;
    case Kind::kTuple:
      write_elements(out, value, "(", value.length() == 1 ? ",)" : ")");
      break;
    case Kind::kDictKeys:
    case Kind::kDictValues:
    case Kind::kDictItems:
      out += value.type_name();
      write_elements(out, value, "([", "])");
      break;
    case Kind::kDict:
      write_entries(out, value.entries());
      break;
    default:
      fail("printing a {} is not supported", value.type_name());
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const Arguments& arguments) {
    const auto [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind({{"ensure_ascii", false},
                        {"indent", Value::none()},
                        {"separators", Value::none()},
                        {"sort_keys", false}});
    ensure_ascii_ = ensure_ascii.truth();
    sort_keys_ = sort_keys.truth();
    if (!indent.is(Kind::kNone)) {
      indent_ = indentation(indent);
      comma_ = ",";
    }
    if (!separators.is(Kind::kNone)) {
      const Values pair = unpack(separators, 2);
      comma_ = pair[0];
      colon_ = pair[1];
    }
  }

  void write(const Value& value, int level) {
    if (value.is(Kind::kString)) {
      write_string(value.text());
    } else if (value.is(Kind::kDict)) {
      write_object(value.entries(), level);
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple)) {
      write_members(value.elements(), "[]", level,
                    [&](const Value& element) { write(element, level + 1); });
    } else {
      out_ += scalar(value);
    }
  }

  [[nodiscard]] Value result() const { return out_.view(); }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Kind::kNone)) {
      return "null";
    }
    if (value.is(Kind::kBool)) {
      return value.truth() ? "true" : "false";
    }
    if (!value.is_number()) {
      value.reject("a value that JSON can hold");
    }
    if (const double number = value.real(); !std::isfinite(number)) {
      return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
    }
    return std::string(to_string(value).text());
  }

  void write_string(std::string_view text) {
    const auto needs_escape = [&](unsigned char byte) {
      return byte < ' ' || byte == '"' || byte == '\\' || (ensure_ascii_ && byte > '~');
    };
    out_ += "\"";
    while (true) {
      const std::size_t plain = std::ranges::find_if(text, needs_escape) - text.begin();
      out_ += text.substr(0, plain);
      text.remove_prefix(plain);
      if (text.empty()) {
        break;
      }
      write_escape(code_point_of(pop_front(text)));
    }
    out_ += "\"";
  }

  void write_escape(char32_t code_point) {
    if (code_point > 0xffff) {
      write_escape(0xd800 + ((code_point - 0x10000) >> 10));
      write_escape(0xdc00 + (code_point & 0x3ff));
    } else if (!write_short_escape(out_, code_point, U"\"\\\n\r\t\b\f", "\"\\nrtbf")) {
      out_ += fmt::format("\\u{:04x}", static_cast<unsigned>(code_point));
    }
  }

  void write_object(const Dict& dict, int level) {
    std::vector<Dict::Entry> entries(dict.begin(), dict.end());
    if (sort_keys_) {
      sort_by_key(entries, false);
    }
    write_members(entries, "{}", level, [&](const Dict::Entry& entry) {
      write_string(entry.first.is(Kind::kString) ? entry.first.text() : scalar(entry.first));
      out_ += colon_.text();
      write(entry.second, level + 1);
    });
  }

  void write_members(const auto& members, std::string_view brackets, int level,
                     const auto& write_member) {
    out_ += brackets.substr(0, 1);
    std::string_view separator;
    for (const auto& member : members) {
      out_ += std::exchange(separator, comma_.text());
      start_line(level + 1);
      write_member(member);
    }
    if (!members.empty()) {
      start_line(level);
    }
    out_ += brackets.substr(1);
  }

  void start_line(int level) {
    if (indent_) {
      out_ += "\n";
      for (int i = 0; i < level; ++i) {
        out_ += indent_->text();
      }
    }
  }

  TextBuffer out_;
  std::optional<Value> indent_;
  Value comma_ = ", ";
  Value colon_ = ": ";
  bool ensure_ascii_ = false;
  bool sort_keys_ = false;
};

// Moves the text before the first of `marks` to the output. Returns whether there is such a mark.
bool copy_until(TextBuffer& out, std::string_view& text, std::string_view marks) {
  const std::size_t size = std::min(text.find_first_of(marks), text.size());
  out += text.substr(0, size);
  text.remove_prefix(size);
  return !text.empty();
}

const Value& format_argument(const Values& values, std::size_t index) {
  if (index >= values.size()) {
    fail("the format needs more than {} values", values.size());
  }
  return values[index];
}

const Value& format_field(std::string_view field, const Arguments& arguments) {
  if (const auto index = parse_number<std::size_t>(field)) {
    return format_argument(arguments.positional, *index);
  }
  for (const auto& [name, value] : arguments.keywords) {
    Budget::spend(1);
    if (name.text() == field) {
      return value;
    }
  }
  fail("the format field {{{}}} is not supported or has no value", field);
}

}  // namespace

Value to_string(const Value& value) {
  if (value.is(Kind::kString)) {
    return value;
  }
  TextBuffer out;
  if (!value.is(Kind::kUndefined)) {
    write_repr(out, value);
  }
  return out.view();
}

Value escape_html(const Value& value) {
  if (value.is_markup()) {
    return value;
  }
  static constexpr std::string_view kSpecial = "&<>'\"";
  static constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  const Value plain = to_string(value);
  TextBuffer out;
  for (auto rest = plain.text(); copy_until(out, rest, kSpecial); rest.remove_prefix(1)) {
    out += kEntities.at(kSpecial.find(rest.front()));
  }
  return Value(out.view()).with_markup(true);
}

Value to_json(const Value& value, const Arguments& arguments) {
  JsonWriter writer(arguments);
  writer.write(value, 0);
  return writer.result();
}

Value format_percent(const Value& pattern, const Value& operand) {
  if (pattern.is_markup()) {
    fail("formatting a string marked safe is not supported");
  }
  const Values values = operand.is(Kind::kTuple) ? operand.elements() : Values{operand};
  std::size_t used = 0;
  TextBuffer out;
  for (auto rest = pattern.text(); copy_until(out, rest, "%"); rest.remove_prefix(2)) {
    if (rest.starts_with("%%")) {
      out += "%";
    } else if (rest.starts_with("%s")) {
      out += to_string(format_argument(values, used++)).text();
    } else if (rest.starts_with("%r")) {
      write_repr(out, format_argument(values, used++));
    } else if (rest.starts_with("%d")) {
      write_repr(out, truncate(format_argument(values, used++)));
    } else {
      fail("only %s, %r, %d and %% are supported in a format");
    }
  }
  if (used < values.size()) {
    fail("the format uses only {} of {} values", used, values.size());
  }
  return out.view();
}

Value format_braces(const Value& pattern, const Arguments& arguments) {
  std::size_t used = 0;
  TextBuffer out;
  for (auto rest = pattern.text(); copy_until(out, rest, "{}");) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out += rest.substr(0, 1);
      rest.remove_prefix(2);
      continue;
    }
    const std::size_t close = rest.find('}');
    if (close == 0 || close == rest.npos) {
      fail("the format has an unmatched brace");
    }
    const std::string_view field = rest.substr(1, close - 1);
    out += to_string(field.empty() ? format_argument(arguments.positional, used++)
                                   : format_field(field, arguments))
               .text();
    rest.remove_prefix(close + 1);
  }
  return out.view();
}

}  // namespace moerun::jinja
