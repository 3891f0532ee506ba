// The Python values that a template works with.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/budget.h"

namespace moerun::jinja {

class Dict;
class Value;
struct Arguments;

using Integer = __int128_t;  // JSON schemas hold the extremes of both int64 and uint64.
using Values = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;
using Stream = std::function<std::optional<Value>()>;  // Gives the next element, if any.
using Attributes = std::function<Value(const Value& name)>;

enum class Kind : std::uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kDictKeys,
  kDictValues,
  kDictItems,
  kDict,
  kNamespace,
  kGenerator,  // What `map` and `select` give: always true, with no length, and read only once.
  kFunction,
  kLoop,
};

// A text that grows within the budget.
class TextBuffer {
 public:
  TextBuffer& operator+=(std::string_view text);
  [[nodiscard]] std::string_view view() const { return bytes_; }

 private:
  std::string bytes_;
  Budget::Allocation allocation_{sizeof(TextBuffer)};
};

// Cheap to copy, and immutable but for namespaces and generators. An accessor throws an Error if
// the value is of another kind.
class Value {
 public:
  Value() = default;  // Undefined.
  Value(bool flag) : integer_(flag), kind_(Kind::kBool) {}
  Value(Integer number) : integer_(number), kind_(Kind::kInt) {}
  template <std::integral T>
  Value(T number) : Value(static_cast<Integer>(number)) {}
  Value(double number) : real_(number), kind_(Kind::kFloat) {}
  Value(std::string_view text);
  Value(const std::string& text) : Value(std::string_view(text)) {}
  Value(const char* text) : Value(std::string_view(text)) {}

  static Value undefined(const Value& name);
  static Value none();
  static Value sequence(Kind kind, Values elements);
  static Value list(Values elements) { return sequence(Kind::kList, std::move(elements)); }
  static Value tuple(Values elements) { return sequence(Kind::kTuple, std::move(elements)); }
  static Value dict(std::shared_ptr<Dict> entries);

  // Does not own the fields, since they may refer to the namespace itself.
  static Value namespace_of(Dict& fields);

  // `captured` is what the callback keeps alive, which counts towards the nesting.
  static Value generator(Stream stream, const Value& captured);
  static Value function(Function call, const Value& captured = none());
  static Value loop(Attributes attributes, const Value& captured);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_integral() const { return is(Kind::kBool) || is(Kind::kInt); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Kind::kFloat); }
  [[nodiscard]] bool is_indexed() const { return kind_ >= Kind::kString && kind_ <= Kind::kRange; }
  [[nodiscard]] bool has_elements() const {
    return kind_ >= Kind::kList && kind_ <= Kind::kDictItems;
  }
  [[nodiscard]] bool is_same_object(const Value& other) const { return data_ == other.data_; }
  [[nodiscard]] std::string_view type_name() const;

  [[nodiscard]] bool truth() const;
  [[nodiscard]] Integer integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] std::string_view text() const;  // Valid until the next call of `followed_by`.
  [[nodiscard]] const Values& elements() const;
  [[nodiscard]] const Dict& entries() const;
  [[nodiscard]] Dict& fields() const;
  [[nodiscard]] Value call(const Arguments& arguments) const;
  [[nodiscard]] Value loop_attribute(const Value& name) const;

  // Python's len(), iter() and list().
  [[nodiscard]] std::size_t length() const;
  [[nodiscard]] Stream iterate() const;
  [[nodiscard]] Values collect() const;

  // Joins two strings. A template that keeps adding to one string takes linear time.
  [[nodiscard]] Value followed_by(const Value& suffix) const;

  // A string that the `safe` filter has marked. Adding a plain string to it escapes that for HTML.
  [[nodiscard]] bool is_markup() const { return is_markup_; }
  [[nodiscard]] Value with_markup(bool is_markup) const;

  // Throws an Error that says what was expected instead, or which name is undefined.
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  // Strings that extend one another share a buffer, and each knows how much of it is its own.
  struct Extent {
    std::uint32_t bytes;
    std::uint32_t characters;
  };

  template <class T>
  static Value holding(Kind kind, T content, std::size_t bytes, int nesting);
  template <class T>
  [[nodiscard]] T& held() const;
  [[nodiscard]] std::string_view own_bytes() const;

  std::shared_ptr<void> data_;
  union {
    Integer integer_ = 0;
    double real_;
    Extent extent_;
  };
  Kind kind_ = Kind::kUndefined;
  bool is_markup_ = false;
  bool is_extensible_ = false;  // False for a template's literals, which threads share.
  std::int16_t nesting_ = 0;
};

// Keeps the order of insertion.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  [[nodiscard]] const Value* find(const Value& key) const;
  void set(const Value& key, Value value);

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }

 private:
  [[nodiscard]] std::size_t position_of(const Value& key) const;

  std::vector<Entry> entries_;
  std::map<std::string, std::size_t, std::less<>> positions_;  // Of string keys, in a large dict.
  Budget::Allocation allocation_{sizeof(Dict)};
};

// Python's ==.
bool equal(const Value& left, const Value& right);

// Throws an Error if the value cannot be a dict's key.
void require_hashable(const Value& key);

// A dict's keys(), values() or items().
Value dict_view(const Value& dict, Kind kind);

}  // namespace moerun::jinja
