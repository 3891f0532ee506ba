// The ways to read calls that are written as elements. A value has no quotes, so any tag in the
// text may be a part of the call's structure or a part of a value.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/reply/context.h"
#include "text/reply/element_reading.h"

namespace moerun::reply {

// A tag, where it was found.
struct PlacedTag : ElementTag {
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t text_end = 0;  // Of what comes before it, less blanks.
  std::size_t number = 0;    // Of the tags before it.
  bool starts_line = false;
  std::optional<Role> follows{};  // The tag before it, if only blanks are between them.
  bool is_spelled_out = false;    // Though the block began with a token, and this has one too.
};

class ElementGrammar {
 public:
  using Readings = std::vector<ElementReading>;

  // Both outlive this. The text grows.
  ElementGrammar(const Context& context, const std::string& text)
      : context_(context), syntax_(context.syntax()), text_(text) {}

  // Adds each way in which the reading goes on past the tag.
  void advance(const ElementReading& reading, const PlacedTag& tag, Readings& next);

  // Adds each way in which it ends. `last` is the place of the text's end, as a missing end tag.
  void conclude(const ElementReading& reading, const PlacedTag& last, ReplyEnd end, Readings& next);

  // Whether the reading survives text that is no tag.
  [[nodiscard]] bool takes_text(const ElementReading& reading) const;

 private:
  struct Step;

  [[nodiscard]] bool has(Role role) const { return !text_of(role, syntax_).empty(); }
  [[nodiscard]] bool names_in_tags() const { return !syntax_.elements->name_end.empty(); }
  [[nodiscard]] bool takes_tags(const ElementReading& reading) const;
  [[nodiscard]] Role after(Role role, Role goal) const;
  [[nodiscard]] std::string_view slice(std::size_t begin, std::size_t end) const;

  void hold(ElementReading& reading, const PlacedTag& tag) const;
  bool repeat(ElementReading& reading, const PlacedTag& tag) const;
  bool walk(ElementReading& reading, const PlacedTag& tag);
  bool enter(Role role, Step& step);
  bool start_block(Step& step);
  bool start_call(Step& step);
  bool name_key(Step& step, const std::string& key);
  bool end_value(Step& step);
  bool end_call(Step& step);
  bool find_lost_key(ElementReading& reading);
  bool fits(const Parameter& parameter, std::size_t begin, std::size_t end);
  Tool& tool_named(const std::string& name);

  const Context& context_;
  const Syntax& syntax_;
  const std::string& text_;
  std::map<std::string, Tool> tools_;
  std::size_t parsed_bytes_ = 0;
};

}  // namespace moerun::reply
