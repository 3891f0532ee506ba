// The tags of calls that are written as elements, however well they are spelt.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/markup.h"

namespace moerun::reply {

// In the order in which they come.
enum class Role : std::uint8_t {
  block_start,
  call_start,
  key_start,
  key_end,
  value_start,
  value_end,
  call_end,
  block_end,
};

// Empty if the markup has no such tag. A tag with a name in it gives what comes before the name.
std::string_view text_of(Role role, const Syntax& syntax);

struct ElementTag {
  enum class Spelling : std::uint8_t {
    exact,
    near,    // Such as <param name="k"> or </parameters>.
    as_key,  // <k> or </k>, for any k.
  };

  Role role;
  Spelling spelling;
  std::string name{};
};

// What a text may be that starts with `<`, or ends with `>`, or both.
std::optional<ElementTag> read_element_tag(std::string_view text, const Syntax& syntax);

// Whether the words of two tags are the same but for a slip.
bool has_near_word(std::string_view tag, std::string_view other);

}  // namespace moerun::reply
