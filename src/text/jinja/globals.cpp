#include <ctime>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace moerun::jinja {
namespace {

constexpr int kMaxRange = 100'000;  // As in Jinja's sandbox.

// Python's dict(): a dict or pairs, and then keywords.
void fill(Dict& dict, const Arguments& arguments) {
  const auto [source] = Arguments{arguments.positional, {}}.bind({{"source", Value::list({})}});
  const Value pairs = source.is(Kind::kDict) ? dict_view(source, Kind::kDictItems) : source;
  for (const Value& pair : pairs.collect()) {
    const Values entry = unpack(pair, 2);
    dict.set(entry[0], entry[1]);
  }
  for (const auto& [name, value] : arguments.keywords) {
    dict.set(name, value);
  }
}

Value make_dict(const Arguments& arguments) {
  auto dict = std::make_shared<Dict>();
  fill(*dict, arguments);
  return Value::dict(std::move(dict));
}

Value make_range(const Arguments& arguments) {
  const auto [first, second, stride] = arguments.bind({{"start"}, {"stop", 0}, {"step", 1}});
  const bool has_start = arguments.positional.size() > 1;
  const Integer stop = (has_start ? second : first).integer();
  const Integer step = stride.integer();
  if (step == 0) {
    fail("a range's step cannot be zero");
  }
  Values numbers;
  for (Integer i = has_start ? first.integer() : 0; step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == kMaxRange) {
      fail("a range has more than {} numbers", kMaxRange);
    }
    numbers.emplace_back(i);
  }
  return Value::sequence(Kind::kRange, std::move(numbers));
}

Value raise_exception(const Arguments& arguments) {
  const auto [message] = arguments.bind({{"message"}});
  throw Rejection(std::string(to_string(message).text()));
}

Value strftime_now(const Arguments& arguments) {
  const auto [format] = arguments.bind({{"format"}});
  timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  TextBuffer out;
  for (std::string_view rest = format.text(); !rest.empty();) {
    const std::size_t size =
        rest.front() == '%' ? std::min(rest.find_first_not_of("-_0^#", 1), rest.size()) + 1 : 1;
    const std::string piece(rest.substr(0, size));
    rest.remove_prefix(piece.size());
    if (piece == "%f") {
      out += fmt::format("{:06}", now.tv_nsec / 1000);
    } else if (piece != "%z" && piece != "%Z") {  // Python's local time has no zone.
      std::array<char, 64> text{};
      out += {text.data(), std::strftime(text.data(), text.size(), piece.c_str(), &local)};
    }
  }
  return out.view();
}

}  // namespace

Globals::Globals() {
  functions_.set("dict", Value::function(make_dict));
  functions_.set("range", Value::function(make_range));
  functions_.set("raise_exception", Value::function(raise_exception));
  functions_.set("strftime_now", Value::function(strftime_now));
  functions_.set("namespace", Value::function([this](const Arguments& arguments) {
                   Dict& fields = namespaces_.emplace_back();
                   fill(fields, arguments);
                   return Value::namespace_of(fields);
                 }));
  for (const char* name : {"cycler", "joiner", "lipsum"}) {
    functions_.set(name, Value::function([name](const Arguments&) -> Value {
                     fail("the function '{}' is not supported", name);
                   }));
  }
}

Value Globals::find(const Value& name) const {
  const Value* function = functions_.find(name);
  return function != nullptr ? *function : Value::undefined(name);
}

}  // namespace moerun::jinja
