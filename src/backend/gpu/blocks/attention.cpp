#include "backend/gpu/kernels/attention/attention.h"

#include <algorithm>

#include "backend/gpu/blocks/operation.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

class DeviceAttention final : public DeviceOperation {
 public:
  DeviceAttention(const Attention& source, Placer& placer) {
    if (source.head_size != 64 && source.head_size != 128 && source.head_size != 256) {
      fail("the GPU runs attention heads of 64, 128 or 256, but head_dim is {}: use --device cpu",
           source.head_size);
    }
    block_.heads = source.heads;
    block_.kv_heads = source.kv_heads;
    block_.head_size = source.head_size;
    block_.scale = source.scale;
    block_.window = source.window;
    block_.segment = source.segment;
    block_.temperature = source.temperature;
    block_.temperature_period = source.temperature_period;
    block_.is_gated = source.gate.has_value();
    block_.sinks = placer.floats(source.sinks);
    block_.query_norm = placer.norm(source.query_norm);
    block_.key_norm = placer.norm(source.key_norm);
    std::vector<const Linear*> inputs = {&source.query, &source.key, &source.value};
    if (source.gate) {
      inputs.push_back(&*source.gate);
    }
    inputs_ = placer.projections(inputs);
    output_ = placer.matrix(source.output, kTileColumns);
    first_pair_ = source.rope ? placer.ropes.first_pair_of(source.rope) : -1;

    const std::int64_t page = std::int64_t{source.kv_heads} * 2 * kPageTokens * source.head_size;
    block_.layout = layer_cache(source.reach(), placer.capacity);
    block_.cache = block_.layout.ring_pages > 0
                       ? placer.for_each_slot<Bf16>(block_.layout.ring_pages * page)
                       : placer.for_each_page<Bf16>(page);
  }

  Product run(Pass& pass) const override {
    const StepLists& step = pass.step();
    AttentionRuns job{block_};
    job.page_tables = pass.tables().pages;
    job.table_stride = pass.tables().page_stride;
    job.turns = first_pair_ < 0 ? nullptr : pass.start().turns + first_pair_;
    job.turn_stride = pass.start().pairs;
    job.projected = pass.project(inputs_);
    job.queries = pass.scratch_rows<Bf16>(output_.columns());
    job.mixed = pass.scratch_rows<Bf16>(output_.columns());
    job.partials = pass.scratch<float>((job.head_size + 4) * kHeadsOfBlock * kMaxSplitBlocks);
    if (step.shape.single_rows > 0) {
      job.runs = step.single_rows;
      decode(pass, job, step.shape.single_rows);
    }
    if (step.shape.query_bands > 0) {
      job.runs = step.query_bands;
      prefill(pass, job, step.shape.query_bands);
    }
    return pass.product_by(output_, job.mixed);
  }

 private:
  // The most splits, up to `wanted`, that a sequence of this block could fill.
  static int useful_splits(const AttentionBlock& block, int wanted) {
    const int reach = block.window + block.segment;
    const int longest = reach > 0 ? reach : block.table_stride * kPageTokens;
    return longest > kShallowPositions ? std::clamp(wanted, 1, ceil_div(longest, kSplitPositions))
                                       : 1;
  }

  static void prepare(Pass& pass, const AttentionRuns& job, int runs, int run_rows) {
    pass.launch(PrepareHeads{job}, {{run_rows, runs}, PrepareHeads::kWarps * kWarpLanes});
  }

  static void decode(Pass& pass, AttentionRuns job, int rows) {
    const bool is_plain = !pass.card().has_tensor_cores;
    const int groups = job.kv_heads * job.blocks_of_group();
    const int blocks = std::min(pass.card().multiprocessors, kMaxSplitBlocks);
    const int wanted =
        is_plain ? blocks * kHeadsOfBlock / (job.heads * rows) : blocks / (groups * rows);
    job.splits = pass.step().shape.is_deep ? useful_splits(job, wanted) : 1;
    if (is_plain) {
      prepare(pass, job, rows, 1);
      pass.launch(PlainAttention{job}, {{job.heads, job.splits, rows}, PlainAttention::kThreads});
    } else {
      pass.launch(DecodeAttention{job}, {{job.splits, groups, rows}, kHeadsOfBlock * kWarpLanes});
    }
    if (job.splits > 1) {
      pass.launch(MergeSplits{job}, {{job.head_size / MergeSplits::kColumns, job.heads, rows},
                                     MergeSplits::kWarps * kWarpLanes});
    }
  }

  static void prefill(Pass& pass, const AttentionRuns& job, int bands) {
    prepare(pass, job, bands, kQueryBandRows);
    if (pass.card().has_tensor_cores) {
      pass.launch(PrefillAttention{job, pass.card().has_wgmma},
                  {{job.heads, bands}, PrefillAttention::kThreads});
    } else {
      pass.launch(PlainAttention{job},
                  {{job.heads, kQueryBandRows, bands}, PlainAttention::kThreads});
    }
  }

  AttentionBlock block_;  // Without the memory of a step.
  Projections inputs_;
  PackedMatrix output_;
  int first_pair_ = 0;  // Of its RoPE table, or negative for none.
};

}  // namespace

template <>
std::unique_ptr<DeviceOperation> place(const Attention& source, Placer& placer) {
  return std::make_unique<DeviceAttention>(source, placer);
}

}  // namespace moerun::gpu
