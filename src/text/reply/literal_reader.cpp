// A block of calls that are written as JSON or Python. It is over at its end tag.
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "text/reply/block.h"
#include "text/reply/literal.h"
#include "text/reply/literal_grammar.h"
#include "text/reply/text_stream.h"
#include "text/take_prefix.h"

namespace moerun::reply {
namespace {

using Readings = LiteralGrammar::Readings;
using State = LiteralReading::State;

constexpr std::size_t kMaxLiteralReadings = 64;
constexpr int kMaxSlips = 32;

// What a well-formed text means.
struct Meaning {
  std::vector<ReplyEvent> events;
  int misfits = 0;
};

struct NamedCall {
  std::string name;
  Literal arguments{Type::object};
};

NamedCall unwrap(Literal object, int& misfits) {
  NamedCall call;
  bool has_arguments = false;
  for (Literal& member : object.items) {
    if (member.key == "name" && member.type == Type::string) {
      call.name = std::move(member.text);
    } else if ((member.key == "arguments" || member.key == "parameters") &&
               !std::exchange(has_arguments, true)) {
      if (member.type == Type::string) {
        call.arguments = parse_literal(member.text, 0).value_or(Literal());
      } else if (member.type != Type::null) {
        call.arguments = std::move(member);
      }
    } else if (member.key == "id") {
      ++misfits;  // It may be an argument, after a brace that was put in the wrong place.
    } else if (member.key != "type" || member.text != "function") {
      fail("a call has no such field");  // It may be an argument, which must not be lost.
    }
  }
  if (call.name.empty() || call.arguments.type != Type::object) {
    fail("not a call");
  }
  return call;
}

std::vector<std::string> tags_of(const Context& context) {
  std::vector<std::string> tags = context.block_starts();
  tags.insert(tags.end(), context.block_ends().begin(), context.block_ends().end());
  if (!context.syntax().quote.empty()) {
    tags.push_back(context.token_form(context.syntax().quote));
  }
  return tags;
}

class LiteralBlockReader final : public BlockReader {
 public:
  LiteralBlockReader(const Context& context, std::string opening, std::string tool, CallSink& sink)
      : context_(context),
        sink_(sink),
        tool_(std::move(tool)),
        text_(std::move(opening)),
        begin_(text_.size()),
        is_opened_(!text_.empty() || !tool_.empty()),
        is_named_(!tool_.empty()),
        grammar_(text_, {.has_names = tool_.empty(),
                         .takes_prose = is_opened_,
                         .has_bare_keys = context.syntax().form == CallForm::braced}),
        tags_(tags_of(context)),
        scanned_(begin_),
        word_begin_(begin_) {}

  std::optional<std::string> read(char byte) override {
    text_ += byte;
    std::string passed;
    const std::optional<std::string_view> tag = tags_.add(byte, passed);
    scan(passed.size());
    if (tag) {
      const char sign = std::ranges::count(context_.block_starts(), *tag) > 0 ? Lexeme::kStartTag
                        : std::ranges::count(context_.block_ends(), *tag) > 0 ? Lexeme::kEndTag
                                                                              : Lexeme::kRawQuote;
      end_word(tag->size(), sign);
    }
    return end_ ? std::optional(text_.substr(*end_)) : std::nullopt;
  }

  std::string finish(ReplyEnd end) override {
    scan(tags_.release().size());
    end_word(0, '\0');
    if (!end_) {
      Readings whole = readings_at_the_end(end);
      if (!give_calls(whole) && !give_whole_items()) {
        give_up(text_.size());
      }
    }
    return text_.substr(end_.value_or(text_.size()));
  }

 private:
  void scan(std::size_t bytes) {
    for (; bytes > 0; --bytes) {
      const char byte = text_[scanned_];
      const bool is_sign = std::string_view("{}[]()\"',;:=").find(byte) != std::string_view::npos;
      if (std::exchange(is_escaped_, !is_escaped_ && byte == '\\') ||
          (!is_sign && !is_blank(byte))) {
        ++scanned_;
      } else {
        end_word(1, !is_sign ? '\0' : byte == '=' ? ':' : byte == ';' ? ',' : byte);
      }
    }
  }

  // Reads the word so far, and then the next bytes, which are that sign or else blank.
  void end_word(std::size_t bytes, char sign) {
    if (word_begin_ < scanned_) {
      read_lexeme({Lexeme::kWord, word_begin_, scanned_});
    }
    if (sign != '\0') {
      read_lexeme({sign, scanned_, scanned_ + bytes});
    }
    word_begin_ = scanned_ += bytes;
    is_escaped_ = false;
  }

  void read_lexeme(const Lexeme& lexeme) {
    if (end_ || ends_block(lexeme)) {
      return;
    }
    note_name(lexeme);
    // Slips are assumed one at a time, as the text calls for them, and only in what is a call.
    const int max_cost = is_named_ ? kMaxSlips : is_opened_ ? 1 : 0;
    grammar_.advance(readings_, lexeme, std::min(readings_.front().cost + 1, max_cost));
    const std::optional<int> dropped = keep_cheapest(readings_, kMaxLiteralReadings);
    dropped_cost_ = std::min(dropped_cost_, dropped.value_or(dropped_cost_));
    if (readings_.empty()) {
      give_up(lexeme.begin);
    }
  }

  // Looks for an offered tool's name in the word before a quote or a bracket.
  void note_name(const Lexeme& lexeme) {
    const Lexeme& word = grammar_.previous();
    if (is_named_ || word.sign != Lexeme::kWord || word.end - word.begin > kMaxNameBytes) {
      return;
    }
    if (lexeme.is_quote() || lexeme.sign == '(' || lexeme.sign == '{') {
      is_named_ = context_.schema_of(slice(word.begin, word.end)).has_value();
    }
  }

  bool ends_block(const Lexeme& lexeme) {
    const LiteralReading& best = readings_.front();
    const bool is_done =
        !is_opened_ && best.cost == 0 && best.is_whole() && lexeme.sign != grammar_.previous().sign;
    if (!lexeme.is_tag() && !is_done) {
      return false;
    }
    const bool is_closed = lexeme.sign == Lexeme::kEndTag;
    Readings whole = whole_readings(is_closed, lexeme.begin);
    keep_cheapest(whole, kMaxLiteralReadings);
    const auto holds_tag = [&](const LiteralReading& reading) {
      return reading.state == State::string &&
             (reading.string.quotes == 0 || reading.string.is_triple) &&
             (whole.empty() || reading.cost < whole.front().cost);
    };
    if (lexeme.is_tag() && std::ranges::any_of(readings_, holds_tag)) {
      return false;
    }
    if (!give_calls(whole)) {
      give_up(is_closed ? lexeme.end : lexeme.begin);
    }
    return true;
  }

  // Only an end tag shows that a call which lacks its last brackets was not cut off. With no start
  // tag, it is also what tells a call from other JSON or code.
  Readings whole_readings(bool is_closed, std::size_t at) {
    Readings whole;
    if (!is_closed && !is_opened_ && !context_.syntax().is_bare) {
      return whole;
    }
    for (LiteralReading reading : readings_) {
      if (reading.state == State::prose) {
        // Between the tags it is a worse slip than any other, and with quotes it may be arguments.
        reading.cost += is_closed ? 2 : 0;
        if (!reading.quotes_in_prose || (reading.cost == 0 && tool_.empty())) {
          whole.push_back(std::move(reading));
        }
      } else if (reading.is_whole() || (is_closed && grammar_.close_all(reading, at))) {
        whole.push_back(std::move(reading));
      }
    }
    return whole;
  }

  Readings readings_at_the_end(ReplyEnd end) {
    const bool is_natural = end == ReplyEnd::natural;
    Readings whole = whole_readings(is_natural && !tool_.empty(), text_.size());
    if (!is_natural) {
      std::erase_if(whole, [](const LiteralReading& reading) { return reading.cost > 0; });
    }
    const Lexeme& last = grammar_.previous();
    if (LiteralReading best = readings_.front(); last.sign == Lexeme::kEndTag && is_natural &&
                                                 best.cost == 0 &&
                                                 grammar_.close_string(best, last.begin)) {
      whole.push_back(std::move(best));
    }
    keep_cheapest(whole, kMaxLiteralReadings);
    return whole;
  }

  // The calls of a list that were whole before it was cut off.
  bool give_whole_items() {
    const LiteralReading& best = readings_.front();
    if (best.cost > 0 || best.end == 0 || (!is_opened_ && !context_.syntax().is_bare) ||
        !best.open.starts_with('L') || !give_calls({best})) {
      return false;
    }
    const std::size_t rest = text_.find_first_not_of(", \n", best.end);
    sink_.add_calls(slice(best.end, std::min(rest, text_.size())), {});
    sink_.add_text(slice(std::min(rest, text_.size()), text_.size()));
    end_ = text_.size();
    return true;
  }

  // Of the readings with the fewest slips, the one that the schemas fit best, if there is one.
  bool give_calls(const Readings& whole) {
    const LiteralReading* best = nullptr;
    Meaning meaning;
    bool is_tied = false;
    for (const LiteralReading& reading : whole) {
      std::optional<Meaning> found =
          reading.cost == whole.front().cost ? meaning_of(reading) : std::nullopt;
      if (!found) {
        continue;
      }
      const auto rank = std::tie(found->misfits, reading.strain);
      if (best == nullptr || rank < std::tie(meaning.misfits, best->strain)) {
        best = &reading;
        meaning = std::move(*found);
        is_tied = false;
      } else if (rank == std::tie(meaning.misfits, best->strain)) {
        is_tied = is_tied || found->events != meaning.events;
      }
    }
    if (best == nullptr || is_tied || best->is_doubtful ||
        (best->cost > 0 && best->cost >= dropped_cost_) ||
        std::ranges::count(meaning.events, ReplyEvent::Kind::tool_call, &ReplyEvent::kind) == 0) {
      return false;
    }
    sink_.add_calls(slice(0, best->end), std::move(meaning.events));
    end_ = best->end;
    return true;
  }

  [[nodiscard]] std::optional<Meaning> meaning_of(const LiteralReading& reading) const {
    const std::string text = grammar_.repaired(reading, begin_);
    const std::string raw_quote = context_.token_form(context_.syntax().quote);
    LiteralReader reader(text, raw_quote);
    Meaning meaning;
    try {
      reader.take('[');
      while (!reader.take(']') && !reader.rest().empty()) {
        const std::string_view from = reader.rest();
        NamedCall call = read_call(reader, meaning.misfits);
        if (const std::optional<Schema> schema = context_.schema_of(call.name)) {
          meaning.misfits += fit_to_schema(call.arguments, *schema);
          meaning.events.push_back(
              {ReplyEvent::Kind::tool_call, json_of(call.arguments), call.name});
        } else {
          const std::string_view source = from.substr(0, from.size() - reader.rest().size());
          meaning.events.push_back({ReplyEvent::Kind::content, std::string(source)});
        }
        std::ignore = reader.take(',') || reader.take(';');
      }
    } catch (const Error&) {
      return std::nullopt;
    }
    return meaning;
  }

  NamedCall read_call(LiteralReader& reader, int& misfits) const {
    if (!tool_.empty()) {
      return {tool_, reader.value(0)};
    }
    if (reader.peek() == '{') {
      return unwrap(reader.value(-1), misfits);
    }
    const std::string word = reader.word_before("({");
    std::string_view name = word;
    take_prefix(name, context_.syntax().name_prefix);
    const bool is_braced = reader.take('{');
    reader.take('(');
    return {std::string(trim_start(name)), reader.members_until(is_braced ? '}' : ')', 0)};
  }

  [[nodiscard]] std::string_view slice(std::size_t begin, std::size_t end) const {
    return std::string_view(text_).substr(begin, end - begin);
  }

  // What no reading takes may start another block, unless it started this one.
  void give_up(std::size_t end) {
    end_ = std::min(std::max<std::size_t>(end, 1), text_.size());
    sink_.add_text(slice(0, *end_));
  }

  const Context& context_;
  CallSink& sink_;
  std::string tool_;  // If the text is its arguments alone.
  std::string text_;
  std::size_t begin_;  // Of what follows the start tag.
  bool is_opened_;
  bool is_named_;  // The text has named an offered tool.
  LiteralGrammar grammar_;
  Readings readings_{1};
  int dropped_cost_ = kMaxSlips * 2;  // The least of any reading that there was no room for.
  std::optional<std::size_t> end_;    // Of the block, once it is over.
  TagFinder tags_;
  std::size_t scanned_;
  std::size_t word_begin_;
  bool is_escaped_ = false;
};

}  // namespace

std::unique_ptr<BlockReader> make_literal_reader(const Context& context, std::string opening,
                                                 CallSink& sink) {
  return std::make_unique<LiteralBlockReader>(context, std::move(opening), "", sink);
}

std::unique_ptr<BlockReader> make_arguments_reader(const Context& context, std::string tool,
                                                   CallSink& sink) {
  return std::make_unique<LiteralBlockReader>(context, "", std::move(tool), sink);
}

}  // namespace moerun::reply
