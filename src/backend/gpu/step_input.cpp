#include "backend/gpu/step_input.h"

#include <algorithm>

namespace moerun::gpu {

// A row is listed once among all rows, at most once by its attention, and once by its output.
StepInput::StepInput(const Capacity& capacity)
    : table_stride_(ceil_div(capacity.context, kPageTokens)),
      list_bytes_(3 * std::int64_t{capacity.step_tokens} * std::int64_t{sizeof(StepRow)}),
      host_lists_(allocate_pinned(list_bytes_)),
      device_lists_(allocate_on_device(list_bytes_)),
      host_tables_(allocate_pinned(std::int64_t{sizeof(int)} * capacity.slots * table_stride_)) {}

StepLists StepInput::upload(Queue& queue, Step step) {
  std::vector<StepRow> rows;
  std::vector<StepRow> single_rows;
  std::vector<QueryTile> query_tiles;
  std::vector<StepRow> sampled_rows;
  std::vector<StepRow> logit_rows;
  for (const StepSequence& sequence : step) {
    const int first = static_cast<int>(rows.size());
    const int count = static_cast<int>(sequence.tokens.size());
    for (int i = 0; i < count; ++i) {
      rows.push_back({sequence.tokens[i], sequence.position + i, sequence.slot, first + i});
    }
    if (count == 1) {
      single_rows.push_back(rows.back());
    }
    for (int i = 0; count > 1 && i < count; i += kQueryTileRows) {
      query_tiles.push_back(
          {first + i, std::min(kQueryTileRows, count - i), sequence.position + i, sequence.slot});
    }
    if (sequence.output == StepOutput::sample) {
      sampled_rows.push_back(rows.back());
    } else if (sequence.output == StepOutput::logits) {
      logit_rows.insert(logit_rows.end(), rows.begin() + first, rows.end());
    }
  }

  std::int64_t used = 0;
  const auto append = [&]<class Item>(const std::vector<Item>& items, int& count) {
    const auto* on_device = reinterpret_cast<const Item*>(device_lists_.get() + used);
    std::ranges::copy(items, reinterpret_cast<Item*>(host_lists_.get() + used));
    count = static_cast<int>(items.size());
    used += count * std::int64_t{sizeof(Item)};
    return on_device;
  };
  StepLists lists;
  lists.rows = append(rows, lists.shape.tokens);
  lists.single_rows = append(single_rows, lists.shape.single_rows);
  lists.query_tiles = append(query_tiles, lists.shape.query_tiles);
  lists.sampled_rows = append(sampled_rows, lists.shape.sampled_rows);
  lists.logit_rows = append(logit_rows, lists.shape.logit_rows);
  queue.copy(device_lists_.get(), host_lists_.get(), used);
  return lists;
}

void StepInput::upload_pages(Queue& queue, const StepSequence& sequence, std::vector<int>& known,
                             int* row) {
  const std::span<const int> pages = sequence.pages;
  const auto same = std::ranges::mismatch(pages, known).in1 - pages.begin();
  if (same == std::ssize(pages)) {
    return;
  }
  known.assign(pages.begin(), pages.end());
  int* staged = reinterpret_cast<int*>(host_tables_.get()) + sequence.slot * table_stride_;
  const std::span<const int> changed = pages.subspan(same);
  std::ranges::copy(changed, staged);
  queue.copy(row + same, staged, changed.size_bytes());
}

}  // namespace moerun::gpu
