// Values as text, exactly as Python writes them.
#pragma once

#include "text/jinja/arguments.h"

namespace moerun::jinja {

// Python's str(), except that an undefined value is empty.
Value to_string(const Value& value);

// As markup, with HTML's special characters escaped unless it is markup already.
Value escape_html(const Value& value);

// json.dumps(), with the parameters that transformers gives its `tojson` filter.
Value to_json(const Value& value, const Arguments& arguments);

// `pattern % operand`, for %s, %r, %d and %%.
Value format_percent(const Value& pattern, const Value& operand);

// `pattern.format(...)`, for {}, {0} and {name}.
Value format_braces(const Value& pattern, const Arguments& arguments);

}  // namespace moerun::jinja
