#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "backend/gpu/draft_queue.h"
#include "backend/gpu/part_copier.h"
#include "backend/gpu/stage_model.h"

namespace moerun::gpu {

// One card at work: its queue, memory and graphs.
class Stage {
 public:
  // `last_sampled` is [slots] in pinned memory, if the model has several stages.
  Stage(const Device& device, const ModelDescription& model, const Capacity& capacity, int index,
        TokenId* last_sampled, PinQuota& quota);
  ~Stage();
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  void set_policy(const KernelPolicy& policy);

  // For the last stage. `uses` is empty unless the rule penalizes.
  void begin_sampling(int slot, const SamplingRule& rule, std::span<const TokenUse> uses,
                      std::span<const TokenBias> biases);

  // Queues its part of a step, after that of the stage `before` it, if there is one. The step that
  // last had this ticket has ended. Returns the path that its experts take.
  MoePath submit(Step step, int ticket, const StepOutputs& outputs, Stage* before);

  // For the last stage, once the masks of its last step are written.
  void sample_masked(int ticket);

  // For the last stage, as Proposer's. `rules` is [slots].
  std::vector<std::vector<TokenId>> propose(std::span<const Proposal> proposals,
                                            std::span<const SamplingRule> rules,
                                            std::vector<float>* logits);

  // What it queues next waits for all that the other has queued.
  void follow(Stage& other);

  // Waits for its part of a step.
  void await(int ticket) const;

  void copy_slot(int from, int to);
  void copy_page(int from, int to);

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
    Pass pass;
    Sampling sampling{};
  };

  struct Recording {
    Graph graph;
    std::optional<Outcome> outcome;  // Set once a step of its shape has run.
  };

  void upload_pages(const StepSequence& sequence, const Ticket& ticket);
  void load(const Device& device, const ModelDescription& model, const Capacity& capacity,
            int index, PinQuota& quota);
  void measure_link(std::int64_t workspace_bytes);
  Outcome run(const PassSetting& setting, const StepOutputs& outputs);
  Outcome replay(int ticket, const PassSetting& setting, const StepOutputs& outputs);

  Card card_;
  Queue queue_;
  Queue side_queue_;  // For experts that are streamed ahead.
  std::array<Event, 3> events_;
  std::optional<ExpertHomes> homes_;
  double link_bytes_per_s_ = 0;
  KernelPolicy policy_;
  DeviceMemory memory_;
  Arena workspace_;
  std::uint8_t* stream_ = nullptr;  // Where the workspace starts.
  std::optional<StageModel> model_;
  std::optional<StepLister> lister_;
  std::optional<DraftQueue> drafts_;
  std::optional<PartCopier> slots_;
  std::optional<PartCopier> pages_;
  int pool_pages_;
  int pages_written_ = 0;
  TokenId* last_sampled_;
  std::vector<std::vector<int>> page_tables_;  // [slots], as on the device.
  std::vector<Ticket> tickets_;
  Event caught_up_;
  std::optional<Outcome> outcome_;  // Of the last step.
  std::map<std::tuple<int, KernelPolicy, StepShape, SamplerPhases>, Recording> recordings_;
  std::int64_t least_free_bytes_ = 0;
};

}  // namespace moerun::gpu
