#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

constexpr std::size_t kSmallDict = 8;
constexpr std::size_t kCallbackBytes = 256;  // About what a closure holds.
constexpr std::size_t kAllocationSteps = 4;

template <class T>
struct Held {
  Held(T held, std::size_t bytes) : content(std::move(held)), allocation(sizeof(Held) + bytes) {}
  T content;
  Budget::Allocation allocation;
};

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const Dict::Entry& entry) {
           const Value* other = right.find(entry.first);
           return other != nullptr && equal(entry.second, *other);
         });
}

}  // namespace

TextBuffer& TextBuffer::operator+=(std::string_view text) {
  if (bytes_.size() + text.size() > kMaxTextBytes) {
    fail("a text is longer than {} MiB", kMaxTextBytes >> 20);
  }
  Budget::spend_bytes(text.size());
  allocation_.grow(text.size());
  bytes_ += text;
  return *this;
}

template <class T>
Value Value::holding(Kind kind, T content, std::size_t bytes, int nesting) {
  if (nesting > kMaxNesting) {
    fail("a value nests more than {} levels deep", kMaxNesting);
  }
  Budget::spend(kAllocationSteps);
  Value value;
  value.kind_ = kind;
  value.nesting_ = static_cast<std::int16_t>(nesting);
  value.data_ = std::make_shared<Held<T>>(std::move(content), bytes);
  return value;
}

template <class T>
T& Value::held() const {
  return static_cast<Held<T>*>(data_.get())->content;
}

Value::Value(std::string_view text) : kind_(Kind::kString) {
  Budget::spend(kAllocationSteps);
  auto buffer = std::make_shared<TextBuffer>();
  *buffer += text;
  data_ = std::move(buffer);
  extent_ = {static_cast<std::uint32_t>(text.size()),
             static_cast<std::uint32_t>(count_characters(text))};
}

Value Value::undefined(const Value& name) {
  Value value = name.is(Kind::kString) ? name.with_markup(false) : Value();
  value.kind_ = Kind::kUndefined;
  return value;
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::kNone;
  return value;
}

Value Value::sequence(Kind kind, Values elements) {
  Budget::spend(elements.size());
  std::int16_t nesting = 0;
  for (const Value& element : elements) {
    nesting = std::max(nesting, element.nesting_);
  }
  const std::size_t bytes = elements.capacity() * sizeof(Value);
  return holding(kind, std::move(elements), bytes, nesting + 1);
}

Value Value::dict(std::shared_ptr<Dict> entries) {
  std::int16_t nesting = 0;
  for (const auto& [key, value] : *entries) {
    nesting = std::max({nesting, key.nesting_, value.nesting_});
  }
  return holding(Kind::kDict, std::move(entries), 0, nesting + 1);
}

Value Value::namespace_of(Dict& fields) {
  return holding(Kind::kNamespace, &fields, 0, 0);
}

Value Value::generator(Stream stream, const Value& captured) {
  return holding(Kind::kGenerator, std::move(stream), kCallbackBytes, captured.nesting_ + 1);
}

Value Value::function(Function call, const Value& captured) {
  return holding(Kind::kFunction, std::move(call), kCallbackBytes, captured.nesting_ + 1);
}

Value Value::loop(Attributes attributes, const Value& captured) {
  return holding(Kind::kLoop, std::move(attributes), kCallbackBytes, captured.nesting_ + 1);
}

std::string_view Value::type_name() const {
  static constexpr std::array kNames = {
      "undefined", "none",      "bool",      "int",       "float",       "string",
      "list",      "tuple",     "range",     "dict_keys", "dict_values", "dict_items",
      "dict",      "namespace", "generator", "function",  "loop"};
  return kNames.at(static_cast<std::size_t>(kind_));
}

void Value::reject(std::string_view expected) const {
  if (is(Kind::kUndefined) && data_ != nullptr) {
    fail("'{}' is undefined", own_bytes());
  }
  fail("expected {}, found {}", expected, type_name());
}

bool Value::truth() const {
  if (is_number()) {
    return is_integral() ? integer_ != 0 : real_ != 0;
  }
  return !is(Kind::kNone) && (kind_ > Kind::kDict || length() > 0);
}

Integer Value::integer() const {
  if (!is_integral()) {
    reject("an integer");
  }
  return integer_;
}

double Value::real() const {
  if (!is_number()) {
    reject("a number");
  }
  return is_integral() ? static_cast<double>(integer_) : real_;
}

std::string_view Value::own_bytes() const {
  return static_cast<const TextBuffer*>(data_.get())->view().substr(0, extent_.bytes);
}

std::string_view Value::text() const {
  if (!is(Kind::kString)) {
    reject("a string");
  }
  return own_bytes();
}

const Values& Value::elements() const {
  if (!has_elements()) {
    reject("a list");
  }
  return held<Values>();
}

const Dict& Value::entries() const {
  if (!is(Kind::kDict)) {
    reject("a dict");
  }
  return *held<std::shared_ptr<Dict>>();
}

Dict& Value::fields() const {
  if (!is(Kind::kNamespace)) {
    reject("a namespace");
  }
  return *held<Dict*>();
}

Value Value::call(const Arguments& arguments) const {
  if (!is(Kind::kFunction)) {
    reject("a function");
  }
  return held<Function>()(arguments);
}

Value Value::loop_attribute(const Value& name) const {
  if (!is(Kind::kLoop)) {
    reject("a loop");
  }
  return held<Attributes>()(name);
}

std::size_t Value::length() const {
  switch (kind_) {
    case Kind::kUndefined:
      return 0;
    case Kind::kString:
      return extent_.characters;
    case Kind::kDict:
      return entries().size();
    default:
      return elements().size();
  }
}

Stream Value::iterate() const {
  return [self = *this, next = std::size_t{0}]() mutable -> std::optional<Value> {
    const Budget::Descent descent;
    if (self.is(Kind::kGenerator)) {
      return self.held<Stream>()();
    }
    if (next == (self.is(Kind::kString) ? self.text().size() : self.length())) {
      return std::nullopt;
    }
    if (self.is(Kind::kString)) {
      std::string_view rest = self.text().substr(next);
      const std::string_view character = pop_front(rest);
      next += character.size();
      return character;
    }
    return self.is(Kind::kDict) ? self.entries().begin()[next++].first : self.elements()[next++];
  };
}

Values Value::collect() const {
  Values all;
  Budget::Allocation allocation(0);
  const Stream next = iterate();
  while (auto element = next()) {
    allocation.grow(sizeof(Value));
    all.push_back(std::move(*element));
  }
  return all;
}

Value Value::followed_by(const Value& suffix) const {
  const std::string_view prefix = text();
  const auto* shared = static_cast<const TextBuffer*>(data_.get());
  Value joined = is_extensible_ && prefix.size() == shared->view().size() ? *this : Value(prefix);
  const std::string_view added = suffix.text();
  // Stray continuation bytes belong to the character before them.
  const bool merges = !prefix.empty() && !added.empty() && is_continuation(added.front());
  *static_cast<TextBuffer*>(joined.data_.get()) += added;
  joined.extent_.bytes += suffix.extent_.bytes;
  joined.extent_.characters += suffix.extent_.characters - (merges ? 1 : 0);
  joined.is_extensible_ = true;
  joined.is_markup_ = false;
  return joined;
}

Value Value::with_markup(bool is_markup) const {
  Value value = *this;
  value.is_markup_ = is_markup;
  return value;
}

std::size_t Dict::position_of(const Value& key) const {
  if (size() > kSmallDict && key.is(Kind::kString)) {
    Budget::spend_bytes(key.text().size());
    const auto found = positions_.find(key.text());
    return found == positions_.end() ? size() : found->second;
  }
  const auto matches = [&](const Entry& entry) { return equal(entry.first, key); };
  return std::ranges::find_if(entries_, matches) - entries_.begin();
}

const Value* Dict::find(const Value& key) const {
  const std::size_t position = position_of(key);
  return position < size() ? &entries_[position].second : nullptr;
}

void Dict::set(const Value& key, Value value) {
  require_hashable(key);
  if (const std::size_t position = position_of(key); position < size()) {
    entries_[position].second = std::move(value);
    return;
  }
  Budget::spend(kAllocationSteps);
  allocation_.grow(2 * sizeof(Entry));
  entries_.emplace_back(key, std::move(value));
  if (size() <= kSmallDict) {
    return;
  }
  for (std::size_t i = size() == kSmallDict + 1 ? 0 : size() - 1; i < size(); ++i) {
    if (const Value& name = entries_[i].first; name.is(Kind::kString)) {
      allocation_.grow(name.text().size());
      positions_.emplace(name.text(), i);
    }
  }
}

bool equal(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is_number() && right.is_number()) {
    return left.is_integral() && right.is_integral() ? left.integer() == right.integer()
                                                     : left.real() == right.real();
  }
  if (left.kind() != right.kind()) {
    return false;
  }
  switch (left.kind()) {
    case Kind::kUndefined:
    case Kind::kNone:
      return true;
    case Kind::kString:
      if (left.length() != right.length()) {
        return false;
      }
      Budget::spend_bytes(left.text().size());
      return left.text() == right.text();
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kRange:
      return std::ranges::equal(left.elements(), right.elements(), equal);
    case Kind::kDict:
      return equal_dicts(left.entries(), right.entries());
    case Kind::kDictKeys:
    case Kind::kDictItems:
      return std::ranges::is_permutation(left.elements(), right.elements(), equal);
    default:
      return left.is_same_object(right);
  }
}

void require_hashable(const Value& key) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) {
    fail("a {} cannot be a key", key.type_name());
  }
}

Value dict_view(const Value& dict, Kind kind) {
  Values elements;
  for (const auto& [key, value] : dict.entries()) {
    elements.push_back(kind == Kind::kDictItems  ? Value::tuple({key, value})
                       : kind == Kind::kDictKeys ? key
                                                 : value);
  }
  return Value::sequence(kind, std::move(elements));
}

}  // namespace moerun::jinja
