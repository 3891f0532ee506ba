#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "backend/gpu/runtime.h"
#include "backend/gpu/stage_model.h"

namespace moerun::gpu {

// What a step asks of the last stage, beside its lists.
struct StepOutputs {
  SamplerStages stages;
  TokenId* sampled = nullptr;  // In pinned memory.
  float* logits = nullptr;     // In any of the host's.
};

// One card at work: its queue, memory and graphs.
class Stage {
 public:
  // `last_sampled` is [slots] in pinned memory, if the model has several stages.
  Stage(const Device& device, const ModelDescription& model, const Capacity& capacity, int index,
        TokenId* last_sampled);
  ~Stage();
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  void set_policy(const KernelPolicy& policy);

  // For the last stage. `uses` is empty unless the rule penalizes.
  void begin_sampling(int slot, const SamplingRule& rule, std::span<const TokenUse> uses);

  // Queues its part of a step, after that of the stage `before` it, if there is one. The step that
  // last had this ticket has ended. Returns the path that its experts take.
  MoePath submit(Step step, int ticket, const StepOutputs& outputs, Stage* before);

  // What it queues next waits for all that the other has queued.
  void follow(Stage& other);

  // Waits for its part of a step.
  void await(int ticket) const;

  void copy_slot(int from, int to) { copy_part(model_->slot_parts(), from, to); }
  void copy_page(int from, int to) { copy_part(model_->page_parts(), from, to); }

  // No step may be queued. Adds its own counts.
  void add_to(BackendReport& report) const;

 private:
  // What one queued step owns until it is collected.
  struct Ticket {
    PinnedMemory host_lists;
    DeviceMemory device_lists;
    PinnedMemory host_tables;  // As StageTables::pages.
    Event ended;
  };

  // What a pass leaves behind.
  struct Outcome {
    MoePath moe_path = MoePath::none;
    bool is_factor_pending = false;
    std::int64_t stream_bytes = 0;
  };

  struct Recording {
    Graph graph;
    Outcome outcome;
  };

  void upload_pages(const StepSequence& sequence, const Ticket& ticket);
  void copy_part(std::span<const CacheParts> memory, int from, int to);
  Outcome run(const PassSetting& setting, const StepOutputs& outputs);
  Outcome replay(int ticket, const PassSetting& setting, const StepOutputs& outputs);

  Card card_;
  Queue queue_;
  KernelPolicy policy_;
  DeviceMemory memory_;
  Arena workspace_;
  std::uint8_t* stream_ = nullptr;  // Where the workspace starts.
  std::optional<StageModel> model_;
  TokenId* last_sampled_;
  std::vector<std::vector<int>> page_tables_;  // [slots], as on the device.
  std::vector<Ticket> tickets_;
  Event caught_up_;
  Outcome outcome_;  // Of the last step.
  std::map<std::tuple<int, KernelPolicy, StepShape, SamplerStages>, Recording> recordings_;
  std::int64_t least_free_bytes_ = 0;
};

}  // namespace moerun::gpu
