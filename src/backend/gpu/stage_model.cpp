#include "backend/gpu/stage_model.h"

#include "base/fail.h"

namespace moerun::gpu {
namespace {

// That the stream is read through at a block's start, or after the last block.
const Norm& norm_before(const ModelDescription& model, int block) {
  return block < std::ssize(model.blocks) ? model.blocks[block].branches.front().norm
                                          : model.final_norm;
}

StartStage place_start(Placer& placer, Arena& cache) {
  std::vector<float> frequencies;
  std::vector<float> amplitudes;
  for (const RopePtr& rope : placer.ropes.tables()) {
    frequencies.insert(frequencies.end(), rope->frequencies.begin(), rope->frequencies.end());
    amplitudes.resize(frequencies.size(), rope->amplitude);
  }
  StartStage start;
  start.frequencies = placer.floats(frequencies);
  start.amplitudes = placer.floats(amplitudes);
  start.pairs = placer.ropes.pairs();
  start.counters = cache.take<int>(placer.counters);
  start.counter_count = placer.counters;
  return start;
}

}  // namespace

StageModel::StageModel(const ModelDescription& model, const Capacity& capacity, int stage,
                       Arena& weights, Arena& cache, WeightSink* sink)
    : embedding_scale_(model.embedding_scale) {
  if (model.hidden_size > kMaxStreamWidth) {
    fail("the GPU runs a hidden_size of up to {}, but the model's is {}: use --device cpu",
         kMaxStreamWidth, model.hidden_size);
  }
  Placer placer(capacity, weights, cache, sink);
  place_blocks(model, capacity.blocks_of(stage, static_cast<int>(model.blocks.size())), placer);
  if (stage + 1 == capacity.stage_count()) {
    head_.emplace(model, capacity, placer, cache);
  }
  if (stage == 0) {
    const bool is_placed = head_ && model.embedding == model.head.weight;
    embedding_ = is_placed ? head_->weights() : placer.matrix({model.embedding, {}});
  }
  tables_.hidden_size = model.hidden_size;
  tables_.page_stride = ceil_div(capacity.context, kPageTokens);
  tables_.pages = cache.take<int>(std::int64_t{capacity.slots} * tables_.page_stride);
  tables_.start = place_start(placer, cache);
  tables_.distinct_experts = cache.take<unsigned long long>(1);
  slot_parts_ = std::move(placer.slot_parts);
  page_parts_ = std::move(placer.page_parts);
}

void StageModel::place_blocks(const ModelDescription& model, BlockRange range, Placer& placer) {
  first_norm_ = placer.norm(norm_before(model, range.first));
  for (int index = range.first; index < range.end; ++index) {
    const Block& block = model.blocks[index];
    tables_.has_branch_sums |= !block.is_plain();
    for (auto branch = block.branches.begin(); branch != block.branches.end(); ++branch) {
      const bool is_last = branch + 1 == block.branches.end();
      branches_.push_back(
          {std::visit([&](const auto& source) { return place(source, placer); }, branch->operation),
           {.is_plain = block.is_plain(),
            .is_first = branch == block.branches.begin(),
            .is_last = is_last,
            .after_branch = placer.norm(branch->after),
            .after_block = is_last ? placer.norm(block.after) : DeviceNorm{},
            .scale = block.scale,
            .stream_scale = block.stream_scale,
            .next = placer.norm(is_last ? norm_before(model, index + 1) : branch[1].norm)}});
    }
  }
}

Pass StageModel::run(const PassSetting& setting, const TokenId* last_sampled) const {
  Pass pass(setting, tables_, first_norm_);
  if (embedding_) {
    pass.launch(Embedding{pass.start(), *embedding_, embedding_scale_, last_sampled, first_norm_},
                pass.stream_shape());
  } else {
    pass.launch(pass.start(), pass.stream_shape());
  }
  for (const DeviceBranch& branch : branches_) {
    pass.begin_branch(branch.frame);
    pass.end_branch(branch.operation->run(pass));
  }
  return pass;
}

Pass StageModel::rehearse(const PassSetting& setting) const {
  Pass pass = run(setting, nullptr);
  if (head_) {
    Sampler sampler = head_->sampler();
    sampler.logits = head_->take_logits(pass);
    head_->sample(pass, sampler);
  }
  return pass;
}

MemoryNeed stage_need(const Card& card, const ModelDescription& model, const Capacity& capacity,
                      int stage) {
  Arena weights;
  Arena cache;
  const StageModel placed(model, capacity, stage, weights, cache, nullptr);
  const KernelPolicy policy = make_policy(DeviceKind::cuda, card.best_tier, {});
  const StepLists largest{largest_shape(capacity.step_tokens, capacity)};
  const Pass pass = placed.rehearse({nullptr, {card, policy.tier}, policy, largest});
  return {weights.used(), cache.used(), pass.scratch_bytes()};
}

}  // namespace moerun::gpu
