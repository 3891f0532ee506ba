#include "text/reply/literal_grammar.h"

#include <algorithm>
#include <utility>

#include "text/reply/literal.h"
#include "text/reply/text_stream.h"

namespace moerun::reply {
namespace {

using State = LiteralReading::State;
using Edit = LiteralReading::Edit;

// Besides unescaped quotes. With more, the text could be made to mean too much.
constexpr int kMaxSignSlips = 4;

// Of a string with an odd number of unescaped quotes. All such strings are as unlikely.
constexpr int kOddQuotes = 1 << 20;

char closer_of(const LiteralReading& reading) {
  switch (reading.open.empty() ? '\0' : reading.open.back()) {
    case '{':
      return '}';
    case '[':
    case 'L':
      return ']';
    case '(':
    case 'P':
      return ')';
    default:
      return '\0';
  }
}

bool is_among_calls(const LiteralReading& reading) {
  return reading.open.empty() || reading.open.back() == 'L';
}

State state_within(char bracket) {
  return bracket == 'L'                     ? State::call
         : bracket == '{' || bracket == 'P' ? State::key
                                            : State::value;
}

bool open(LiteralReading& reading, char bracket) {
  reading.open += bracket;
  reading.state = state_within(bracket);
  // A list of calls, a call and its arguments come before a value's own levels.
  return reading.open.size() <= kMaxDepth + 3;
}

bool close(LiteralReading& reading, const Lexeme& lexeme) {
  if (lexeme.sign != closer_of(reading)) {
    return false;
  }
  reading.open.pop_back();
  reading.state = State::comma;
  reading.end = is_among_calls(reading) ? lexeme.end : reading.end;
  return true;
}

bool open_string(LiteralReading& reading, const Lexeme& lexeme) {
  reading.string = {
      .quote = lexeme.sign, .is_key = reading.state == State::key, .begin = lexeme.end};
  reading.state = State::string;
  return true;
}

bool has_loose_quotes(const LiteralReading::String& string) {
  return string.quotes > 0 && !string.is_triple;
}

void end_string(LiteralReading& reading, std::size_t end) {
  const LiteralReading::String& string = reading.string;
  reading.state = string.is_key ? State::colon : State::comma;
  if (has_loose_quotes(string)) {
    reading.edits.push_back({string.begin, end, Edit::kEscapeQuotes});
    reading.strain += string.quotes % 2 == 0 ? std::min(string.quotes, kOddQuotes) : kOddQuotes;
  }
}

bool slip(LiteralReading& reading, Edit edit) {
  ++reading.cost;
  reading.edits.push_back(edit);
  return std::ranges::count_if(reading.edits, [](const Edit& made) {
           return made.by != Edit::kEscapeQuotes;
         }) <= kMaxSignSlips;
}

}  // namespace

bool LiteralGrammar::accept_call(LiteralReading& reading, const Lexeme& lexeme) const {
  if (lexeme.sign == '{') {
    return open(reading, '{');
  }
  if (lexeme.sign == '[' && options_.has_names && reading.open.empty() && reading.end == 0) {
    reading.is_listed = true;
    return open(reading, 'L');
  }
  if (lexeme.sign == Lexeme::kWord && options_.has_names) {
    reading.state = State::name;
    return true;
  }
  return close(reading, lexeme);
}

bool LiteralGrammar::accept_value(LiteralReading& reading, const Lexeme& lexeme) const {
  if (lexeme.sign == '{' || lexeme.sign == '[' || lexeme.sign == '(') {
    return open(reading, lexeme.sign);
  }
  if (lexeme.is_quote()) {
    return open_string(reading, lexeme);
  }
  if (lexeme.sign == Lexeme::kWord) {
    reading.state = State::comma;
    return scalar_of(std::string_view(text_).substr(lexeme.begin, lexeme.end - lexeme.begin))
        .has_value();
  }
  return state_within(reading.open.back()) == State::value && close(reading, lexeme);
}

// With no slip. The reading is of no use if this fails.
bool LiteralGrammar::accept(LiteralReading& reading, const Lexeme& lexeme) const {
  const char sign = lexeme.sign;
  switch (reading.state) {
    case State::call:
      return accept_call(reading, lexeme);
    case State::name:
      if (sign == '(' || sign == '{') {
        return open(reading, sign == '(' ? 'P' : '{');
      }
      return (sign == ':' && lexeme.begin == previous().end) ||
             (sign == Lexeme::kWord && previous().sign == ':');
    case State::key:
      if (sign == Lexeme::kWord) {
        reading.state = State::colon;
        return true;
      }
      return lexeme.is_quote() ? open_string(reading, lexeme) : close(reading, lexeme);
    case State::colon:
      reading.state = sign == ':' ? State::value : State::colon;
      return sign == ':' || (options_.has_bare_keys && sign == Lexeme::kWord);
    case State::value:
      return accept_value(reading, lexeme);
    case State::comma:
      break;
    default:
      return false;
  }
  LiteralReading::String& last = reading.string;
  if (sign == last.quote && sign != Lexeme::kRawQuote && lexeme.begin == last.begin + 1) {
    last = {.quote = sign, .is_triple = true, .begin = lexeme.end};
    reading.state = State::string;
    return true;
  }
  if (!reading.open.empty()) {
    reading.state = state_within(reading.open.back());
    return sign == ',' || close(reading, lexeme);
  }
  // Calls in a row need no brackets.
  reading.state = State::call;
  reading.end = sign == ',' ? lexeme.end : reading.end;
  return options_.has_names && !reading.is_listed &&
         (sign == ',' || (sign == '{' && open(reading, '{')));
}

void LiteralGrammar::add_slips(const LiteralReading& reading, const Lexeme& lexeme,
                               Readings& next) const {
  const char closer = closer_of(reading);
  // A missing closer next to its like is taken to be the last of them.
  for (const char missing : {'{', '[', ',', ':', closer == lexeme.sign ? '\0' : closer}) {
    const bool is_opener = missing == '{' || missing == '[';
    const bool takes_opener = reading.state == State::call || reading.state == State::value;
    const bool takes_colon = reading.state == State::colon;
    // Text that touches a quote is more likely on the wrong side of it.
    const bool parts_words = (missing == ',' || missing == ':') && lexeme.begin == previous().end &&
                             !previous().is_closer();
    if (missing == '\0' || (is_opener && !takes_opener) || (missing == ':') != takes_colon ||
        parts_words) {
      continue;
    }
    LiteralReading mended = reading;
    if (accept(mended, {missing, lexeme.begin, lexeme.begin}) && accept(mended, lexeme) &&
        slip(mended, {lexeme.begin, lexeme.begin, missing})) {
      next.push_back(std::move(mended));
    }
  }
  const bool is_repeated =
      lexeme.sign == previous().sign && lexeme.sign != Lexeme::kWord && !lexeme.is_quote();
  if (is_repeated || (lexeme.is_closer() && reading.is_whole())) {
    LiteralReading mended = reading;
    mended.end = reading.is_whole() ? lexeme.end : reading.end;
    if (slip(mended, {lexeme.begin, lexeme.end, '\0'})) {
      next.push_back(std::move(mended));
    }
  }
  if (lexeme.is_closer() && closer != '\0' && closer != lexeme.sign) {
    LiteralReading mended = reading;
    if (accept(mended, {closer, lexeme.begin, lexeme.end}) &&
        slip(mended, {lexeme.begin, lexeme.end, closer})) {
      next.push_back(std::move(mended));
    }
  }
}

// A quote that was meant to end the string is not taken for its text. So after `, key=` or `", `
// it is none, unless the string has opened a bracket of its own and the quotes pair up.
bool LiteralGrammar::may_hold_quote(const LiteralReading& reading, const Lexeme& lexeme) const {
  const LiteralReading::String& string = reading.string;
  if (lexeme.sign != string.quote || lexeme.sign == Lexeme::kRawQuote || string.is_key ||
      string.is_triple) {
    return false;
  }
  const auto& [last, second, third] = recent_;
  const bool starts_member = last.sign == ':' && second.sign == Lexeme::kWord &&
                             third.sign == ',' && third.begin >= string.begin;
  const bool starts_item =
      last.sign == ',' && second.sign == string.quote && second.begin >= string.begin;
  return string.depth > 0 ? !starts_member || string.quotes % 2 == 0
                          : !starts_member && !starts_item;
}

bool LiteralGrammar::read_in_string(LiteralReading& reading, const Lexeme& lexeme) const {
  LiteralReading::String& string = reading.string;
  const bool follows_quote = previous().sign == string.quote && previous().begin >= string.begin;
  if (lexeme.sign == string.quote) {
    if (string.is_triple) {
      string.quotes = follows_quote && previous().end == lexeme.begin ? string.quotes + 1 : 1;
    }
    if (!string.is_triple || string.quotes == 3) {
      end_string(reading, lexeme.begin);
    }
    return true;
  }
  // What follows a quote that ends a key, or a string, shows that it did.
  const bool follows_loose = has_loose_quotes(string) && follows_quote;
  const bool follows_end = follows_loose && string.depth <= 0;
  reading.is_doubtful |=
      lexeme.is_closer() && (follows_end || (follows_loose && string.quotes % 2 == 1));
  const bool is_opener = lexeme.sign == '{' || lexeme.sign == '[' || lexeme.sign == '(';
  string.depth += is_opener ? 1 : lexeme.is_closer() ? -1 : 0;
  return !(follows_end && text_[lexeme.begin] == ':') &&
         !(has_loose_quotes(string) && lexeme.is_tag());
}

void LiteralGrammar::advance(Readings& readings, const Lexeme& lexeme, int max_cost) {
  Readings next;
  Readings slipped;
  next.reserve(readings.size() + 1);
  for (LiteralReading& reading : readings) {
    if (reading.state == State::string) {
      const int cost = reading.cost + (reading.string.quotes == 0 ? 1 : 0);
      if (cost <= max_cost && may_hold_quote(reading, lexeme)) {
        slipped.push_back(reading);
        slipped.back().cost = cost;
        ++slipped.back().string.quotes;
      }
      if (read_in_string(reading, lexeme)) {
        next.push_back(std::move(reading));
      }
    } else if (reading.state == State::prose) {
      reading.quotes_in_prose |= lexeme.is_quote();
      if (!lexeme.is_tag()) {
        next.push_back(std::move(reading));
      }
    } else if (!lexeme.is_tag()) {
      if (options_.takes_prose && reading.is_whole() && reading.state == State::comma &&
          !lexeme.is_closer() && lexeme.sign != ',') {
        slipped.push_back(reading);
        slipped.back().state = State::prose;
        ++slipped.back().strain;
        slipped.back().quotes_in_prose = lexeme.is_quote();
      }
      if (reading.cost < max_cost) {
        add_slips(reading, lexeme, slipped);
      }
      if (accept(reading, lexeme)) {
        next.push_back(std::move(reading));
      }
    }
  }
  std::ranges::move(slipped, std::back_inserter(next));
  readings = std::move(next);
  recent_ = {lexeme, recent_[0], recent_[1]};
}

bool LiteralGrammar::close_all(LiteralReading& reading, std::size_t at) const {
  while (!reading.open.empty()) {
    const char closer = closer_of(reading);
    if (!accept(reading, {closer, at, at}) || !slip(reading, {at, at, closer})) {
      return false;
    }
  }
  return reading.is_whole();
}

bool LiteralGrammar::close_string(LiteralReading& reading, std::size_t at) const {
  const LiteralReading::String string = reading.string;
  const std::size_t end = trim_end(std::string_view(text_).substr(0, at)).size();
  if (reading.state != State::string || string.is_triple || string.quote == Lexeme::kRawQuote ||
      end < string.begin + reading.open.size()) {
    return false;
  }
  at = end - reading.open.size();
  end_string(reading, at);
  slip(reading, {at, at, string.quote});
  for (; at < end; ++at) {
    const Lexeme closer{text_[at], at, at + 1};
    if (!closer.is_closer() || !accept(reading, closer)) {
      return false;
    }
  }
  return reading.is_whole();
}

std::string LiteralGrammar::repaired(const LiteralReading& reading, std::size_t begin) const {
  std::string text;
  for (const Edit& edit : reading.edits) {
    if (edit.begin > reading.end) {
      break;
    }
    text.append(text_, begin, edit.begin - begin);
    if (edit.by == Edit::kEscapeQuotes) {
      bool is_escaped = false;
      for (const char byte : std::string_view(text_).substr(edit.begin, edit.end - edit.begin)) {
        text += byte == text_[edit.end] && !is_escaped ? "\\" : "";
        text += byte;
        is_escaped = byte == '\\' && !is_escaped;
      }
    } else if (edit.by != '\0') {
      text += edit.by;
    }
    begin = edit.end;
  }
  return text.append(text_, begin, std::max(begin, reading.end) - begin);
}

}  // namespace moerun::reply
