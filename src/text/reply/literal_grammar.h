// The ways to read calls that are written as JSON or Python. A reading follows the syntax alone,
// and notes the edits that would make the text well formed.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moerun::reply {

// A bracket, a quote, `,`, `:` (also for `=`), or one of the signs below. Offsets are into the
// text.
struct Lexeme {
  static constexpr char kWord = 'w';
  static constexpr char kRawQuote = 'Q';
  static constexpr char kStartTag = 'S';
  static constexpr char kEndTag = 'E';

  char sign = '\0';
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] bool is_closer() const { return sign == '}' || sign == ']' || sign == ')'; }
  [[nodiscard]] bool is_quote() const { return sign == '"' || sign == '\'' || sign == kRawQuote; }
  [[nodiscard]] bool is_tag() const { return sign == kStartTag || sign == kEndTag; }
};

struct LiteralReading {
  // What comes next.
  enum class State : std::uint8_t { call, name, key, colon, value, comma, string, prose };

  struct Edit {
    static constexpr char kEscapeQuotes = '\\';  // In the text of a string.

    std::size_t begin;
    std::size_t end;
    char by;  // Or 0, for nothing.
  };

  struct String {
    char quote = '\0';
    bool is_key = false;
    bool is_triple = false;
    std::size_t begin = 0;  // Of its text.
    int quotes = 0;         // Unescaped ones within it or, if it is triple, the last in a row.
    int depth = 0;          // Of the brackets within it.
  };

  int cost = 0;    // Slips. All the unescaped quotes of a string are one.
  int strain = 0;  // Decides among readings that are otherwise as good.
  State state = State::call;
  std::string open{};  // Brackets, with L for a list of calls and P for a call's parentheses.
  std::vector<Edit> edits{};
  String string{};         // The last one.
  std::size_t end = 0;     // Of the last call or list that was whole.
  bool is_listed = false;  // The calls are in brackets.
  bool quotes_in_prose = false;
  bool is_doubtful = false;  // It can tie with another reading, but gives no call.

  [[nodiscard]] bool is_whole() const {
    return open.empty() && end > 0 && (state == State::comma || state == State::call);
  }
};

class LiteralGrammar {
 public:
  using Readings = std::vector<LiteralReading>;

  struct Options {
    bool has_names = true;       // Or else the text is one object.
    bool takes_prose = true;     // After the calls.
    bool has_bare_keys = false;  // So a key may be several words.
  };

  // The text outlives this, and grows.
  LiteralGrammar(const std::string& text, Options options) : text_(text), options_(options) {}

  // Adds each way in which the readings go on past the lexeme, at no more than that cost.
  void advance(Readings& readings, const Lexeme& lexeme, int max_cost);

  // Closes the brackets that are open, at that offset. False if the reading cannot end there.
  bool close_all(LiteralReading& reading, std::size_t at) const;

  // The same, for a string whose last quote is missing, and which so took in those brackets.
  bool close_string(LiteralReading& reading, std::size_t at) const;

  // The text from `begin` to the reading's end, with its edits.
  [[nodiscard]] std::string repaired(const LiteralReading& reading, std::size_t begin) const;

  [[nodiscard]] const Lexeme& previous() const { return recent_[0]; }

 private:
  bool accept(LiteralReading& reading, const Lexeme& lexeme) const;
  bool accept_call(LiteralReading& reading, const Lexeme& lexeme) const;
  bool accept_value(LiteralReading& reading, const Lexeme& lexeme) const;
  void add_slips(const LiteralReading& reading, const Lexeme& lexeme, Readings& next) const;
  bool read_in_string(LiteralReading& reading, const Lexeme& lexeme) const;
  [[nodiscard]] bool may_hold_quote(const LiteralReading& reading, const Lexeme& lexeme) const;

  const std::string& text_;
  Options options_;
  std::array<Lexeme, 3> recent_{};  // The last first.
};

}  // namespace moerun::reply
