#include "backend/gpu/blocks/indexer.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"

namespace moerun::gpu {
namespace {

// A long step is scored in turns, so that its scores take no more than this.
constexpr int kMostScores = 16 << 20;

void choose(Pass& pass, const IndexTurn& turn, int rows) {
  constexpr int kBlocksOfSm = 4;
  const int multiprocessors = pass.card().multiprocessors;
  const int most_parts = ceil_div(turn.table_stride * turn.page_groups(), ScoreGroups::kThreads);
  const int query_floats = round_up(turn.heads, ScoreGroups::kHeadsAtOnce) * turn.head_size;
  pass.launch(ScoreGroups{turn},
              {{std::min(most_parts, ceil_div(kBlocksOfSm * multiprocessors, rows)), rows},
               ScoreGroups::kThreads,
               query_floats * static_cast<int>(sizeof(float))});
  const int blocks_of_sm = rows <= multiprocessors ? 1 : kBlocksOfSm;
  pass.launch(ChooseGroups{turn}, {{rows}, ChooseGroups::kMostThreads / blocks_of_sm});
}

}  // namespace

DeviceIndexer::DeviceIndexer(const Indexer& source, const Projections& inputs, Placer& placer)
    : query_column_(inputs.columns.rbegin()[1]), key_column_(inputs.columns.back()) {
  if (source.heads > kMaxIndexHeads || source.head_size > kMaxIndexSize ||
      source.head_size % 8 != 0 || source.budget > kMaxChosenGroups) {
    fail(
        "the GPU's indexer has up to {} heads of up to {}, in multiples of 8, and chooses up to {} "
        "groups, but the model's has {} of {} and chooses {}: use --device cpu",
        kMaxIndexHeads, kMaxIndexSize, kMaxChosenGroups, source.heads, source.head_size,
        source.budget);
  }
  block_.heads = source.heads;
  block_.head_size = source.head_size;
  block_.chosen.budget = source.budget;
  block_.chosen.group_bits = std::countr_zero(static_cast<unsigned>(source.group_size));
  block_.query_norm = placer.norm(source.query_norm);
  block_.key_norm = placer.norm(source.key_norm);
  block_.frequencies = placer.floats(source.rope->frequencies);
  block_.amplitude = source.rope->amplitude;
  block_.group_keys = placer.for_each_page<Bf16>(block_.page_groups() * source.head_size);
  block_.history = placer.history<float>(source.group_size - 1, source.head_size);
  block_.stride = inputs.stride;
}

ChosenGroups DeviceIndexer::run(Pass& pass, const float* projected, bool has_sparse_rows) const {
  IndexBlock block = block_;
  block.page_tables = pass.tables().pages;
  block.table_stride = pass.tables().page_stride;
  block.queries = projected + query_column_;
  block.keys = projected + key_column_;
  block.chosen.starts = pass.scratch_rows<int>(block.chosen.budget + 1);
  pass.step().for_each_run_list([&](const RowRun* runs, int count) {
    pass.launch(IndexKeys{block, runs}, {{count}, IndexKeys::kThreads});
  });
  const int most_groups = block.table_stride * block.page_groups();
  const int turn_rows = std::clamp(kMostScores / most_groups, 1, pass.tokens());
  auto* const scores = pass.scratch<float>(std::int64_t{turn_rows} * most_groups);
  for (int first = 0; has_sparse_rows && first < pass.tokens(); first += turn_rows) {
    choose(pass, {block, pass.step().rows + first, scores},
           std::min(turn_rows, pass.tokens() - first));
  }
  return block.chosen;
}

}  // namespace moerun::gpu
