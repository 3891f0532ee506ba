#include "text/reply/element_grammar.h"

#include <algorithm>
#include <utility>

#include "text/reply/literal.h"
#include "text/reply/text_stream.h"

namespace moerun::reply {
namespace {

using Spelling = ElementTag::Spelling;

// The costs. All are set against that of a loose tag: one in a value, with no partner there.
constexpr int kLooseTag = 8;
constexpr int kHeldJoint = 1;  // A value holds the end of one element and the start of the next.
constexpr int kInProse = 2;    // More, for a closing tag there or the start of a block.
constexpr int kMisspeltTag = 4;
constexpr int kMissingTag = 6;  // So a line that starts the tool's next argument ends a value.
constexpr int kTiedSlip = 8;    // One that is as likely as a loose tag.
constexpr int kMidLine = 4;     // More, for a slip at a tag that should have started a line.
constexpr int kLostKeyAtTag = 2;
constexpr int kCutOff = 2;
constexpr int kAbandoned = 16;
constexpr int kAbandonedAtItsEnd = 100;
constexpr int kDoom = 200;

// Each of these counts once in a call, or else running a value on past many would be cheaper.
struct Charge {
  unsigned bit;
  int cost;
};
constexpr Charge kCloserMidLine{1, 2};
constexpr Charge kUndeclaredKey{2, 4};
constexpr Charge kWrongType{4, 6};
constexpr Charge kRequiredKeyAbsent{8, 6};
constexpr Charge kSpelledOutTag{16, 24};
constexpr Charge kNonsense{32, 24};

constexpr int kMaxJoints = 2;  // That cost anything.
constexpr int kMaxMissingInARow = 2;
constexpr int kMaxArguments = 256;
// How often the text may be parsed for the types of values, in all readings together.
constexpr std::size_t kMaxParses = 64;

void pay(ElementReading& reading, Charge charge) {
  reading.cost += (reading.call.paid & charge.bit) == 0 ? charge.cost : 0;
  reading.call.paid |= charge.bit;
  reading.is_plain = false;
}

void spoil(ElementReading& reading) {
  pay(reading, kNonsense);
  reading.call.is_sound = false;
}

enum class Slip : std::uint8_t { missing, repeated, misspelt };

void note_slip(ElementReading& reading, const PlacedTag& tag, Slip slip) {
  reading.slips.set((tag.number * 3 + static_cast<int>(slip)) % reading.slips.size());
}

bool is_closer(Role role) {
  return role == Role::key_end || role >= Role::value_end;
}

bool is_outside(const ElementReading& reading) {
  return reading.at >= Role::call_end;
}

// Prose never has a closing tag just before another tag, or at its very end. A call does.
void check_prose(ElementReading& reading, const PlacedTag& tag) {
  if (std::exchange(reading.ends_with_closer, false) && tag.follows && !reading.is_doomed) {
    reading.is_doomed = true;
    reading.cost += kDoom;
  }
}

void extend_last_call(ElementReading& reading, std::size_t end, bool is_sound) {
  auto last = std::make_shared<ElementCall>(*reading.calls);
  last->end = std::max(last->end, end);
  last->is_sound = last->is_sound && is_sound;
  reading.calls = std::move(last);
}

}  // namespace

// A reading on its way from one tag of the structure to the next.
struct ElementGrammar::Step {
  ElementReading& reading;
  const PlacedTag& tag;
  Role from;
  bool is_missing = false;  // The role being entered.
  bool has_arrived = false;

  [[nodiscard]] bool has_text() const { return tag.text_end > reading.gap; }
};

std::string_view ElementGrammar::slice(std::size_t begin, std::size_t end) const {
  return std::string_view(text_).substr(begin, std::max(begin, end) - begin);
}

Tool& ElementGrammar::tool_named(const std::string& name) {
  const auto [place, is_new] = tools_.try_emplace(name, Tool{name});
  Tool& tool = place->second;
  if (const std::optional<Schema> schema = is_new ? context_.schema_of(name) : std::nullopt) {
    tool = {name, true, *schema, schema->declared_keys(), schema->required_keys()};
  }
  return tool;
}

// In prose, in a value, or in one whose start tag may be missing.
bool ElementGrammar::takes_tags(const ElementReading& reading) const {
  switch (reading.at) {
    case Role::block_start:
    case Role::key_start:
      return false;
    case Role::call_start:
    case Role::value_end:
      return names_in_tags() && reading.call.has_block && !reading.call.has_lost_key;
    default:
      return !is_outside(reading) || reading.call.tool != nullptr;
  }
}

bool ElementGrammar::takes_text(const ElementReading& reading) const {
  return takes_tags(reading) || (!names_in_tags() && text_.size() - reading.gap <= kMaxNameBytes);
}

void ElementGrammar::advance(const ElementReading& reading, const PlacedTag& tag, Readings& next) {
  ElementReading before = reading;
  check_prose(before, tag);
  if (ElementReading walked = before; walk(walked, tag)) {
    next.push_back(std::move(walked));
  }
  if (tag.spelling == Spelling::exact && tag.text_end <= reading.gap) {
    if (ElementReading repeated = before; repeat(repeated, tag)) {
      next.push_back(std::move(repeated));
    }
  }
  // A value's start tag is not missing right before one.
  const bool starts_value =
      reading.at == Role::key_end && tag.role == Role::value_start && tag.text_end <= reading.gap;
  if (takes_tags(before) && !starts_value) {
    hold(before, tag);
    next.push_back(std::move(before));
  }
}

// The tag is text.
void ElementGrammar::hold(ElementReading& reading, const PlacedTag& tag) const {
  if (tag.spelling != Spelling::exact || tag.is_spelled_out) {
    reading.cost += tag.is_spelled_out && is_outside(reading) ? kSpelledOutTag.cost : 0;
    return;
  }
  reading.is_plain = false;
  reading.holds_tags = true;
  reading.has_tags_in_prose |= is_outside(reading);
  constexpr std::array kKinds{0, 1, 2, 2, 3, 3, 1, 0};  // By role.
  const Role role = tag.role == Role::key_start && names_in_tags() ? Role::value_start : tag.role;
  int& open = reading.open.at(kKinds.at(static_cast<int>(role)));
  const bool is_loose = !is_closer(role) || open == 0;
  open += !is_closer(role) ? 1 : is_loose ? 0 : -1;
  reading.cost += is_loose ? kLooseTag : -kLooseTag;
  if (!is_outside(reading)) {
    reading.call.holds_tags = true;
    reading.call.has_overrun |= is_loose && role >= Role::call_end;
    const bool is_joint = !is_closer(role) && tag.follows >= Role::value_end;
    reading.cost += is_joint && ++reading.joints <= kMaxJoints ? kHeldJoint : 0;
  } else if (!is_closer(role) && role != Role::block_start && tag.follows) {
    pay(reading, kNonsense);
  } else if (!is_closer(role)) {
    reading.cost += role == Role::block_start ? kInProse : 0;
  } else {
    reading.cost += is_loose ? kInProse : 0;
    reading.ends_with_closer = role != Role::block_end || (is_loose && !has(Role::call_end));
  }
}

// The tag is the last one again.
bool ElementGrammar::repeat(ElementReading& reading, const PlacedTag& tag) const {
  const bool is_key = tag.role == Role::key_start && names_in_tags();
  if (reading.at != (is_key ? Role::value_start : tag.role) ||
      (is_key && tag.name != reading.call.parameter->key) ||
      (tag.role == Role::call_start && tag.name != reading.call.tool->name)) {
    return false;
  }
  const bool borders_value = reading.at == Role::value_start || reading.at == Role::value_end;
  reading.cost += borders_value ? kTiedSlip : kMissingTag;
  note_slip(reading, tag, Slip::repeated);
  // Beside another slip, one of the two may be a value's.
  reading.call.has_repeat = true;
  reading.is_plain = false;
  reading.call.is_sound &= !std::exchange(reading.call.has_slip, true);
  reading.gap = tag.end;
  if (is_outside(reading) && reading.calls) {
    extend_last_call(reading, tag.end, reading.call.is_sound && !reading.call.has_overrun);
  }
  return true;
}

Role ElementGrammar::after(Role role, Role goal) const {
  switch (role) {
    case Role::call_start:
    case Role::value_end:
      return goal >= Role::key_start && goal <= Role::value_end ? Role::key_start : Role::call_end;
    case Role::call_end:
      return syntax_.lists_calls && goal > Role::block_start && goal < Role::block_end
                 ? Role::call_start
                 : Role::block_end;
    case Role::block_end:
      return Role::block_start;
    default:
      return static_cast<Role>(static_cast<int>(role) + 1);
  }
}

// The tag is the structure's next, but for any that are missing before it.
bool ElementGrammar::walk(ElementReading& reading, const PlacedTag& tag) {
  const Role goal = tag.role;
  Step step{reading, tag, reading.at};
  int missing = 0;
  while (!step.has_arrived) {
    const Role role = after(reading.at, goal);
    step.has_arrived = role == goal;
    step.is_missing = has(role) && (!step.has_arrived || tag.begin == tag.end);
    missing += step.is_missing ? 1 : 0;
    if (missing > kMaxMissingInARow || !enter(role, step)) {
      return false;
    }
    reading.at = role;
  }
  if (step.has_text()) {
    return false;
  }
  reading.cost += missing * kMissingTag;
  if (missing > 0) {
    note_slip(reading, tag, Slip::missing);
  }
  if (tag.spelling != Spelling::exact) {
    reading.cost += kMisspeltTag;
    note_slip(reading, tag, Slip::misspelt);
    reading.has_misspelling = true;
    reading.call.has_slip = true;
  }
  if (tag.is_spelled_out) {
    pay(reading, kSpelledOutTag);
  }
  reading.at = goal == Role::key_start && names_in_tags() ? Role::value_start : goal;
  reading.gap = tag.end;
  reading.open = {};
  reading.joints = 0;
  return true;
}

bool ElementGrammar::enter(Role role, Step& step) {
  ElementReading& reading = step.reading;
  ElementReading::Call& call = reading.call;
  call.has_slip |= step.is_missing && role != Role::block_start && role != Role::block_end;
  call.is_sound &= !(step.is_missing && call.has_repeat);
  switch (role) {
    case Role::block_start:
      return start_block(step);
    case Role::call_start:
      return start_call(step);
    case Role::key_start:
      if (!call.arguments) {
        call.has_lines = step.is_missing ? text_[reading.gap] == '\n' : step.tag.starts_line;
      }
      call.parameter = nullptr;
      call.has_bare_key = !step.is_missing && step.tag.spelling == Spelling::as_key;
      return !names_in_tags() || step.is_missing || name_key(step, step.tag.name);
    case Role::key_end: {
      if (names_in_tags()) {
        return true;
      }
      const std::string_view key = slice(reading.gap, step.tag.text_end);
      reading.gap = step.tag.begin;
      return key.size() <= kMaxNameBytes && name_key(step, unmarked(trim_start(key)));
    }
    case Role::value_start:
      return true;
    case Role::value_end:
      return end_value(step);
    case Role::call_end:
      return end_call(step);
    case Role::block_end:
      if (reading.calls) {
        const bool is_whole =
            !step.is_missing || (!call.has_overrun && (call.has_block || !call.has_slip));
        extend_last_call(reading, step.is_missing ? 0 : step.tag.end, is_whole);
      }
      return true;
  }
  return false;
}

// What came before is prose. A name that stands alone is on its last line.
bool ElementGrammar::start_block(Step& step) {
  ElementReading& reading = step.reading;
  std::size_t begin = step.tag.begin;
  if (step.is_missing && !names_in_tags()) {
    const std::size_t from = step.tag.text_end - std::min(step.tag.text_end, kMaxNameBytes);
    begin = std::max(reading.gap, from);
    begin += slice(begin, step.tag.text_end).find_last_of("\n ") + 1;
  }
  reading.call = {.begin = begin, .has_block = !step.is_missing};
  reading.gap = begin;
  return true;
}

bool ElementGrammar::start_call(Step& step) {
  ElementReading& reading = step.reading;
  if (reading.at == Role::call_end) {  // The next of a list.
    const std::size_t begin = std::min(reading.gap, step.tag.begin);
    reading.call = {.begin = begin, .has_block = reading.call.has_block};
  }
  std::string name = step.is_missing ? "" : step.tag.name;
  if (!names_in_tags()) {
    std::string_view line = slice(reading.gap, step.tag.text_end).substr(0, kMaxNameBytes);
    line = line.substr(0, line.find('\n', line.size() - trim_start(line).size()));
    reading.gap += line.size();
    name = unmarked(trim_start(trim_end(line)));
  }
  reading.call.tool = &tool_named(name);
  // A call to no offered tool is content. It is read so that nothing within it becomes a call.
  return reading.call.tool->is_offered ||
         (reading.call.has_block && (!step.has_arrived || step.tag.spelling == Spelling::exact));
}

bool ElementGrammar::name_key(Step& step, const std::string& key) {
  ElementReading& reading = step.reading;
  Tool& tool = *reading.call.tool;
  if (names_in_tags() && step.tag.spelling != Spelling::exact && !tool.schema.declares(key)) {
    return false;
  }
  reading.call.parameter = &parameter_of(tool, key);
  if (!reading.call.parameter->is_declared) {
    pay(reading, kUndeclaredKey);
  }
  if (key.empty() || has_key(reading.call, key)) {
    spoil(reading);
  }
  return true;
}

bool ElementGrammar::fits(const Parameter& parameter, std::size_t begin, std::size_t end) {
  if (parameter.schema.takes(Type::string)) {
    return true;
  }
  if (parsed_bytes_ > kMaxParses * text_.size()) {
    return false;
  }
  parsed_bytes_ += end - begin;
  const std::optional<Literal> value = parse_literal(slice(begin, end), 1);
  return value && parameter.schema.takes(value->type);
}

bool ElementGrammar::end_value(Step& step) {
  ElementReading& reading = step.reading;
  ElementReading::Call& call = reading.call;
  const PlacedTag& tag = step.tag;
  const bool pads = syntax_.elements->pads_values;
  const bool lacks_start = step.from != Role::value_start;
  const bool holds_open_tag = reading.open != std::array<int, 4>{};
  const bool lacks_key = call.parameter == nullptr;
  // A closing tag is not missing right after one. With none at all, a call's tags are text.
  const bool follows_closer = tag.follows == Role::value_end ||
                              (tag.follows == Role::call_end && tag.role == Role::block_end);
  const bool cannot_miss = lacks_start || follows_closer || tag.role <= Role::call_start;
  if ((step.is_missing && cannot_miss) ||
      (lacks_start && (!takes_tags({.at = step.from, .call = call}) || !step.has_arrived)) ||
      (tag.spelling == Spelling::as_key && step.has_arrived &&
       (lacks_key || tag.name != call.parameter->key))) {
    return false;
  }

  std::size_t begin = reading.gap;
  std::size_t end = tag.begin;
  const bool starts_line = begin < end && text_[begin] == '\n';
  begin += starts_line && (pads || (lacks_start && call.has_lines)) ? 1 : 0;
  const bool ends_line = begin < end && text_[end - 1] == '\n';
  end -= ends_line && (pads || (step.is_missing && call.has_lines)) ? 1 : 0;
  const std::string_view value = slice(begin, end);
  if (call.has_lines && ((step.is_missing && !tag.starts_line) || (lacks_start && !starts_line))) {
    reading.cost += kMidLine;
  } else if (pads && starts_line && !tag.starts_line) {
    pay(reading, kCloserMidLine);
  }

  // A <key> that nothing else marks as a tag may be the start of the value.
  call.is_sound &= !call.has_bare_key || starts_line || tag.spelling == Spelling::as_key;
  if (lacks_key) {
    call.has_lost_key = true;
    reading.cost += kTiedSlip - kMissingTag + (reading.slips.any() ? kNonsense.cost : 0);
    // It may be the key's tag, misspelt past knowing.
    if (value.starts_with('<') || value.starts_with(kTokenMark)) {
      reading.cost += kLostKeyAtTag;
      call.is_sound = false;
    }
  } else if (!fits(*call.parameter, begin, end)) {
    pay(reading, kWrongType);
    if (step.is_missing || holds_open_tag ||
        value.substr(0, kMaxNameBytes).find("</") != value.npos || value.size() > kMaxNameBytes) {
      spoil(reading);
    }
  }
  // A blank line where a tag is missing may be the value's, or the tag's own.
  if (pads && (lacks_key || call.parameter->schema.takes(Type::string))) {
    call.is_sound &=
        !(step.is_missing && value.ends_with('\n')) && !(lacks_key && value.starts_with('\n'));
  }
  // With a slip, an unclosed tag within the value may be the one that is meant.
  call.is_sound &=
      (call.has_block || reading.open[0] == 0) && (!step.is_missing || !holds_open_tag);

  const int count = call.arguments ? call.arguments->count + 1 : 1;
  call.arguments = std::make_shared<Argument>(call.parameter, begin, end, call.arguments, count);
  reading.gap = tag.begin;
  return count <= kMaxArguments;
}

// It is one that the call lacks and the value fits: a required one, if any such is lacking.
bool ElementGrammar::find_lost_key(ElementReading& reading) {
  ElementReading::Call& call = reading.call;
  const Argument* lost = call.arguments.get();
  while (lost->parameter != nullptr) {
    lost = lost->previous.get();
  }
  Tool& tool = *call.tool;
  std::vector<const Parameter*> found;
  for (const std::string_view key : has_keys(call, tool.required) ? tool.declared : tool.required) {
    const Parameter& parameter = parameter_of(tool, std::string(key));
    if (!has_key(call, key) && fits(parameter, lost->begin, lost->end)) {
      found.push_back(&parameter);
    }
  }
  if (found.size() == 1) {
    call.arguments = with_key(*call.arguments, *found.front());
  }
  call.is_sound &= found.size() == 1;
  return !found.empty() || !tool.is_offered;
}

bool ElementGrammar::end_call(Step& step) {
  ElementReading& reading = step.reading;
  ElementReading::Call& call = reading.call;
  if (step.has_text() || (call.has_lost_key && !find_lost_key(reading))) {
    return false;
  }
  const bool is_complete = has_keys(call, call.tool->required);
  if (!is_complete) {
    pay(reading, kRequiredKeyAbsent);
    call.is_sound &= !call.holds_tags;  // The key may be among them.
  }
  const bool is_misspelt = step.tag.spelling != Spelling::exact;
  const bool is_sound = call.is_sound && call.tool->is_offered &&
                        !(call.has_overrun && (call.has_slip || is_misspelt));
  const std::size_t end = step.has_arrived ? step.tag.end : step.tag.text_end;
  const int count = reading.calls ? reading.calls->count + 1 : 1;
  reading.calls = std::make_shared<ElementCall>(call.tool, call.arguments, is_sound, is_complete,
                                                call.begin, end, reading.calls, count);
  return true;
}

void ElementGrammar::conclude(const ElementReading& reading, const PlacedTag& last, ReplyEnd end,
                              Readings& next) {
  ElementReading ended = reading;
  check_prose(ended, last);
  if (!is_outside(reading)) {
    const bool looks_whole = last.follows >= Role::call_end;
    next.push_back(ended);
    next.back().is_abandoned = true;
    next.back().cost += end == ReplyEnd::cut ? kCutOff
                        : looks_whole        ? kAbandonedAtItsEnd
                                             : kAbandoned;
    // A model that stops after a value may have meant to give more, unless there are none.
    const ElementReading::Call& call = reading.call;
    if (end == ReplyEnd::cut || reading.at != Role::value_end || !call.has_block ||
        (has(Role::call_end) && !has_keys(call, call.tool->declared))) {
      return;
    }
  }
  if (reading.at != Role::block_end) {
    ended.gap = is_outside(reading) ? last.begin : ended.gap;  // Prose may follow a whole call.
    if (!walk(ended, last)) {
      return;
    }
  }
  next.push_back(std::move(ended));
}

}  // namespace moerun::reply
