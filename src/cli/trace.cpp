#include <fmt/format.h>

#include <cmath>
#include <functional>
#include <utility>

#include "backend/logprobs.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/parse_number.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/fields.h"
#include "cli/npy_writer.h"
#include "engine/sequence.h"
#include "engine/teacher_forcing.h"
#include "runner/model_text.h"
#include "text/utf8.h"

namespace moerun::cli {
namespace {

constexpr int kTopTokens = 8;

using TokenLists = std::vector<std::vector<TokenId>>;

std::string read_text_file(const std::string& file) {
  const std::string bytes = read_file(file);
  try {
    require_utf8(bytes);
  } catch (const Error& error) {
    fail("{}: {}. Save the file as UTF-8", file, error.what());
  }
  return plain_text(bytes);
}

TokenLists parse_ids(std::string_view text, bool by_line, const std::string& file) {
  TokenLists sequences;
  int line_number = 0;
  for (const std::string_view line : split(text, "\n")) {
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
  const Tokenizer tokenizer = load_tokenizer(setup);
  TokenLists sequences;
  for (const std::string_view part : by_line ? split(text, "\n") : std::vector{text}) {
    sequences.push_back(tokenizer.encode(part));
  }
  return sequences;
}

std::string format_row(int sequence, int position, TokenId target, const Logprobs& scores,
                       std::span<const float> logits) {
  std::vector<TokenId> top_ids;
  std::vector<float> top_logits;
  for (const Candidate& candidate : scores.top) {
    top_ids.push_back(candidate.token);
    top_logits.push_back(logits[candidate.token]);
  }
  return fmt::format("{}\t{}\t{}\t{:.6f}\t{}\t{:.6f}\n", sequence, position, target,
                     std::abs(scores.chosen), fmt::join(top_ids, ","), fmt::join(top_logits, ","));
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
    const TokenId target = ended_[sequence] ? 0 : sequences_[sequence][position + 1];
    if (const std::optional<Logprobs> scores = logprobs_of(logits, target, kTopTokens); !scores) {
      not_finite_ = not_finite_.value_or(std::pair(sequence, position));
    } else if (!ended_[sequence]) {
      unprinted_[sequence] += format_row(sequence, position, target, *scores, logits);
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

// Of one sequence. A token that has no drafts has zeros.
struct DraftOutput {
  DraftOutput(const std::string& path, std::int64_t tokens, int vocab_size)
      : file(path, tokens * kForcedDrafts, vocab_size) {
    file.write_row(tokens * kForcedDrafts - 1, std::vector<float>(vocab_size));
  }

  bool add(int /*sequence*/, std::int64_t position, std::span<const float> logits) {
    const std::size_t size = logits.size() / kForcedDrafts;
    for (int draft = 0; draft < kForcedDrafts; ++draft) {
      file.write_row(position * kForcedDrafts + draft, logits.subspan(draft * size, size));
    }
    return true;
  }

  NpyWriter file;
};

}  // namespace

int trace(const TraceOptions& options) {
  const std::string& file = options.ids_file ? *options.ids_file : *options.text_file;
  const std::string text = read_text_file(file);
  ModelOptions model = options.model;
  model.draft = options.draft_logits_file ? DraftMode::mtp : DraftMode::off;
  Setup setup(model, tell);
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
                    options.ids_file ? file : setup.checkpoint.place_of("tokenizer.json"));
  }

  const ForcingSchedule schedule{options.prefill, options.width, options.batch.value_or(1)};
  const Demand demand = forcing_demand(sequences, schedule);
  const auto [capacity, backend] = setup.load(demand);
  if (capacity.step_tokens < demand.step_tokens) {
    tell(fmt::format("steps are cut to {} tokens, the most on this device", capacity.step_tokens));
  }
  TraceOutput output(sequences, vocab_size, options.logits_file);
  print(fmt::format(
      "# model\t{}\n# device\t{}\n# format\t{}\n# chunks\t{}\tprefill\t{}\twidth\t{}\tbatch\t{}\n"
      "# columns\tchunk\tpos\ttarget\tnll\ttop_ids\ttop_logits\n",
      setup.model.name, device_text(setup.device, setup.policy.tier), setup.expert_format(),
      sequences.size(), schedule.prefill, schedule.width, schedule.batch));
  std::optional<DraftOutput> drafts;
  LogitsReader read_drafts;
  if (options.draft_logits_file) {
    drafts.emplace(*options.draft_logits_file, std::ssize(sequences.front()), vocab_size);
    read_drafts = std::bind_front(&DraftOutput::add, &*drafts);
  }
  force_tokens(*backend, capacity, vocab_size, sequences, schedule,
               std::bind_front(&TraceOutput::add, &output), read_drafts);
  if (drafts) {
    drafts->file.close();
  }
  output.finish();
  return 0;
}

}  // namespace moerun::cli
