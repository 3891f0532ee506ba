#include "backend/gpu/stage_model.h"

#include <functional>
#include <numeric>

#include "base/fail.h"

namespace moerun::gpu {
namespace {

// That the stream is read through at a block's start, or after the last block.
const Norm& norm_before(const ModelDescription& model, int block) {
  return block < std::ssize(model.blocks) ? model.blocks[block].branches.front().norm
                                          : model.final_norm;
}

const std::optional<StreamMix>& mix_before(const ModelDescription& model, int block) {
  return block < std::ssize(model.blocks) ? model.blocks[block].branches.front().mix
                                          : model.final_mix;
}

std::optional<Norm> router_norm_of(const Branch& branch) {
  const auto* experts = std::get_if<RoutedExperts>(&branch.operation);
  return experts == nullptr ? std::nullopt : experts->router_norm;
}

void check_streams(const ModelDescription& model) {
  if (model.hidden_size > kMaxStreamWidth) {
    fail("the GPU runs a hidden_size of up to {}, but the model's is {}: use --device cpu",
         kMaxStreamWidth, model.hidden_size);
  }
  if (model.streams > kMaxStreams || (model.streams > 1 && model.hidden_size % kTileColumns != 0)) {
    fail(
        "the GPU runs up to {} residual streams, each a multiple of {} wide, but the model has {} "
        "of {}: use --device cpu",
        kMaxStreams, kTileColumns, model.streams, model.hidden_size);
  }
}

}  // namespace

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

StageModel::StageModel(const ModelDescription& model, const Capacity& capacity, int stage,
                       Arena& weights, Arena& cache, WeightSink* sink,
                       const std::array<void*, 3>& events)
    : embedding_scale_(model.embedding_scale) {
  check_streams(model);
  const StagePlan plan = capacity.stage(stage, static_cast<int>(model.blocks.size()));
  Placer placer(capacity, weights, cache, sink, plan, expert_caches_);
  place_blocks(model, plan.blocks, placer);
  if (stage + 1 == capacity.stage_count()) {
    head_.emplace(model, capacity, placer, cache);
  }
  const auto place_embedding = [&] {
    const bool is_placed = head_ && model.embedding == model.head.weight;
    return is_placed ? head_->weights() : placer.matrix({model.embedding, {}});
  };
  if (stage == 0) {
    embedding_ = place_embedding();
    first_mix_ = placer.mix(mix_before(model, 0));
  }
  tables_.hidden_size = model.hidden_size;
  tables_.streams = model.streams;
  tables_.page_stride = ceil_div(capacity.context, kPageTokens);
  tables_.pages = cache.take<int>(std::int64_t{capacity.slots} * tables_.page_stride);
  tables_.start = place_start(placer, cache);
  tables_.traffic = cache.take<ExpertTraffic>(1);
  tables_.events = events;
  tables_.attention_kinds = std::move(placer.attention_kinds);
  slot_parts_ = std::move(placer.slot_parts);
  page_parts_ = std::move(placer.page_parts);
  if (head_ && model.draft_head) {
    Placer own(capacity, weights, cache, sink, {}, expert_caches_);
    draft_head_.emplace(model, embedding_ ? *embedding_ : place_embedding(), tables_, own, cache);
    slot_parts_.insert(slot_parts_.end(), own.slot_parts.begin(), own.slot_parts.end());
    page_parts_.insert(page_parts_.end(), own.page_parts.begin(), own.page_parts.end());
  }
}

void StageModel::place_blocks(const ModelDescription& model, BlockRange range, Placer& placer) {
  first_norm_ = placer.norm(norm_before(model, range.first));
  for (int index = range.first; index < range.end; ++index) {
    const Block& block = model.blocks[index];
    const bool is_plain = block.is_plain() || model.streams > 1;
    tables_.has_branch_sums |= !is_plain;
    for (auto branch = block.branches.begin(); branch != block.branches.end(); ++branch) {
      const bool is_last = branch + 1 == block.branches.end();
      branches_.push_back(
          {std::visit([&](const auto& source) { return place(source, placer); }, branch->operation),
           {.is_plain = is_plain,
            .is_first = branch == block.branches.begin(),
            .is_last = is_last,
            .after_branch = placer.norm(branch->after),
            .after_block = is_last ? placer.norm(block.after) : DeviceNorm{},
            .scale = block.scale,
            .stream_scale = block.stream_scale,
            .next = placer.norm(is_last ? norm_before(model, index + 1) : branch[1].norm),
            .next_router = is_last ? DeviceNorm{} : placer.norm(router_norm_of(branch[1])),
            .next_mix = placer.mix(mix_before(model, index + 1))}});
    }
  }
}

Pass StageModel::run(const PassSetting& setting) const {
  Pass pass(setting, tables_, first_norm_);
  if (embedding_) {
    pass.launch(
        Embedding{pass.start(), *embedding_, embedding_scale_, pass.last_sampled(), first_norm_},
        pass.stream_shape());
  } else {
    pass.launch(pass.start(), pass.stream_shape());
  }
  if (!expert_caches_.empty()) {
    expert_caches_.begin_step(pass);
  }
  if (embedding_ && tables_.streams > 1) {
    pass.start_streams(first_mix_);
  }
  for (const DeviceBranch& branch : branches_) {
    pass.begin_branch(branch.frame);
    pass.end_branch(branch.operation->run(pass));
    branch.operation->finish(pass);
  }
  if (draft_head_) {
    draft_head_->fill_cache(pass);
  }
  return pass;
}

Pass StageModel::rehearse(const PassSetting& setting) const {
  Pass pass = run(setting);
  if (head_) {
    head_->sample(pass, head_->compute_logits(pass, {}, [](int, int, const float*) {}));
  }
  return pass;
}

std::int64_t StageModel::scratch_bytes(const Card& card, int tokens,
                                       const Capacity& capacity) const {
  const KernelPolicy policy = make_policy(DeviceKind::cuda, card.best_tier, {});
  const StepLister lister(tables_.attention_kinds, card.multiprocessors, capacity);
  PassSetting setting{{}, {card, policy.tier}, policy, lister.largest(tokens)};
  const std::int64_t bytes = rehearse(setting).scratch_bytes();
  if (!draft_head_ || !head_) {
    return bytes;
  }
  const Capacity few = capacity_for_drafts(capacity);
  setting.step = StepLister(draft_head_->tables().attention_kinds, card.multiprocessors, few)
                     .largest(std::min(tokens, few.step_tokens));
  return std::max(bytes, draft_head_->draft(setting, *head_, {}, [](int, int, const float*) {}));
}

std::vector<IdleMemory> StageModel::idle_memory(const Card& card, const Capacity& capacity,
                                                std::uint8_t* workspace) const {
  std::vector<IdleMemory> idle;
  idle.reserve(page_parts_.size());
  for (const CacheParts& pages : page_parts_) {
    idle.push_back(
        {pages.start, pages.part_bytes * capacity.pages, capacity.step_tokens, pages.part_bytes});
  }
  std::int64_t end = scratch_bytes(card, capacity.step_tokens, capacity);
  for (int tokens = capacity.step_tokens / 4; tokens > 0; tokens /= 4) {
    const std::int64_t start = scratch_bytes(card, tokens, capacity);
    idle.push_back({workspace + start, end - start, tokens});
    end = start;
  }
  return idle;
}

StageNeed stage_need(const Card& card, const ModelDescription& model, const Capacity& capacity,
                     int stage) {
  Arena weights;
  Arena cache;
  const StageModel placed(model, capacity, stage, weights, cache, nullptr);
  const auto bytes_of_each = [](std::span<const CacheParts> parts) {
    return std::transform_reduce(parts.begin(), parts.end(), std::int64_t{0}, std::plus(),
                                 std::mem_fn(&CacheParts::part_bytes));
  };
  const ExpertCaches& caches = placed.expert_caches();
  return {
      {weights.used(), cache.used(), placed.scratch_bytes(card, capacity.step_tokens, capacity),
       caches.host_bytes(), bytes_of_each(placed.slot_parts()), bytes_of_each(placed.page_parts())},
      caches.most_missed_bytes(capacity.step_tokens)};
}

}  // namespace moerun::gpu
