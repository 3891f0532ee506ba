#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/fail.h"
#include "base/files.h"
#include "base/parse_number.h"
#include "cli/commands.h"
#include "cli/compare_logits.h"
#include "cli/console.h"
#include "cli/fields.h"

namespace moerun::cli {
namespace {

constexpr int kListedMismatches = 20;

struct Row {
  int chunk = 0;
  int position = 0;
  TokenId target = 0;
  double nll = 0;
  TokenId best = 0;
  double lead = 0;  // Of the best logit over the second.
};

// Nothing unless every piece is a finite number.
template <class Number>
std::vector<Number> parse_list(std::string_view text) {
  std::vector<Number> numbers;
  for (const std::string_view piece : split(text, ",")) {
    const std::optional<Number> number = parse_number<Number>(piece);
    if (!number || !std::isfinite(*number)) {
      return {};
    }
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<Row> parse_row(std::string_view line) {
  const std::vector<std::string_view> fields = split(line, "\t");
  if (fields.size() != 6) {
    return std::nullopt;
  }
  const auto chunk = parse_number<int>(fields[0]);
  const auto position = parse_number<int>(fields[1]);
  const auto target = parse_number<TokenId>(fields[2]);
  const auto nll = parse_number<double>(fields[3]);
  const auto ids = parse_list<TokenId>(fields[4]);
  const auto logits = parse_list<double>(fields[5]);
  if (!chunk || !position || !target || !nll || !std::isfinite(*nll) || ids.size() < 2 ||
      logits.size() != ids.size()) {
    return std::nullopt;
  }
  return Row{*chunk, *position, *target, *nll, ids[0], logits[0] - logits[1]};
}

std::vector<Row> read_trace(const std::string& file) {
  const std::string text = plain_text(read_file(file));
  std::vector<Row> rows;
  int line_number = 0;
  for (std::string_view line : split(text, "\n")) {
    ++line_number;
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty() || line.starts_with('#') || line.starts_with("chunk\t")) {
      continue;
    }
    const std::optional<Row> row = parse_row(line);
    if (!row) {
      fail(
          "{}, line {}: expected chunk, pos, target, nll, top_ids and top_logits, with tabs "
          "between them and every number finite, saved as UTF-8",
          file, line_number);
    }
    rows.push_back(*row);
  }
  if (rows.empty()) {
    fail("{} holds no positions", file);
  }
  return rows;
}

void require_same_input(const std::vector<Row>& first, const std::vector<Row>& second,
                        const CompareOptions& options) {
  if (first.size() != second.size()) {
    fail("{} has {} positions, but {} has {}", options.first_file, first.size(),
         options.second_file, second.size());
  }
  const auto key = [](const Row& row) { return std::tuple(row.chunk, row.position, row.target); };
  const auto differing = std::ranges::mismatch(first, second, {}, key, key).in1;
  if (differing != first.end()) {
    fail("{} and {} trace different tokens, from chunk {}, position {}", options.first_file,
         options.second_file, differing->chunk, differing->position);
  }
}

double mean_nll(const std::vector<Row>& rows) {
  double sum = 0;
  for (const Row& row : rows) {
    sum += row.nll;
  }
  return sum / static_cast<double>(rows.size());
}

}  // namespace

int compare(const CompareOptions& options) {
  if (is_npy_file(options.first_file) || is_npy_file(options.second_file)) {
    compare_logits(options.first_file, options.second_file);
    return 0;
  }
  const std::vector<Row> first = read_trace(options.first_file);
  const std::vector<Row> second = read_trace(options.second_file);
  require_same_input(first, second, options);

  // Logits are printed to six places, whose differences a double holds only nearly.
  const double threshold = options.decided - 1e-9;
  int differing = 0;
  int decided = 0;
  int mismatches = 0;
  std::string listing;
  for (std::size_t index = 0; index < first.size(); ++index) {
    const Row& row = first[index];
    const bool differs = row.best != second[index].best;
    const bool is_decided = row.lead >= threshold;
    differing += differs;
    decided += is_decided;
    mismatches += differs && is_decided;
    if (differs && is_decided && mismatches <= kListedMismatches) {
      listing += fmt::format("chunk {}, position {}: {} leads by {:.3f}, but the second has {}\n",
                             row.chunk, row.position, row.best, row.lead, second[index].best);
    }
  }
  print(fmt::format(
      "{}positions: {}\ndifferent best tokens: {}\ndecided: {}\ndecided mismatches: {}\n"
      "mean nll: {:.6f} and {:.6f}\n",
      listing, first.size(), differing, decided, mismatches, mean_nll(first), mean_nll(second)));
  if (decided == 0) {
    fail("no position of {} is decided by {}, so the comparison shows nothing", options.first_file,
         options.decided);
  }
  return mismatches == 0 ? 0 : 1;
}

}  // namespace moerun::cli
