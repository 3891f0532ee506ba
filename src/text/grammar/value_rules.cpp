#include "text/grammar/value_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

namespace moerun::grammar {
namespace {

constexpr std::string_view kName = "[a-zA-Z_][a-zA-Z0-9_]{0,63}";

bool is_name(std::string_view key) {
  const auto is_plain = [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; };
  return !key.empty() && std::ranges::all_of(key, is_plain);
}

}  // namespace

Term ValueRules::of(const Field& root, bool is_strict, Notation notation, Types types) {
  const Schema schema{root, is_strict, &steps_, bases_in(root.json())};
  known_.clear();
  Shape shape(schema, types);
  shape.add(root);
  Term rule = rule_of(std::move(shape), notation, 0);
  try {
    for (; !tasks_.empty(); tasks_.pop_front()) {
      write(tasks_.front());
    }
  } catch (const TooLarge& error) {
    root.reject(fmt::format("is too large: {}", error.what()));
  }
  if (!rules_.can_match(rule)) {
    root.reject(types == kObject ? "is a schema that no object satisfies"
                                 : "is a schema that no value satisfies");
  }
  return rule;
}

Term ValueRules::rule_of(Shape shape, Notation notation, int depth) {
  const auto [place, is_new] =
      known_.try_emplace(fmt::format("{} {}", static_cast<int>(notation), shape.identity()));
  if (is_new) {
    if (depth > kMaxSchemaDepth) {
      shape.place().reject(fmt::format("is more than {} levels deep", kMaxSchemaDepth));
    }
    place->second = rules_.add();
    tasks_.push_back({std::move(shape), notation, place->second, depth});
  }
  return place->second;
}

void ValueRules::write(const Task& task) {
  const auto& [shape, notation, rule, depth] = task;
  if (std::optional<std::vector<Shape>> alternatives = shape.alternatives()) {
    for (Shape& alternative : *alternatives) {
      rules_.add_way(rule, rule_of(std::move(alternative), notation, depth));
    }
    return;
  }
  if (const std::optional<std::vector<const Json*>> values = shape.values()) {
    for (const Json* value : *values) {
      rules_.add_way(rule, constant(*value, notation));
    }
    return;
  }
  const Types types = shape.types();
  for (const Json& value : {Json(), Json(true), Json(false)}) {
    if ((types & (value.is_null() ? kNull : kBoolean)) != 0) {
      rules_.add_way(rule, keyword(value, notation) + end_of(notation));
    }
  }
  if ((types & kNumber) != 0) {
    rules_.add_way(rule, number_term(rules_, shape, types) + end_of(notation));
  }
  if ((types & kString) != 0) {
    rules_.add_way(rule, string_term(rules_, shape, quoting_of(notation)));
  }
  if (notation == Notation::bare && (types & (kArray | kObject)) != 0) {
    const Term structure =
        rule_of(shape.of_types(types & (kArray | kObject)), Notation::json, depth);
    return rules_.add_way(rule, structure + end_of(notation));
  }
  if ((types & kArray) != 0) {
    write_array(task);
  }
  if ((types & kObject) != 0) {
    shape.cannot_enforce_any({"dependentRequired", "dependentSchemas", "dependencies"});
    const Frame frame = frame_of(notation);
    shape.is_map() ? write_map(task, frame) : write_record(task, frame);
  }
}

// Room for any usual layout, and no more.
Term ValueRules::blanks() {
  return rules_.shared({R"(Regex("( |\\n[ \\t]{0,32}){0,1}") (=["{}\[\]0-9tfnTFN\-]))"});
}

ValueRules::Frame ValueRules::frame_of(Notation notation) {
  if (notation == Notation::keywords) {
    return {.open = literal("("),
            .separator = literal(", "),
            .close = literal(")"),
            .empty = literal("()"),
            .after_key = literal("="),
            .values = Notation::python};
  }
  if (notation == Notation::braced) {
    return {.open = literal("{"),
            .separator = literal(","),
            .close = literal("}"),
            .empty = literal("{}"),
            .after_key = literal(":"),
            .values = notation};
  }
  if (notation == Notation::elements) {
    const ElementTags& tags = *syntax_.elements;
    const Term padding = literal(tags.pads_values ? "\n" : "");
    const Term line = tags.name_end.empty() ? rules_.regex("\n?") : literal("\n");
    const Term joint = tags.name_end.empty()
                           ? rules_.tag(tags.key_end) + line + rules_.tag(tags.value_start)
                           : literal(tags.name_end);
    return {.open = {},
            .separator = {},
            .close = {},
            .empty = {},
            .before_key = rules_.tag(tags.key_start),
            .after_key = joint + padding,
            .after_value = line,
            .values = Notation::bare};
  }
  return {.open = literal("{") + blanks(),
          .separator = literal(",") + blanks(),
          .close = blanks() + literal("}"),
          .empty = literal("{}"),
          .after_key = literal(":") + rules_.shared({R"(Regex(" ?") (=["{\[0-9tfnTFN\-]))"}),
          .values = notation,
          .quotes_keys = true};
}

Term ValueRules::end_of(Notation notation) const {
  if (notation != Notation::bare) {
    return {};
  }
  const ElementTags& tags = *syntax_.elements;
  return literal(tags.pads_values ? "\n" : "") + rules_.tag(tags.value_end);
}

Quoting ValueRules::quoting_of(Notation notation) const {
  if (notation == Notation::braced) {
    const Term quote = rules_.tag(syntax_.quote);
    return {true, quote, quote, {std::string(syntax_.quote)}};
  }
  if (notation == Notation::bare) {
    const ElementTags& tags = *syntax_.elements;
    return {true, {}, end_of(notation), {std::string(tags.value_end), std::string(tags.key_start)}};
  }
  return {};
}

// Null, true or false. Some templates write these as Python does, and the readers take either.
Term ValueRules::keyword(const Json& value, Notation notation) {
  Term own = literal(value.dump());
  if (notation != Notation::python && notation != Notation::bare) {
    return own;
  }
  return rules_.any_of({own, literal(value.is_null() ? "None" : value == true ? "True" : "False")});
}

Term ValueRules::key_term(const std::string& key, const Frame& frame, Notation notation) {
  const bool is_quoted = frame.quotes_keys || (notation != Notation::elements && !is_name(key));
  return frame.before_key + (is_quoted ? constant(key, frame.values) : literal(key)) +
         frame.after_key;
}

Term ValueRules::constant(const Json& value, Notation notation) {
  if (const Quoting quoting = quoting_of(notation); value.is_string() && quoting.is_bare) {
    return quoting.open + literal(value.get_ref<const std::string&>()) + quoting.close;
  }
  if (value.is_null() || value.is_boolean()) {
    return keyword(value, notation) + end_of(notation);
  }
  if (notation == Notation::bare) {
    return constant(value, Notation::json) + end_of(notation);
  }
  if (!value.is_structured()) {
    return literal(value.dump());
  }
  const Frame frame = frame_of(notation);
  Term all = value.is_array() ? literal("[") : frame.open;
  for (auto item = value.begin(); item != value.end(); ++item) {
    all += item == value.begin() ? Term{} : frame.separator;
    all += value.is_array() ? Term{} : key_term(item.key(), frame, notation);
    all += constant(*item, frame.values) + frame.after_value;
  }
  return all + (value.is_array() ? literal("]") : frame.close);
}

void ValueRules::write_array(const Task& task) {
  const Shape& shape = task.shape;
  const auto [least, most] = shape.count("minItems", "maxItems");
  shape.cannot_enforce_any({"contains"});
  for (const Field& unique : shape.all("uniqueItems")) {
    if (unique.flag() && most.value_or(2) > 1) {
      shape.cannot_enforce(unique);
    }
  }
  if (least > most.value_or(least)) {
    return;
  }
  if (least == 0) {
    rules_.add_way(task.rule, literal("[]"));
  }
  if (most == 0) {
    return;
  }
  const Notation notation = task.notation;
  const auto item = [&](int index) { return rule_of(shape.item(index), notation, task.depth + 1); };
  const Term space = notation == Notation::braced ? Term{} : blanks();
  const Term comma = literal(",") + space;

  // What may follow the items that have schemas of their own, and then each shorter start.
  const int prefix = std::max(std::min(shape.prefix_items(), most.value_or(INT32_MAX)), 1);
  Term rest = least <= prefix ? rules_.any_of({{}}) : rules_.add();
  if (most != prefix) {
    rules_.add_way(rest,
                   repeated(rules_.any_of({comma + item(prefix)}), std::max(least - prefix, 1),
                            most ? std::optional(*most - prefix) : std::nullopt));
  }
  for (int index = prefix - 1; index > 0; --index) {
    rest = rules_.any_of({comma + item(index) + rest});
    if (least <= index) {
      rules_.add_way(rest, {});
    }
  }
  rules_.add_way(task.rule, literal("[") + space + item(0) + rest + space + literal("]"));
}

void ValueRules::write_record(const Task& task, const Frame& frame) {
  const Shape& shape = task.shape;
  std::vector<std::string> keys = shape.keys();
  if (task.notation == Notation::braced) {
    std::ranges::sort(keys);  // As Gemma's template shows them.
  }
  const std::vector<std::string> listed = shape.required_keys();
  const std::set<std::string> required(listed.begin(), listed.end());
  const Count count = shape.count("minProperties", "maxProperties");
  constexpr std::string_view kWhy = "the object lists its keys";
  shape.cannot_enforce_any({"patternProperties", "propertyNames"}, kWhy);
  if (count.least > std::max<int>(std::ssize(required), 1)) {
    shape.cannot_enforce_any({"minProperties"}, kWhy);
  }
  if (count.most.value_or(INT32_MAX) < std::ssize(keys)) {
    shape.cannot_enforce_any({"maxProperties"}, kWhy);
  }

  // From the last key back: the members from one key on, as an object's first and as later ones.
  Term as_first = rules_.add();
  Term as_later;
  bool may_end = true;
  for (const std::string& key : keys | std::views::reverse) {
    const Term members = key_term(key, frame, task.notation) +
                         rule_of(shape.member(key), frame.values, task.depth + 1) +
                         frame.after_value + as_later;
    const bool is_required = required.contains(key);
    may_end = may_end && !is_required;
    as_first = is_required ? rules_.any_of({members}) : rules_.any_of({members, as_first});
    as_later = frame.separator + as_first;
    if (may_end) {
      as_later = rules_.any_of({as_later, {}});
    }
  }
  rules_.add_way(task.rule, frame.open + as_first + frame.close);
  if (may_end && count.least == 0) {
    rules_.add_way(task.rule, frame.empty);
  }
}

Term ValueRules::key_of_map(const Task& task, const Frame& frame) {
  const Shape& shape = task.shape;
  if (!frame.quotes_keys) {
    shape.cannot_enforce_any({"patternProperties", "propertyNames"}, "the keys have no quotes");
    return rules_.regex(kName);
  }
  const std::vector<Field> patterns = shape.all("patternProperties");
  if (patterns.empty() || patterns.front().json().empty()) {
    return rule_of(shape.key_of_map(), frame.values, task.depth + 1);
  }
  const Field& first = patterns.front();
  if (patterns.size() > 1 || first.json().size() > 1 || !shape.all("propertyNames").empty()) {
    shape.cannot_enforce(first, "keys can have only one pattern");
  }
  const std::optional<Pattern> pattern =
      pattern_at(first, first.json().begin().key(), shape, PatternUse::quoted_string);
  return pattern ? literal("\"") + pattern_term(rules_, *pattern, literal("\""))
                 : rule_of(shape.key_of_map(), frame.values, task.depth + 1);
}

void ValueRules::write_map(const Task& task, const Frame& frame) {
  const Shape& shape = task.shape;
  const auto [least, most] = shape.count("minProperties", "maxProperties");
  if (least > 1) {
    shape.cannot_enforce_any({"minProperties"}, "a key might come twice");
  }
  if (least == 0) {
    rules_.add_way(task.rule, frame.empty);
  }
  if (most == 0 || least > most.value_or(least)) {
    return;
  }
  const Term value = rule_of(shape.member(std::nullopt), frame.values, task.depth + 1);
  const Term member = rules_.any_of(
      {frame.before_key + key_of_map(task, frame) + frame.after_key + value + frame.after_value});
  const Term others = repeated(rules_.any_of({frame.separator + member}), std::max(least - 1, 0),
                               most ? std::optional(*most - 1) : std::nullopt);
  rules_.add_way(task.rule, frame.open + member + others + frame.close);
}

}  // namespace moerun::grammar
