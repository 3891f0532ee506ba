#include <algorithm>

#include "base/fail.h"
#include "base/parse_number.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace moerun::jinja {
namespace {

// Picks a part of each element: "function.name", "items.0", an index, or none for the whole.
class Path {
 public:
  explicit Path(const Value& path) {
    if (!path.is(Kind::kString)) {
      keys_ = Value::list(path.is(Kind::kNone) ? Values{} : Values{path});
      return;
    }
    Values keys = call_string_method("split", path, {"."}).elements();
    for (Value& key : keys) {
      if (const auto index = parse_number<std::uint64_t>(key.text())) {
        key = *index;
      }
    }
    keys_ = Value::list(std::move(keys));
  }

  [[nodiscard]] Value follow(Value element, const Value& fallback = Value::none()) const {
    for (const Value& key : keys_.elements()) {
      Budget::spend(1);
      element = item(element, key);
      if (element.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) {
        element = fallback;
      }
    }
    return element;
  }

 private:
  Value keys_;
};

Value sort_key(const Value& value, const Value& case_sensitive) {
  return value.is(Kind::kString) && !case_sensitive.truth() ? call_string_method("lower", value)
                                                            : value;
}

// A generator of what `transform` makes of each element, less those for which it gives nothing.
Value lazily(const Value& source, const Arguments& arguments,
             std::function<std::optional<Value>(const Value&)> transform) {
  Values captured = arguments.positional;
  captured.push_back(source);
  for (const auto& keyword : arguments.keywords) {
    captured.push_back(keyword.second);
  }
  const Value held = Value::list(std::move(captured));
  return Value::generator(
      [held, next = source.iterate(), transform = std::move(transform)]() -> std::optional<Value> {
        while (const auto element = next()) {
          if (auto result = transform(*element)) {
            return result;
          }
        }
        return std::nullopt;
      },
      held);
}

Value generator_of(const Value& source) {
  return Value::generator(source.iterate(), source);
}

// `map` and `select` take none, and anything else that is false, as empty.
Value or_empty(const Value& source) {
  return source.truth() ? source : Value::list({});
}

Value pop_argument(Arguments& arguments, std::string_view name) {
  if (arguments.positional.empty()) {
    fail("the argument '{}' is missing", name);
  }
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

Value map(const Value& source, const Arguments& arguments) {
  if (arguments.positional.empty()) {
    const auto bound = arguments.bind({{"attribute"}, {"default", Value::none()}});
    return lazily(or_empty(source), arguments,
                  [path = Path(bound[0]), fallback = bound[1]](const Value& element) {
                    return path.follow(element, fallback);
                  });
  }
  Arguments rest = arguments;
  const Value filter = pop_argument(rest, "filter");
  return lazily(or_empty(source), arguments, [filter, rest](const Value& element) {
    return apply_filter(filter.text(), element, rest);
  });
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& source, const Arguments& arguments) {
  Arguments rest = arguments;
  const Path path(kByAttribute ? pop_argument(rest, "attribute") : Value::none());
  const auto test =
      rest.positional.empty() ? std::nullopt : std::optional(pop_argument(rest, "test"));
  return lazily(or_empty(source), arguments, [path, test, rest](const Value& element) {
    const Value part = path.follow(element);
    const bool passes = test ? apply_test(test->text(), part, rest) : part.truth();
    return passes == kKeep ? std::optional(element) : std::nullopt;
  });
}

Value unique(const Value& source, const Arguments& arguments) {
  const auto bound = arguments.bind({{"case_sensitive", false}, {"attribute", Value::none()}});
  return lazily(source, arguments,
                [case_sensitive = bound[0], path = Path(bound[1]),
                 seen = std::make_shared<Dict>()](const Value& element) {
                  const std::size_t known = seen->size();
                  seen->set(sort_key(path.follow(element), case_sensitive), true);
                  return seen->size() > known ? std::optional(element) : std::nullopt;
                });
}

Value items(const Value& dict) {
  return generator_of(dict.is(Kind::kUndefined) ? dict : dict_view(dict, Kind::kDictItems));
}

Value to_list(const Value& source) {
  return source.is(Kind::kList) ? source : Value::list(source.collect());
}

Value reverse(const Value& source) {
  const Value none = Value::none();
  if (source.is(Kind::kString)) {
    return slice(source, none, none, -1);
  }
  const Value reversed = slice(to_list(source), none, none, -1);
  return source.is(Kind::kGenerator) ? reversed : generator_of(reversed);
}

Value first(const Value& source) {
  return source.iterate()().value_or(Value());
}

Value last(const Value& source) {
  if (source.is(Kind::kGenerator)) {
    source.reject("a list");
  }
  return item(source.is_indexed() ? source : to_list(source), -1);
}

Value join(const Value& source, const Arguments& arguments) {
  const auto [separator, attribute] = arguments.bind({{"d", ""}, {"attribute", Value::none()}});
  const Path path(attribute);
  Values parts = source.collect();
  for (Value& part : parts) {
    part = to_string(path.follow(part));
  }
  return call_string_method("join", to_string(separator), {Value::list(std::move(parts))});
}

Value sum(const Value& source, const Arguments& arguments) {
  auto [attribute, total] = arguments.bind({{"attribute", Value::none()}, {"start", 0}});
  const Path path(attribute);
  for (const Value& element : source.collect()) {
    total = add(total, path.follow(element));
  }
  return total;
}

Value sorted(const Value& source, const std::function<Value(const Value&)>& key_of,
             const Value& descending) {
  std::vector<Dict::Entry> keyed;
  Budget::Allocation allocation(0);
  for (const Value& element : source.collect()) {
    allocation.grow(2 * sizeof(Dict::Entry));
    keyed.emplace_back(key_of(element), element);
  }
  sort_by_key(keyed, descending.truth());
  Values elements(keyed.size());
  std::ranges::transform(keyed, elements.begin(), &Dict::Entry::second);
  return Value::list(std::move(elements));
}

Value sort(const Value& source, const Arguments& arguments) {
  const auto [descending, case_sensitive, attributes] =
      arguments.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", Value::none()}});
  const Value names = attributes.is(Kind::kString) ? call_string_method("split", attributes, {","})
                                                   : Value::list({attributes});
  const std::vector<Path> paths(names.elements().begin(), names.elements().end());
  const auto key_of = [&paths, exact = case_sensitive](const Value& element) {
    Values key(paths.size());
    std::ranges::transform(paths, key.begin(),
                           [&](const Path& path) { return sort_key(path.follow(element), exact); });
    return Value::list(std::move(key));
  };
  return sorted(source, key_of, descending);
}

Value sort_dict(const Value& dict, const Arguments& arguments) {
  const auto [case_sensitive, by, descending] =
      arguments.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by.text() != "key" && by.text() != "value") {
    fail("a dict is sorted by key or by value");
  }
  const auto key_of = [side = by.text() == "key" ? 0 : 1, exact = case_sensitive](
                          const Value& pair) { return sort_key(pair.elements()[side], exact); };
  return sorted(dict_view(dict, Kind::kDictItems), key_of, descending);
}

template <bool kLargest>
Value extreme(const Value& source, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.bind({{"case_sensitive", false}, {"attribute", Value::none()}});
  const auto key_of = [path = Path(attribute), exact = case_sensitive](const Value& element) {
    return sort_key(path.follow(element), exact);
  };
  return first(sorted(source, key_of, kLargest));
}

constexpr Builtin kFilters[] = {
    {"count", without_arguments<&Value::length>},
    {"dictsort", sort_dict},
    {"first", without_arguments<first>},
    {"items", without_arguments<items>},
    {"join", join},
    {"last", without_arguments<last>},
    {"length", without_arguments<&Value::length>},
    {"list", without_arguments<to_list>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", without_arguments<reverse>},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

std::span<const Builtin> collection_filters() {
  return kFilters;
}

}  // namespace moerun::jinja
