#include "text/bpe/pre_tokenizer.h"

#include <initializer_list>
#include <utility>

#include "text/bpe/pattern.h"
#include "text/bpe/unicode.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

using Stage = PreTokenizer::Stage;

// Each stage is a level of recursion. Real files have up to five.
constexpr std::size_t kMaxStages = 100;
// Each ByteLevel or Metaspace multiplies the text's length. Real files have one.
constexpr int kMaxRespellings = 3;

// GPT-2's pattern, which ByteLevel implies.
constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|)"
    R"(\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";

template <class Value>
Value choose(const Field& field,
             std::initializer_list<std::pair<std::string_view, Value>> options) {
  const std::string& chosen = field.text();
  for (const auto& [name, value] : options) {
    if (name == chosen) {
      return value;
    }
  }
  field.unsupported();
}

// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// Whether two neighbouring parts stay in one piece.
bool joins(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  switch (behavior) {
    case Behavior::kMergedWithPrevious:
      return !left_is_delimiter && right_is_delimiter;
    case Behavior::kMergedWithNext:
      return left_is_delimiter && !right_is_delimiter;
    case Behavior::kContiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

struct SplitStage {
  Pattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;  // The delimiters are what the pattern does not match.

  void operator()(Piece piece, const PieceSink& next) const {
    std::string_view held = piece.text.substr(0, 0);
    bool held_is_delimiter = false;
    const auto pass_on = [&] {
      if (behavior != Behavior::kRemoved || !held_is_delimiter) {
        next(piece.narrowed_to(held));
      }
    };
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (joins(behavior, held_is_delimiter, is_delimiter)) {
        held = {held.data(), held.size() + part.size()};
      } else {
        pass_on();
        held = part;
      }
      held_is_delimiter = is_delimiter;
    });
    pass_on();
  }
};

void add_split(const Field& step, std::vector<Stage>& stages) {
  const auto behavior =
      choose<Behavior>(step["behavior"], {{"Removed", Behavior::kRemoved},
                                          {"Isolated", Behavior::kIsolated},
                                          {"MergedWithPrevious", Behavior::kMergedWithPrevious},
                                          {"MergedWithNext", Behavior::kMergedWithNext},
                                          {"Contiguous", Behavior::kContiguous}});
  stages.emplace_back(
      SplitStage{Pattern::read(step["pattern"]), behavior, step["invert"].flag_or(false)});
}

void add_digits(const Field& step, std::vector<Stage>& stages) {
  const bool individual = step["individual_digits"].flag_or(false);
  stages.emplace_back(SplitStage{Pattern(individual ? R"(\p{N})" : R"(\p{N}+)", step.place())});
}

void add_byte_level(const Field& step, std::vector<Stage>& stages) {
  if (step["add_prefix_space"].flag_or(true)) {
    stages.emplace_back([](Piece piece, const PieceSink& next) {
      const std::string prefix = piece.text.starts_with(' ') ? "" : " ";
      next({prefix + std::string(piece.text), piece.starts_input});
    });
  }
  if (step["use_regex"].flag_or(true)) {
    stages.emplace_back(SplitStage{Pattern(kByteLevelWords, step.place())});
  }
  stages.emplace_back([](Piece piece, const PieceSink& next) {
    next({spell_bytes(piece.text), piece.starts_input});
  });
}

void add_metaspace(const Field& step, std::vector<Stage>& stages) {
  const Metaspace settings(step);
  const Pattern space = Pattern::literal(" ", step.place());
  stages.emplace_back([settings, space](Piece piece, const PieceSink& next) {
    std::string text = space.replace(piece.text, settings.replacement);
    const bool prepends = settings.prepend == Metaspace::Prepend::kAlways ||
                          (settings.prepend == Metaspace::Prepend::kFirst && piece.starts_input);
    if (prepends && !text.starts_with(settings.replacement)) {
      text.insert(0, settings.replacement);
    }
    next({text, piece.starts_input});
  });
  if (step["split"].flag_or(true)) {
    stages.emplace_back(SplitStage{Pattern::literal(settings.replacement, step.place()),
                                   Behavior::kMergedWithNext});
  }
}

}  // namespace

Metaspace::Metaspace(const Field& step) : replacement(step["replacement"].text()) {
  if (replacement.empty() || first_character(replacement) != replacement) {
    step["replacement"].reject("must be one character");
  }
  if (!step["add_prefix_space"].flag_or(true)) {  // The older spelling.
    prepend = Prepend::kNever;
  } else if (const Field scheme = step["prepend_scheme"]; scheme) {
    prepend = choose<Prepend>(
        scheme,
        {{"always", Prepend::kAlways}, {"first", Prepend::kFirst}, {"never", Prepend::kNever}});
  }
}

PreTokenizer::PreTokenizer(const Field& field) {
  using AddStages = void (*)(const Field&, std::vector<Stage>&);
  int respellings = 0;
  for (const Field& step : steps_of(field, "pretokenizers")) {
    const auto add = choose<AddStages>(step["type"], {{"Split", add_split},
                                                      {"Digits", add_digits},
                                                      {"ByteLevel", add_byte_level},
                                                      {"Metaspace", add_metaspace}});
    add(step, stages_);
    respellings += add == add_byte_level || add == add_metaspace ? 1 : 0;
    if (stages_.size() > kMaxStages || respellings > kMaxRespellings) {
      field.reject("has too many steps");
    }
  }
}

void PreTokenizer::run_from(std::size_t stage, Piece piece, const PieceSink& on_word) const {
  if (piece.text.empty()) {
    return;
  }
  if (stage == stages_.size()) {
    on_word(piece);
    return;
  }
  const auto next = [&](Piece part) { run_from(stage + 1, part, on_word); };
  stages_[stage](piece, std::cref(next));  // By reference, or each word would allocate.
}

}  // namespace moerun::bpe
