#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "base/parse_number.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/fields.h"
#include "cli/npy_writer.h"
#include "engine/sequence.h"
#include "engine/teacher_forcing.h"
#include "runner/setup.h"
#include "text/tokenizer.h"

namespace moerun::cli {
namespace {

constexpr int kTopTokens = 8;

using TokenLists = std::vector<std::vector<TokenId>>;

TokenLists parse_ids(std::string_view text, bool by_line, const std::string& file) {
  TokenLists sequences;
  int line_number = 0;
  for (const std::string_view line : lines_of(text)) {
    ++line_number;
    if (by_line || sequences.empty()) {
      sequences.emplace_back();
    }
    for (const std::string_view word : split(line, " \t\r\v\f")) {
      if (const std::optional<TokenId> id = parse_number<TokenId>(word)) {
        sequences.back().push_back(*id);
      } else if (!word.empty()) {
        fail("{}, line {}: {:?} is not a token id", file, line_number, word.substr(0, 40));
      }
    }
  }
  return sequences;
}

TokenLists encode_text(std::string_view text, bool by_line, const Setup& setup) {
  const Tokenizer tokenizer =
      setup.folder.empty() ? Tokenizer::of_bytes() : Tokenizer::load(setup.folder);
  TokenLists sequences;
  for (const std::string_view part : by_line ? lines_of(text) : std::vector{text}) {
    sequences.push_back(tokenizer.encode(part));
  }
  return sequences;
}

// The row of a position whose logits are finite.
std::string format_row(int sequence, int position, TokenId target, std::span<const float> logits) {
  std::vector<TokenId> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto top = std::span(ids).first(std::min<std::size_t>(kTopTokens, ids.size()));
  std::ranges::partial_sort(ids, ids.begin() + std::ssize(top), [&](TokenId left, TokenId right) {
    return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
  });
  std::vector<float> top_logits;
  for (const TokenId id : top) {
    top_logits.push_back(logits[id]);
  }
  double mass = 0;
  for (const float logit : logits) {
    mass += std::exp(logit - top_logits[0]);
  }
  const double nll = std::log(mass) + (top_logits[0] - logits[target]);
  return fmt::format("{}\t{}\t{}\t{:.6f}\t{}\t{:.6f}\n", sequence, position, target, nll,
                     fmt::join(top, ","), fmt::join(top_logits, ","));
}

// Puts out the rows in the order of the file, whatever the order in which sequences run.
class TraceOutput {
 public:
  TraceOutput(Sequences sequences, int vocab_size, const std::optional<std::string>& logits_file)
      : sequences_(sequences), unprinted_(sequences.size()), ended_(sequences.size()) {
    std::int64_t rows = 0;
    for (const std::vector<TokenId>& tokens : sequences) {
      first_rows_.push_back(rows);
      rows += std::ssize(tokens);
    }
    if (logits_file) {
      logits_.emplace(*logits_file, rows, vocab_size);
    }
  }

  // Returns false once nobody takes any of the output.
  bool add(int sequence, int position, std::span<const float> logits) {
    if (logits_) {
      logits_->write_row(first_rows_[sequence] + position, logits);
    }
    ended_[sequence] = position + 1 == std::ssize(sequences_[sequence]);
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
      not_finite_ = not_finite_.value_or(std::pair(sequence, position));
    } else if (!ended_[sequence]) {
      const TokenId target = sequences_[sequence][position + 1];
      unprinted_[sequence] += format_row(sequence, position, target, logits);
    }
    bool has_reader = true;
    while (printing_ < sequences_.size()) {
      has_reader &= print(std::exchange(unprinted_[printing_], ""));
      if (!ended_[printing_]) {
        break;
      }
      ++printing_;
    }
    return has_reader || logits_;
  }

  // Logits that are not finite are an error only now, so that the file has them to look at.
  void finish() {
    if (logits_) {
      logits_->close();
    }
    if (not_finite_) {
      fail("the logits are not finite, first in chunk {} at position {}", not_finite_->first,
           not_finite_->second);
    }
  }

 private:
  Sequences sequences_;
  std::vector<std::int64_t> first_rows_;
  std::vector<std::string> unprinted_;
  std::vector<bool> ended_;
  std::size_t printing_ = 0;
  std::optional<NpyWriter> logits_;
  std::optional<std::pair<int, int>> not_finite_;
};

}  // namespace

int trace(const TraceOptions& options) {
  const std::string& file = options.ids_file ? *options.ids_file : *options.text_file;
  const std::string text = read_file(file);
  const Setup setup(options.model, tell);
  const int vocab_size = setup.model.vocab_size;
  const bool by_line = options.batch.has_value();
  TokenLists sequences =
      options.ids_file ? parse_ids(text, by_line, file) : encode_text(text, by_line, setup);
  std::erase(sequences, std::vector<TokenId>());
  if (sequences.empty()) {
    fail("{} holds no tokens", file);
  }
  for (const std::vector<TokenId>& tokens : sequences) {
    check_token_ids(tokens, vocab_size,
                    options.ids_file ? file : (setup.folder / "tokenizer.json").string());
  }

  const ForcingSchedule schedule{options.prefill, options.width, options.batch.value_or(1)};
  const Demand demand = forcing_demand(sequences, schedule);
  const Capacity capacity = setup.plan(demand);
  if (capacity.step_tokens < demand.step_tokens) {
    tell(fmt::format("steps are cut to {} tokens, the most on this device", capacity.step_tokens));
  }
  const std::unique_ptr<Backend> backend = setup.load(capacity);
  TraceOutput output(sequences, vocab_size, options.logits_file);
  print(fmt::format(
      "# model\t{}\n# device\t{}\n# format\t{}\n# chunks\t{}\tprefill\t{}\twidth\t{}\tbatch\t{}\n"
      "# columns\tchunk\tpos\ttarget\tnll\ttop_ids\ttop_logits\n",
      setup.model.name, device_text(setup.device, setup.policy.tier), setup.expert_format(),
      sequences.size(), schedule.prefill, schedule.width, schedule.batch));
  force_tokens(*backend, capacity, vocab_size, sequences, schedule,
               std::bind_front(&TraceOutput::add, &output));
  output.finish();
  return 0;
}

}  // namespace moerun::cli
