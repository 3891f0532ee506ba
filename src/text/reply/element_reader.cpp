// A block of calls that are written as elements. A value may hold what looks like the end of its
// call, so the block goes on, with any later calls, until no text could change its meaning.
#include <utility>

#include "text/reply/block.h"
#include "text/reply/element_grammar.h"
#include "text/reply/text_stream.h"

namespace moerun::reply {
namespace {

constexpr std::size_t kMaxReadings = 40;  // With no slip, with one, and with more.
constexpr std::size_t kMaxTagBytes = 300;
constexpr int kMaxHeldCalls = 256;
constexpr std::size_t kNowhere = std::string::npos;

using Calls = std::vector<const ElementCall*>;

Calls calls_of(const ElementReading& reading) {
  Calls calls;
  for (const ElementCall* call = reading.calls.get(); call != nullptr;
       call = call->previous.get()) {
    calls.push_back(call);
  }
  std::ranges::reverse(calls);
  return calls;
}

bool is_same(const ElementCall& call, const ElementCall& other) {
  const Argument* left = call.arguments.get();
  const Argument* right = other.arguments.get();
  while (left != nullptr && right != nullptr && left->parameter == right->parameter &&
         left->begin == right->begin && left->end == right->end) {
    left = left->previous.get();
    right = right->previous.get();
  }
  return left == right && call.tool == other.tool && other.is_sound && call.end == other.end;
}

bool is_sound(const ElementReading& reading) {
  return std::ranges::all_of(calls_of(reading), &ElementCall::is_sound);
}

// Readings with slips are many, and must not crowd out the well-formed ones.
void prune(ElementGrammar::Readings& readings) {
  keep_cheapest(readings, readings.size());
  std::array<std::size_t, 3> kept{};  // By the number of slips.
  std::erase_if(readings, [&](const ElementReading& reading) {
    return ++kept.at(std::min(reading.slips.count(), kept.size() - 1)) > kMaxReadings;
  });
}

// Costs alone decide for a plain reading. Once values hold tags, nearly any text has a cheap
// reading with slips, so slips must be few, and no other way to mend the text may be left.
void weigh_slips(ElementGrammar::Readings& ended) {
  const auto is_whole = [](const ElementReading& reading) {
    return !reading.is_abandoned && !reading.is_doomed;
  };
  const bool has_well_formed = std::ranges::any_of(ended, [&](const ElementReading& reading) {
    return is_whole(reading) && reading.slips.none() && !reading.has_tags_in_prose &&
           is_sound(reading) && std::ranges::all_of(calls_of(reading), &ElementCall::is_complete);
  });
  if (has_well_formed) {
    std::erase_if(ended, [](const ElementReading& reading) {
      const std::size_t allowed = reading.has_tags_in_prose || reading.has_misspelling ? 0 : 1;
      return reading.holds_tags && reading.slips.count() > allowed;
    });
  }
  if (ended.empty() || (ended.front().is_plain && is_sound(ended.front()))) {
    return;
  }
  const ElementReading& best = ended.front();
  for (ElementReading& rival : ended) {
    const bool mends_otherwise = !has_well_formed && (rival.slips & ~best.slips).any() &&
                                 rival.slips.count() <= best.slips.count();
    const bool mends_less = best.slips.count() > 1 && rival.slips.count() < best.slips.count();
    if (is_whole(rival) && (mends_otherwise || mends_less)) {
      rival.cost = best.cost;
    }
  }
}

class ElementReader final : public BlockReader {
 public:
  ElementReader(const Context& context, std::string opening, CallSink& sink)
      : context_(context),
        sink_(sink),
        text_(std::move(opening)),
        grammar_(context, text_),
        tag_end_(text_.size()),
        starts_line_(text_.ends_with('\n')) {
    ElementReading& first = readings_.emplace_back();
    first.gap = text_.size();
    first.call.has_block = !text_.empty();
    first.at = text_.empty() ? Role::block_end : Role::block_start;
  }

  // A tag runs from `<`, or the start of a line, to `>` or to where that is missing.
  std::optional<std::string> read(char byte) override {
    const std::size_t at = text_.size();
    const bool starts_tag = byte == kTokenMark || (byte == '<' && !text_.ends_with(kTokenMark));
    text_ += byte;
    if (tag_begin_ != kNowhere && (starts_tag || byte == '\n' || at - tag_begin_ > kMaxTagBytes)) {
      read_tag(at);
    }
    if (!end_ && tag_begin_ == kNowhere && !is_blank(byte)) {
      if (starts_tag || starts_line_) {
        tag_begin_ = at;
        tag_starts_line_ = starts_line_;
      } else {
        read_text(at);
      }
    }
    if (!end_ && tag_begin_ != kNowhere && byte == '>') {
      read_tag(at + 1);
    }
    starts_line_ = byte == '\n' || (starts_line_ && is_blank(byte));
    return end_ ? std::optional(text_.substr(*end_)) : std::nullopt;
  }

  std::string finish(ReplyEnd end) override {
    if (tag_begin_ != kNowhere) {
      read_tag(text_.size());
    }
    if (end_) {
      return text_.substr(*end_);
    }
    const PlacedTag last = placed({Role::block_end, ElementTag::Spelling::exact}, text_.size());
    ElementGrammar::Readings ended;
    for (const ElementReading& reading : readings_) {
      grammar_.conclude(reading, last, end, ended);
    }
    readings_ = std::move(ended);
    keep_cheapest(readings_, readings_.size());
    weigh_slips(readings_);
    give_calls();
    give_text(text_.size());
    return "";
  }

 private:
  [[nodiscard]] PlacedTag placed(ElementTag found, std::size_t begin) const {
    PlacedTag tag{std::move(found), begin, begin};
    tag.text_end = trim_end(std::string_view(text_).substr(0, begin)).size();
    tag.number = tag_count_;
    tag.follows = tag.text_end <= tag_end_ ? std::optional(last_role_) : std::nullopt;
    return tag;
  }

  void read_text(std::size_t begin) {
    std::erase_if(readings_,
                  [&](const ElementReading& reading) { return !grammar_.takes_text(reading); });
    if (readings_.empty()) {
      give_up(begin);
    }
  }

  void read_tag(std::size_t end) {
    const std::size_t begin = std::exchange(tag_begin_, kNowhere);
    const bool is_token = text_[begin] == kTokenMark;
    const std::string text = unmarked(std::string_view(text_).substr(begin, end - begin));
    std::optional<ElementTag> found = text.starts_with('<') || text.ends_with('>')
                                          ? read_element_tag(text, context_.syntax())
                                          : std::nullopt;
    if (!found) {
      return read_text(begin);
    }
    PlacedTag tag = placed(std::move(*found), begin);
    tag.end = tag_end_ = end;
    tag.starts_line = tag_starts_line_;
    tag.is_spelled_out = !is_token && text_.starts_with(kTokenMark) &&
                         (tag.role == Role::block_start || tag.role == Role::block_end) &&
                         context_.token_form(text) != text;
    last_role_ = tag.spelling == ElementTag::Spelling::as_key ? Role::key_start : tag.role;
    ++tag_count_;
    ElementGrammar::Readings next;
    for (const ElementReading& reading : readings_) {
      grammar_.advance(reading, tag, next);
    }
    readings_ = std::move(next);
    prune(readings_);
    if (readings_.empty()) {
      return give_up(begin);
    }
    give_settled_calls();
  }

  // Calls with no fault are settled if none has a value that could run on. They are also settled
  // once a later call is in such a value, since what ended theirs would end that one first.
  void give_settled_calls() {
    const ElementReading& best = readings_.front();
    if (!best.calls || (best.cost != 0 && best.calls->count < kMaxHeldCalls)) {
      return;
    }
    if (best.at == Role::block_end && best.gap == tag_end_ && best.calls->count < kMaxHeldCalls) {
      const Calls calls = calls_of(best);
      if (std::ranges::none_of(calls, [](const ElementCall* call) { return may_run_on(*call); })) {
        give_calls();
        give_text(tag_end_);
        end_ = tag_end_;
      }
    } else if ((best.calls->count >= kMaxHeldCalls && best.at != Role::call_end) ||
               is_in_last_text(best)) {
      give_calls();
      const auto given = best.calls;
      std::erase_if(readings_, [&](const ElementReading& other) { return other.calls != given; });
      for (ElementReading& reading : readings_) {
        reading.calls = nullptr;
      }
    }
  }

  // Those of the best reading, on which all that are as good agree.
  void give_calls() {
    if (readings_.empty() || readings_.front().is_doomed) {
      return;
    }
    const ElementReading& best = readings_.front();
    const bool may_be_cut_short = best.slips.any() && best.holds_tags;
    Calls calls = calls_of(best);
    std::erase_if(calls, [&](const ElementCall* call) {
      return !call->is_sound || (may_be_cut_short && !call->is_complete);
    });
    for (const ElementReading& rival : readings_) {
      if (rival.cost == best.cost) {
        const Calls others = calls_of(rival);
        std::erase_if(calls, [&](const ElementCall* call) {
          return std::ranges::none_of(
              others, [&](const ElementCall* other) { return is_same(*call, *other); });
        });
      }
    }
    for (const ElementCall* call : calls) {
      if (!trim_start(take(given_, call->begin)).empty()) {
        give_text(call->begin);
      }
      sink_.add_calls(take(given_, call->end), {event_of(*call, text_)});
      given_ = call->end;
    }
  }

  [[nodiscard]] std::string_view take(std::size_t begin, std::size_t end) const {
    return std::string_view(text_).substr(begin, std::max(begin, end) - begin);
  }

  void give_text(std::size_t end) {
    sink_.add_text(take(given_, end));
    given_ = std::max(given_, end);
  }

  // What no reading takes may start another block, unless it started this one.
  void give_up(std::size_t begin) {
    give_text(std::max<std::size_t>(begin, 1));
    end_ = given_;
  }

  const Context& context_;
  CallSink& sink_;
  std::string text_;
  ElementGrammar grammar_;
  ElementGrammar::Readings readings_;
  std::size_t given_ = 0;           // To the sink.
  std::optional<std::size_t> end_;  // Of the block, once it is over.
  std::size_t tag_begin_ = kNowhere;
  std::size_t tag_end_;  // Of the last one.
  std::size_t tag_count_ = 0;
  Role last_role_ = Role::block_start;
  bool starts_line_;
  bool tag_starts_line_ = false;
};

}  // namespace

std::unique_ptr<BlockReader> make_element_reader(const Context& context, std::string opening,
                                                 CallSink& sink) {
  return std::make_unique<ElementReader>(context, std::move(opening), sink);
}

}  // namespace moerun::reply
