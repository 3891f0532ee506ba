// The filters, tests and global functions that a template can name.
#pragma once

#include <deque>
#include <span>
#include <string_view>

#include "base/error.h"
#include "text/jinja/arguments.h"

namespace moerun::jinja {

// Each throws an Error if it does not know the name.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// The filters that work on lists and dicts. `apply_filter` includes them.
std::span<const Builtin> collection_filters();

// What `raise_exception` throws.
class Rejection : public Error {
 public:
  using Error::Error;
};

// The functions of one rendering, and the namespaces that they have made.
class Globals {
 public:
  Globals();

  // Undefined if there is no such function.
  [[nodiscard]] Value find(const Value& name) const;

 private:
  Dict functions_;
  std::deque<Dict> namespaces_;
};

}  // namespace moerun::jinja
