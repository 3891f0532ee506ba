#include "backend/gpu/kernels/attention/attention.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "backend/gpu/blocks/indexer.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

void check_limits(const Attention& source) {
  constexpr int kNarrowestHead = 64;
  const int widest = source.indexer ? kWidestWholeHead : kWidestHead;
  if (source.head_size < kNarrowestHead || source.head_size > widest ||
      !std::has_single_bit(static_cast<unsigned>(source.head_size))) {
    fail(
        "the GPU runs attention heads of 64, 128 or 256, or of 512 if it is not sparse, but "
        "head_dim is {}: use --device cpu",
        source.head_size);
  }
  if (source.heads / source.kv_heads > kBandQueries) {
    fail(
        "the GPU runs up to {} query heads for each KV head, but the model has {}: use --device "
        "cpu",
        kBandQueries, source.heads / source.kv_heads);
  }
}

std::vector<const Linear*> inputs_of(const Attention& source) {
  std::vector<const Linear*> inputs = {&source.query, &source.key};
  if (source.value.weight) {
    inputs.push_back(&source.value);
  }
  if (source.gate) {
    inputs.push_back(&*source.gate);
  }
  if (source.indexer) {
    inputs.insert(inputs.end(), {&source.indexer->query, &source.indexer->key});
  }
  return inputs;
}

// What gives the results from column `first` to `end`, which are whole strips.
Projections columns_of(const Projections& all, int first, int end) {
  Projections part{{}, {0}, end - first};
  int start = 0;
  for (PackedMatrix matrix : all.matrices) {
    const int skipped = std::max(first - start, 0);
    const int rows = std::min(end - start, matrix.rows()) - skipped;
    start += matrix.rows();
    if (rows > 0) {
      matrix.tiles = matrix.strip_at(0, skipped / kStripRows);
      matrix.bias = matrix.bias == nullptr ? nullptr : matrix.bias + skipped;
      matrix.row_scales = matrix.row_scales == nullptr ? nullptr : matrix.row_scales + skipped;
      matrix.strips = rows / kStripRows;
      part.matrices.push_back(matrix);
    }
  }
  return part;
}

std::vector<float> in_units_of_log2(std::vector<float> scores) {
  for (float& score : scores) {
    score *= std::numbers::log2e_v<float>;
  }
  return scores;
}

AttentionKind kind_of(const Attention& source) {
  AttentionKind kind{source.window, source.segment, source.kv_heads, source.heads / source.kv_heads,
                     source.head_size / columns_of_block(source.head_size)};
  if (source.indexer) {
    kind.sparse_from = (source.indexer->budget + 1) * source.indexer->group_size - 1;
  }
  return kind;
}

class DeviceAttention final : public DeviceOperation {
 public:
  DeviceAttention(const Attention& source, Placer& placer)
      : norms_span_heads_(source.norms_span_heads()) {
    check_limits(source);
    block_.heads = source.heads;
    block_.kv_heads = source.kv_heads;
    block_.group = source.heads / source.kv_heads;
    block_.head_size = source.head_size;
    block_.scale = source.scale;
    block_.window = source.window;
    block_.segment = source.segment;
    block_.first_seen = source.first_seen;
    block_.temperature = source.temperature;
    block_.temperature_period = source.temperature_period;
    block_.is_gated = source.gate.has_value();
    block_.sinks = placer.floats(in_units_of_log2(source.sinks));
    block_.query_norm = placer.norm(source.query_norm);
    block_.key_norm = placer.norm(source.key_norm);
    block_.value_norm = placer.norm(source.value_norm);
    inputs_ = placer.projections(inputs_of(source));
    block_.projected_stride = inputs_.stride;
    block_.first_value = source.heads + (source.value.weight ? source.kv_heads : 0);
    block_.first_gate = block_.first_value + source.kv_heads;
    if (source.indexer) {
      indexer_.emplace(*source.indexer, inputs_, placer);
    }
    output_ = placer.matrix(source.output, kTileColumns);
    first_pair_ = source.rope ? placer.ropes.first_pair_of(source.rope) : -1;
    kind_ = placer.attention_index(kind_of(source));

    block_.cache_type = placer.capacity.cache_type;
    const std::int64_t page_bytes = std::int64_t{source.kv_heads} * 2 * kPageTokens *
                                    cached_head_bytes(source.head_size, block_.cache_type);
    block_.layout = layer_cache(source.reach(), placer.capacity);
    block_.cache = block_.layout.ring_pages > 0
                       ? placer.for_each_slot<std::uint8_t>(block_.layout.ring_pages * page_bytes)
                       : placer.for_each_page<std::uint8_t>(page_bytes);
  }

  Product run(Pass& pass) const override {
    const PieceCounts counts = pass.step().shape.pieces[kind_];
    // Decode attention that fills the card gains by starting on the cache during the projections.
    const int decoding = counts.lone_rows * block_.kv_heads * block_.blocks_of_group();
    pass.leave_registers(2 * decoding > pass.card().multiprocessors);
    AttentionBlock block = projected(pass, block_, inputs_);
    pass.leave_registers(false);
    block.mixed = pass.scratch_rows<Bf16>(output_.columns());
    const AttentionPlanner planner(pass.tables().attention_kinds[kind_],
                                   pass.card().multiprocessors);
    block.partials = pass.scratch<float>(std::int64_t{planner.most_partials(pass.tokens())} *
                                         block.heads * block.partial_floats());

    const PieceLists lists = pass.step().pieces[kind_];
    const ChosenGroups chosen =
        indexer_ ? indexer_->run(pass, block.projected, counts.sparse_rows > 0) : ChosenGroups{};
    const AttentionPieces sparse_rows{block, lists.sparse_rows, chosen};
    if (pass.card().has_tensor_cores) {
      decode(pass, {block, lists.lone_rows}, counts);
      if (counts.bands + counts.sparse_rows > 0) {
        prepare(pass, block);
      }
      attend_bands(pass, {block, lists.bands}, counts.bands);
      attend_sparsely(pass, sparse_rows, counts.sparse_rows);
    } else {
      prepare(pass, block);
      attend_plainly(pass, {block, lists.lone_rows}, counts.lone_rows, 1);
      attend_plainly(pass, {block, lists.bands}, counts.bands, kBandQueries / block.group);
      attend_plainly(pass, sparse_rows, counts.sparse_rows, 1);
    }
    merge(pass, {block, lists.split_rows}, counts.split_rows);
    return pass.product_by(output_, block.mixed);
  }

  // As a block without queries or a gate, which would be most of the weights.
  void fill_cache(Pass& pass) const override {
    const int size = block_.head_size;
    const Projections inputs = columns_of(inputs_, block_.heads * size, block_.first_gate * size);
    AttentionBlock block = block_;
    block.first_value -= block.heads;
    block.heads = 0;
    block.projected_stride = inputs.stride;
    prepare(pass, projected(pass, block, inputs));
  }

 private:
  AttentionBlock projected(Pass& pass, AttentionBlock block, const Projections& inputs) const {
    block.page_tables = pass.tables().pages;
    block.table_stride = pass.tables().page_stride;
    block.turns = first_pair_ < 0 ? nullptr : pass.start().turns + first_pair_;
    block.turn_stride = pass.start().pairs;
    float* const values = pass.project(inputs);
    block.projected = values;
    if (norms_span_heads_) {
      pass.launch(NormAcrossHeads{block, values}, {{pass.tokens(), 2}, NormAcrossHeads::kThreads});
      block.query_norm = {};
      block.key_norm = {};
    }
    block.queries = pass.scratch_rows<Bf16>(output_.columns());
    return block;
  }

  static void prepare(Pass& pass, const AttentionBlock& block) {
    const int parts =
        ceil_div(block.heads + 2 * block.kv_heads, PrepareHeads::kWarps * PrepareHeads::kWarpHeads);
    pass.launch(PrepareHeads{block, pass.step().rows},
                {{pass.tokens(), parts}, PrepareHeads::kWarps * kWarpLanes});
  }

  static void decode(Pass& pass, const AttentionPieces& job, const PieceCounts& counts) {
    const int pieces = counts.lone_rows;
    if (pieces == 0) {
      return;
    }
    const Features& card = pass.card();
    const int blocks = job.kv_heads * job.blocks_of_group();
    const bool is_one_wave = blocks * pieces <= card.multiprocessors;
    DecodeAttention decode{job};
    // Splits are planned for an SM each: two long ones on one would leave others idle.
    decode.shares_sms = !is_one_wave && counts.split_rows == 0;
    if (card.has_bulk_copies && is_one_wave) {
      // Memory is nearly idle while a few tokens are projected, and L2 can spare a part.
      const int parts_of_l2 = job.head_size == 64 ? 4 : 8;
      const int page_bytes = 2 * kPageTokens * cached_head_bytes(job.head_size, job.cache_type);
      decode.pages_ahead = card.l2_bytes / parts_of_l2 / (blocks * pieces) / page_bytes;
    } else if (card.has_bulk_copies) {
      decode.pieces_ahead = card.multiprocessors / blocks;
    }
    pass.launch(decode, {.blocks = {job.blocks_of_group(), job.kv_heads, pieces},
                         .threads = kHeadsOfBlock * kWarpLanes,
                         .is_spread = is_one_wave && pieces > 1});
  }

  static void attend_bands(Pass& pass, const AttentionPieces& job, int pieces) {
    if (pieces == 0) {
      return;
    }
    const int parts = job.head_size / columns_of_block(job.head_size);
    // A short window is mostly a block's start and end, which the other kernel's blocks overlap.
    constexpr int kShortWindow = 128;
    const bool is_short = job.window > 0 && job.window <= kShortWindow;
    if (pass.card().has_wgmma && job.cache_type == CacheType::bf16 && parts == 1 && !is_short) {
      pass.launch(WgmmaAttention{job}, {{job.kv_heads, pieces}, WgmmaAttention::kThreads});
    } else {
      pass.launch(BandAttention{job}, {{job.kv_heads, pieces, parts}, BandAttention::kThreads});
    }
  }

  static void attend_sparsely(Pass& pass, const AttentionPieces& job, int pieces) {
    if (pieces > 0) {
      pass.launch(SparseAttention{job},
                  {{job.blocks_of_group(), job.kv_heads, pieces}, kHeadsOfBlock * kWarpLanes});
    }
  }

  static void attend_plainly(Pass& pass, const AttentionPieces& job, int pieces, int most_rows) {
    if (pieces > 0) {
      pass.launch(PlainAttention{job}, {{job.heads, std::min(most_rows, pass.tokens()), pieces},
                                        PlainAttention::kThreads});
    }
  }

  static void merge(Pass& pass, MergeSplits job, int rows) {
    if (rows == 0) {
      return;
    }
    const bool is_few = rows * job.heads <= pass.card().multiprocessors;
    job.columns = is_few ? MergeSplits::kFewColumns : MergeSplits::kManyColumns;
    pass.launch(job,
                {{job.head_size / job.columns, job.heads, rows}, MergeSplits::kWarps * kWarpLanes});
  }

  AttentionBlock block_;  // Without the memory of a step.
  bool norms_span_heads_;
  Projections inputs_;
  std::optional<DeviceIndexer> indexer_;
  PackedMatrix output_;
  int kind_ = 0;        // Its index in the stage's attention_kinds.
  int first_pair_ = 0;  // Of its RoPE table, or negative for none.
};

}  // namespace

template <>
std::unique_ptr<DeviceOperation> place(const Attention& source, Placer& placer) {
  return std::make_unique<DeviceAttention>(source, placer);
}

}  // namespace moerun::gpu
