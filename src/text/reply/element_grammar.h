// The ways to read calls that are written as elements. A value has no quotes, so any tag in the
// text may be a part of the call's structure or a part of a value.
#pragma once

#include <array>
#include <bitset>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/reply/context.h"
#include "text/reply/element_tags.h"

namespace moerun::reply {

struct Parameter {
  std::string key;
  Schema schema;
  bool is_declared = false;
};

struct Tool {
  std::string name;
  bool is_offered = false;
  Schema schema{};
  std::vector<std::string_view> declared{};
  std::vector<std::string_view> required{};
  std::map<std::string, Parameter> parameters{};  // Those that the text has named.
};

// Readings share these two lists, which run from the last item back. Offsets are into the text.
struct Argument {
  const Parameter* parameter;  // Null while the key is not known.
  std::size_t begin;
  std::size_t end;
  std::shared_ptr<const Argument> previous;
  int count;
};

struct ElementCall {
  const Tool* tool;
  std::shared_ptr<const Argument> arguments;
  bool is_sound;     // Or else it is content.
  bool is_complete;  // It has the required keys.
  std::size_t begin;
  std::size_t end;
  std::shared_ptr<const ElementCall> previous;
  int count;
};

struct ElementReading {
  int cost = 0;
  Role at = Role::block_end;  // The last tag of the structure.
  std::size_t gap = 0;        // Where the text after that starts.
  std::array<int, 4> open{};  // Start tags in that text that are not closed, by kind.
  int joints = 0;
  std::bitset<256> slips{};  // A bit for each, by its tag and kind.
  bool is_plain = true;      // But for slips: it takes no tag for text, and fits the schemas.
  bool holds_tags = false;
  bool has_misspelling = false;
  bool has_tags_in_prose = false;
  bool is_abandoned = false;  // The text ended within a call.
  bool ends_with_closer = false;
  bool is_doomed = false;  // It takes the end of a call for prose, so it gives no call.
  std::shared_ptr<const ElementCall> calls{};

  // The call that is being read, or was last.
  struct Call {
    std::size_t begin = 0;
    Tool* tool = nullptr;
    const Parameter* parameter = nullptr;
    std::shared_ptr<const Argument> arguments{};
    unsigned paid = 0;  // The costs that count once in a call.
    bool has_block = false;
    bool has_lines = false;  // Its arguments start lines.
    bool has_slip = false;
    bool has_repeat = false;
    bool holds_tags = false;
    bool has_lost_key = false;
    bool has_bare_key = false;  // The last was written as <key>.
    bool has_overrun = false;   // A value holds what could have ended the call.
    bool is_sound = true;
  } call{};
};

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

  // Whether a whole call could turn out to be the start of one with a longer value.
  [[nodiscard]] static bool may_run_on(const ElementCall& call);

  // Whether the reading is in a value that any later text could end, and the call with it.
  [[nodiscard]] static bool is_in_last_text(const ElementReading& reading);

  [[nodiscard]] ReplyEvent event_of(const ElementCall& call) const;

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
