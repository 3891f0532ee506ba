#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/device.h"
#include "backend/gpu/draft_head.h"

namespace moerun::gpu {

// Once the placer has placed all the blocks that will share it.
StartStage place_start(Placer& placer, Arena& cache);

// One card's range of blocks, with their weights and caches. The first stage also has the
// embedding, and the last the head and any draft head.
class StageModel {
 public:
  // Gives everything its place in the arenas, which are all zeros, and fills the weights in if
  // there is a sink. Throws an Error if the kernels cannot run a block.
  StageModel(const ModelDescription& model, const Capacity& capacity, int stage, Arena& weights,
             Arena& cache, WeightSink* sink, const std::array<void*, 3>& events = {});
  StageModel(const StageModel&) = delete;
  StageModel& operator=(const StageModel&) = delete;

  [[nodiscard]] const StageTables& tables() const { return tables_; }
  [[nodiscard]] const std::optional<Head>& head() const { return head_; }
  [[nodiscard]] const std::optional<DeviceDraftHead>& draft_head() const { return draft_head_; }
  [[nodiscard]] const ExpertCaches& expert_caches() const { return expert_caches_; }
  [[nodiscard]] const std::vector<CacheParts>& slot_parts() const { return slot_parts_; }
  [[nodiscard]] const std::vector<CacheParts>& page_parts() const { return page_parts_; }

  // Launches the blocks, and returns the pass for the head.
  [[nodiscard]] Pass run(const PassSetting& setting) const;

  // A whole pass, the head included, of a setting with no queue.
  [[nodiscard]] Pass rehearse(const PassSetting& setting) const;

  // The most that a step of so many tokens takes.
  [[nodiscard]] std::int64_t scratch_bytes(const Card& card, int tokens,
                                           const Capacity& capacity) const;

  // Of the workspace and the pool.
  [[nodiscard]] std::vector<IdleMemory> idle_memory(const Card& card, const Capacity& capacity,
                                                    std::uint8_t* workspace) const;

 private:
  struct DeviceBranch {
    std::unique_ptr<DeviceOperation> operation;
    BranchFrame frame;
  };

  void place_blocks(const ModelDescription& model, BlockRange range, Placer& placer);

  StageTables tables_;
  DeviceNorm first_norm_;
  std::optional<PackedMix> first_mix_;
  std::optional<PackedMatrix> embedding_;
  float embedding_scale_;
  ExpertCaches expert_caches_;
  std::vector<DeviceBranch> branches_;
  std::optional<Head> head_;
  std::optional<DeviceDraftHead> draft_head_;
  std::vector<CacheParts> slot_parts_;
  std::vector<CacheParts> page_parts_;
};

struct StageNeed {
  MemoryNeed memory;             // Its weights, cache and scratch are the bytes of three arenas.
  std::int64_t most_missed = 0;  // Bytes of one layer's experts, in one step.
};

StageNeed stage_need(const Card& card, const ModelDescription& model, const Capacity& capacity,
                     int stage);

}  // namespace moerun::gpu
