// Finds, by trying every way, whether a text of elements has a second reading. It shares no code
// with the parser.
#pragma once

#include "text/call_writer.h"

namespace moerun {

// Whether the text is also well formed as other calls than those that it was written for.
//
// Any two calls are also one whose last value runs on. So for an intact text, a reading counts only
// if its values have no more unpaired tags. And since `a\n<parameter=text>\nb` must be read as two
// values, one counts that takes a tag for repeated, or one or two in a row for missing.
bool has_other_reading(const Syntax& syntax, const Json& tools, std::string text,
                       const std::vector<WrittenCall>& written, bool is_intact);

}  // namespace moerun
