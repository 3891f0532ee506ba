// The methods of Python's strings.
#pragma once

#include <string_view>

#include "text/jinja/arguments.h"

namespace moerun::jinja {

// The byte offset of the first match, or npos. Takes linear time, which string_view::find may not.
std::size_t find_text(std::string_view text, std::string_view wanted);

// Null if there is no such method.
const Builtin* find_string_method(std::string_view name);

// For the filters that are a string's method under another name.
Value call_string_method(std::string_view name, const Value& text, Values arguments = {});

}  // namespace moerun::jinja
