#include "backend/gpu/step_lists.h"

#include <algorithm>
#include <utility>

namespace moerun::gpu {
namespace {

static_assert(kMaxDrafts < kShortRows, "drafts must reach the kernels that can take them back");

struct RunLists {
  std::vector<RowRun> short_runs;
  std::vector<RowRun> long_sequences;
  std::vector<RowRun> legs;

  void add(RowRun whole) {
    if (whole.rows <= kShortRows) {
      short_runs.push_back(whole);
      return;
    }
    if (whole.replays > 0) {
      short_runs.push_back(whole);
      short_runs.back().rows = 0;
    }
    whole.first_leg = static_cast<int>(legs.size());
    long_sequences.push_back(whole);
    for (int before = 0; before < whole.rows; before += kLegRows) {
      const int rows = std::min(kLegRows, whole.rows - before);
      legs.push_back({whole.first_row + before, rows, whole.first_position + before, whole.slot,
                      before, whole.rows - before - rows, whole.first_leg});
    }
  }
};

struct OutputLists {
  std::vector<StepRow> sampled_rows;
  std::vector<Draw> draws;
  std::vector<StepRow> scored_rows;
  std::vector<TokenId> scored_tokens;
  std::vector<StepRow> logit_rows;
  int masks = 0;
  bool has_logprobs = false;

  void add(const StepSequence& sequence, std::span<const StepRow> rows) {
    for (int i = 0; i < sequence.sampled_rows(); ++i) {
      sampled_rows.push_back(rows.last(sequence.sampled_rows())[i]);
      draws.push_back({i, sequence.drafts - i, sequence.is_masked ? masks++ : -1,
                       sequence.simulated_kept.value_or(-1)});
      has_logprobs = has_logprobs || sequence.top_logprobs.has_value();
    }
    for (int i = 0; i < sequence.scored_rows(); ++i) {
      scored_rows.push_back(rows[i]);
      scored_tokens.push_back(sequence.token_after(i));
    }
    if (sequence.output == StepOutput::logits) {
      logit_rows.insert(logit_rows.end(), rows.begin(), rows.end());
    }
  }
};

template <class Item>
std::int64_t list_bytes(std::int64_t count) {
  return round_up<std::int64_t>(count * std::int64_t{sizeof(Item)}, alignof(StepRow));
}

}  // namespace

StepLister::StepLister(std::span<const AttentionKind> kinds, int multiprocessors,
                       const Capacity& capacity)
    : capacity_(capacity), first_drafts_(capacity.slots + capacity.host_slots) {
  for (const AttentionKind& kind : kinds) {
    planners_.emplace_back(kind, multiprocessors);
  }
}

StepLists StepLister::largest(int tokens) const {
  const int sequences = std::min(tokens, capacity_.slots);
  const int long_sequences = std::min(tokens / (kShortRows + 1), capacity_.slots);
  StepShape shape{.tokens = tokens,
                  .short_runs = sequences,
                  .long_sequences = long_sequences,
                  .legs = tokens / kLegRows + long_sequences,
                  .sampled_rows = std::min(tokens, most_sampled_rows(capacity_)),
                  .scored_rows = tokens,
                  .logit_rows = tokens,
                  .has_logprobs = true};
  for (const AttentionPlanner& planner : planners_) {
    shape.pieces.push_back(planner.most_pieces(tokens, sequences));
  }
  return {shape, std::vector<PieceLists>(planners_.size())};
}

std::int64_t StepLister::most_bytes() const {
  const StepShape most = largest(capacity_.step_tokens).shape;
  std::int64_t bytes =
      list_bytes<StepRow>(most.tokens + most.sampled_rows + most.scored_rows + most.logit_rows) +
      list_bytes<RowRun>(most.short_runs + most.long_sequences + most.legs) +
      list_bytes<Draw>(most.sampled_rows) + list_bytes<TokenId>(most.scored_rows) +
      list_bytes<int>(1);
  for (const PieceCounts& counts : most.pieces) {
    bytes += list_bytes<Piece>(counts.lone_rows + counts.bands + counts.sparse_rows) +
             list_bytes<SplitRow>(counts.split_rows);
  }
  return bytes;
}

RowRun StepLister::run_of(const StepSequence& sequence, int first_row) {
  const int rows = static_cast<int>(sequence.tokens.size());
  const std::optional<int> first_draft = std::exchange(first_drafts_[sequence.slot], std::nullopt);
  if (sequence.drafts > 0) {
    first_drafts_[sequence.slot] = sequence.position + rows - sequence.drafts;
  }
  // Without recurrent states, a slot may go on from anywhere.
  const int replays = sequence.position - first_draft.value_or(sequence.position);
  return {.first_row = first_row,
          .rows = rows,
          .first_position = sequence.position,
          .slot = sequence.slot,
          .drafts = sequence.drafts,
          .replays = std::clamp(replays, 0, kMaxDrafts)};
}

StepLists StepLister::write(Step step, int pages_written, std::uint8_t* host,
                            const std::uint8_t* device) {
  std::vector<StepRow> rows;
  std::vector<Piece> sequences;
  RunLists runs;
  OutputLists outputs;
  for (const StepSequence& sequence : step) {
    const RowRun whole = run_of(sequence, static_cast<int>(rows.size()));
    for (int i = 0; i < whole.rows; ++i) {
      rows.push_back({sequence.tokens[i], sequence.position + i, whole.slot, whole.first_row + i});
    }
    sequences.push_back({whole.first_row, whole.rows, whole.first_position, whole.slot});
    runs.add(whole);
    outputs.add(sequence, std::span(rows).last(whole.rows));
  }

  StepLists lists;
  StepShape& shape = lists.shape;
  const auto append = [&]<class Item>(const std::vector<Item>& items, int* count = nullptr) {
    const auto* on_device = reinterpret_cast<const Item*>(device + lists.bytes);
    std::ranges::copy(items, reinterpret_cast<Item*>(host + lists.bytes));
    lists.bytes += list_bytes<Item>(std::ssize(items));
    if (count != nullptr) {
      *count = static_cast<int>(items.size());
    }
    return on_device;
  };
  lists.pages_written = append(std::vector{pages_written});
  lists.rows = append(rows, &shape.tokens);
  lists.short_runs = append(runs.short_runs, &shape.short_runs);
  lists.long_sequences = append(runs.long_sequences, &shape.long_sequences);
  lists.legs = append(runs.legs, &shape.legs);
  for (const AttentionPlanner& planner : planners_) {
    const AttentionPlan plan = planner.plan(sequences);
    PieceCounts& counts = shape.pieces.emplace_back();
    lists.pieces.push_back({append(plan.lone_rows, &counts.lone_rows),
                            append(plan.bands, &counts.bands),
                            append(plan.sparse_rows, &counts.sparse_rows),
                            append(plan.split_rows, &counts.split_rows)});
  }
  lists.sampled_rows = append(outputs.sampled_rows, &shape.sampled_rows);
  lists.draws = append(outputs.draws);
  lists.scored_rows = append(outputs.scored_rows, &shape.scored_rows);
  lists.scored_tokens = append(outputs.scored_tokens);
  lists.logit_rows = append(outputs.logit_rows, &shape.logit_rows);
  shape.has_lone_rows = std::ranges::all_of(
      runs.short_runs, [](const RowRun& run) { return run.rows == 1 && run.replays == 0; });
  shape.has_masks = outputs.masks > 0;
  shape.has_logprobs = outputs.has_logprobs;
  return lists;
}

}  // namespace moerun::gpu
