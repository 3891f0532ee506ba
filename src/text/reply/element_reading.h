// One way to read a text of calls that are written as elements.
#pragma once

#include <array>
#include <bitset>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/reply/element_tags.h"
#include "text/reply/schema.h"
#include "text/reply_parser.h"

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

const Parameter& parameter_of(Tool& tool, const std::string& key);

bool has_key(const ElementReading::Call& call, std::string_view key);
bool has_keys(const ElementReading::Call& call, const std::vector<std::string_view>& keys);

// The same list, with the parameter in the place that had none.
std::shared_ptr<const Argument> with_key(const Argument& last, const Parameter& parameter);

// Whether a whole call could turn out to be the start of one with a longer value.
bool may_run_on(const ElementCall& call);

// Whether the reading is in a value that any later text could end, and the call with it.
bool is_in_last_text(const ElementReading& reading);

// The call is sound, and its offsets are into `source`.
ReplyEvent event_of(const ElementCall& call, std::string_view source);

}  // namespace moerun::reply
