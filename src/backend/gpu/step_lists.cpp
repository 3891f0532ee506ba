#include "backend/gpu/step_lists.h"

#include <algorithm>
#include <vector>

namespace moerun::gpu {
namespace {

void cut_up(const RowRun& whole, int most_rows, std::vector<RowRun>& runs) {
  for (int before = 0; before < whole.rows; before += most_rows) {
    const int rows = std::min(most_rows, whole.rows - before);
    runs.push_back({whole.first_row + before, rows, whole.first_position + before, whole.slot,
                    before, whole.rows - before - rows, whole.first_leg});
  }
}

}  // namespace

StepShape largest_shape(int tokens, const Capacity& capacity) {
  const int sequences = std::min(tokens, capacity.slots);
  const int long_sequences = std::min(tokens / 2, capacity.slots);
  return {.tokens = tokens,
          .single_rows = sequences,
          .long_sequences = long_sequences,
          .query_bands = tokens / kQueryBandRows + long_sequences,
          .legs = tokens / kLegRows + long_sequences,
          .sampled_rows = sequences,
          .logit_rows = tokens,
          .is_deep = true};
}

std::int64_t most_list_bytes(const Capacity& capacity) {
  const StepShape most = largest_shape(capacity.step_tokens, capacity);
  const std::int64_t rows = most.tokens + most.sampled_rows + most.logit_rows;
  const std::int64_t runs = most.single_rows + most.long_sequences + most.query_bands + most.legs;
  return rows * std::int64_t{sizeof(StepRow)} + runs * std::int64_t{sizeof(RowRun)};
}

StepLists write_lists(Step step, std::uint8_t* host, const std::uint8_t* device) {
  std::vector<StepRow> rows;
  std::vector<RowRun> single_rows;
  std::vector<RowRun> long_sequences;
  std::vector<RowRun> query_bands;
  std::vector<RowRun> legs;
  std::vector<StepRow> sampled_rows;
  std::vector<StepRow> logit_rows;
  for (const StepSequence& sequence : step) {
    const int first = static_cast<int>(rows.size());
    const int count = static_cast<int>(sequence.tokens.size());
    for (int i = 0; i < count; ++i) {
      rows.push_back({sequence.tokens[i], sequence.position + i, sequence.slot, first + i});
    }
    const RowRun whole{.first_row = first,
                       .rows = count,
                       .first_position = sequence.position,
                       .slot = sequence.slot,
                       .first_leg = static_cast<int>(legs.size())};
    if (count == 1) {
      single_rows.push_back(whole);
    } else {
      long_sequences.push_back(whole);
      cut_up(whole, kQueryBandRows, query_bands);
      cut_up(whole, kLegRows, legs);
    }
    if (sequence.output == StepOutput::sample) {
      sampled_rows.push_back(rows.back());
    } else if (sequence.output == StepOutput::logits) {
      logit_rows.insert(logit_rows.end(), rows.begin() + first, rows.end());
    }
  }

  StepLists lists;
  const auto append = [&]<class Item>(const std::vector<Item>& items, int& count) {
    const auto* on_device = reinterpret_cast<const Item*>(device + lists.bytes);
    std::ranges::copy(items, reinterpret_cast<Item*>(host + lists.bytes));
    count = static_cast<int>(items.size());
    lists.bytes += count * std::int64_t{sizeof(Item)};
    return on_device;
  };
  lists.shape.is_deep = std::ranges::any_of(
      single_rows, [](const RowRun& row) { return row.first_position > kShallowPositions; });
  lists.rows = append(rows, lists.shape.tokens);
  lists.single_rows = append(single_rows, lists.shape.single_rows);
  lists.long_sequences = append(long_sequences, lists.shape.long_sequences);
  lists.query_bands = append(query_bands, lists.shape.query_bands);
  lists.legs = append(legs, lists.shape.legs);
  lists.sampled_rows = append(sampled_rows, lists.shape.sampled_rows);
  lists.logit_rows = append(logit_rows, lists.shape.logit_rows);
  return lists;
}

}  // namespace moerun::gpu
