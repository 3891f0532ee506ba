#include "backend/gpu/step_input.h"

#include <algorithm>

namespace moerun::gpu {

namespace {

// A row is listed among all rows and by its output, and a sequence of two rows has three runs.
constexpr std::int64_t kListBytesOfRow = 2 * sizeof(StepRow) + 2 * sizeof(RowRun);

void cut_up(const RowRun& whole, int most_rows, std::vector<RowRun>& runs) {
  for (int before = 0; before < whole.rows; before += most_rows) {
    const int rows = std::min(most_rows, whole.rows - before);
    runs.push_back({whole.first_row + before, rows, whole.first_position + before, whole.slot,
                    before, whole.rows - before - rows, whole.first_chunk});
  }
}

}  // namespace

StepInput::StepInput(const Capacity& capacity)
    : table_stride_(ceil_div(capacity.context, kPageTokens)),
      list_bytes_(capacity.step_tokens * kListBytesOfRow),
      host_lists_(allocate_pinned(list_bytes_)),
      device_lists_(allocate_on_device(list_bytes_)),
      host_tables_(allocate_pinned(std::int64_t{sizeof(int)} * capacity.slots * table_stride_)) {}

StepLists StepInput::upload(Queue& queue, Step step) {
  std::vector<StepRow> rows;
  std::vector<RowRun> single_rows;
  std::vector<RowRun> long_sequences;
  std::vector<RowRun> query_tiles;
  std::vector<RowRun> scan_chunks;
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
                       .first_chunk = static_cast<int>(scan_chunks.size())};
    if (count == 1) {
      single_rows.push_back(whole);
    } else {
      long_sequences.push_back(whole);
      cut_up(whole, kQueryTileRows, query_tiles);
      cut_up(whole, kScanChunkRows, scan_chunks);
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
  lists.shape.is_deep = std::ranges::any_of(
      single_rows, [](const RowRun& row) { return row.first_position > kShallowPositions; });
  lists.rows = append(rows, lists.shape.tokens);
  lists.single_rows = append(single_rows, lists.shape.single_rows);
  lists.long_sequences = append(long_sequences, lists.shape.long_sequences);
  lists.query_tiles = append(query_tiles, lists.shape.query_tiles);
  lists.scan_chunks = append(scan_chunks, lists.shape.scan_chunks);
  lists.sampled_rows = append(sampled_rows, lists.shape.sampled_rows);
  lists.logit_rows = append(logit_rows, lists.shape.logit_rows);
  queue.copy_ahead(device_lists_.get(), host_lists_.get(), used);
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
