// The queue of steps on a GPU, and the graphs that replay them.
#include <algorithm>
#include <map>
#include <tuple>

#include "backend/gpu/forward.h"
#include "backend/gpu/gpu.h"
#include "backend/host_sampling.h"

namespace moerun::gpu {
namespace {

// Kernel code, graphs and the staging area for weights, which no arena counts.
constexpr std::int64_t kRuntimeBytes = 256 << 20;

// Past this many, the graphs are dropped and recorded again as steps need them.
constexpr std::size_t kMaxGraphs = 256;

DeviceState place_state(const ModelDescription& model, const Capacity& capacity, Arena& arena,
                        Uploader* uploader, MemoryNeed& need) {
  DeviceState state;
  state.model = place_model(model, arena, uploader);
  need.weights = arena.used();
  state.caches = place_caches(state.model, capacity, arena);
  need.cache = arena.used() - need.weights;
  state.scratch = place_scratch(state.model, capacity, arena);
  need.scratch = arena.used() - need.weights - need.cache;
  return state;
}

MemoryNeed arena_need(const ModelDescription& model, const Capacity& capacity) {
  Arena counter;
  MemoryNeed need;
  place_state(model, capacity, counter, nullptr, need);
  return need;
}

// What one queued step owns until it is collected.
struct Ticket {
  explicit Ticket(const Capacity& capacity)
      : input(capacity),
        sampled(allocate_pinned(std::int64_t{sizeof(TokenId)} * capacity.slots)),
        ended(make_event()) {}

  [[nodiscard]] TokenId* tokens() const { return reinterpret_cast<TokenId*>(sampled.get()); }

  StepInput input;
  PinnedMemory sampled;
  Event ended;
  int sampled_count = 0;
  std::vector<float> logits;
};

// All of a policy that picks kernels.
auto choices_of(const KernelPolicy& policy) {
  return std::tuple(policy.tier, policy.fused, policy.grouped, policy.fused_max_width,
                    policy.fused_max_tokens, policy.gather_max_tokens, policy.vector_max_tokens);
}

struct GraphKey {
  const Ticket* ticket = nullptr;
  decltype(choices_of({})) choices;
  StepShape shape;
  SamplerStages stages;

  auto operator<=>(const GraphKey&) const = default;
};

struct RecordedStep {
  Graph graph;
  MoePath moe_path = MoePath::none;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
             const KernelPolicy& policy)
      : device_(device), rules_(capacity.slots), page_tables_(capacity.slots) {
    set_policy(policy);
    MemoryNeed need = arena_need(model, capacity);
    memory_ = allocate_on_device(need.total());
    queue_.zero(memory_.get(), need.total());
    Arena arena(memory_.get());
    Uploader uploader(queue_, device.threads);
    state_ = place_state(model, capacity, arena, &uploader, need);
    queue_.copy(state_.scratch.rules, rules_.data(), std::span(rules_).size_bytes());
    for (int i = 0; i < kMaxQueuedSteps; ++i) {
      tickets_.emplace_back(capacity);
    }
    queue_.wait();
    least_free_bytes_ = free_device_bytes();
  }

  // A queued step may still write to pinned memory.
  ~GpuBackend() override { static_cast<void>(cudaStreamSynchronize(queue_.stream())); }

  void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens) override {
    select_device(device_.ordinal);
    rules_[slot] = rule;
    queue_.copy(state_.scratch.rules + slot, &rule, sizeof rule);
    if (rule.penalizes()) {
      const std::vector<TokenUse> uses = token_uses(rule, tokens, state_.model.vocab_size);
      queue_.copy(state_.scratch.sampler.uses + slot * uses.size(), uses.data(),
                  std::span(uses).size_bytes());
    }
  }

  void submit(Step step) override {
    select_device(device_.ordinal);
    Ticket& ticket = tickets_[submitted_++ % kMaxQueuedSteps];
    SamplerStages stages;
    for (const StepSequence& sequence : step) {
      int* row = state_.caches.page_tables + sequence.slot * state_.caches.table_stride;
      ticket.input.upload_pages(queue_, sequence, page_tables_[sequence.slot], row);
      if (sequence.output == StepOutput::sample) {
        stages.include(rules_[sequence.slot]);
      }
    }
    const StepLists lists = ticket.input.upload(queue_, step);
    ticket.sampled_count = lists.shape.sampled_rows;
    ticket.logits.resize(std::int64_t{lists.shape.logit_rows} * state_.model.vocab_size);
    // Prefill's kernels outlast their launches, and logits are read back as they are made.
    const bool repeats = lists.shape.long_sequences == 0 && lists.shape.logit_rows == 0;
    report_.moe_path = repeats ? replay(ticket, lists, stages) : run(ticket, lists, stages);
    check(cudaEventRecord(ticket.ended.get(), queue_.stream()), "queueing a step");
    report_.routed_blocks += std::ranges::count_if(
        state_.model.layers,
        [](const DeviceLayer& layer) { return layer.feed_forward.is_routed(); });
  }

  StepResult collect() override {
    Ticket& ticket = tickets_[collected_++ % kMaxQueuedSteps];
    check(cudaEventSynchronize(ticket.ended.get()), "running a step");
    return {{ticket.tokens(), ticket.tokens() + ticket.sampled_count}, std::move(ticket.logits)};
  }

  void copy_slot(int from, int to) override { copy_part(state_.caches.slot_memory, from, to); }
  void copy_page(int from, int to) override { copy_part(state_.caches.page_memory, from, to); }

  void set_policy(const KernelPolicy& policy) override {
    policy_ = policy;
    queue_.set_tier(policy.tier);
  }

  [[nodiscard]] BackendReport report() const override {
    select_device(device_.ordinal);
    BackendReport report = report_;
    check(cudaMemcpy(&report.distinct_experts, state_.scratch.distinct_experts,
                     sizeof report.distinct_experts, cudaMemcpyDeviceToHost),
          "reading the count of experts");
    report.peak_memory_bytes =
        device_.free_bytes - std::min(least_free_bytes_, free_device_bytes());
    return report;
  }

 private:
  void copy_part(std::span<const Caches::Parts> memory, int from, int to) {
    select_device(device_.ordinal);
    for (const auto& [start, bytes] : memory) {
      queue_.copy(start + to * bytes, start + from * bytes, bytes);
    }
  }

  // Each returns the path that its experts take.
  MoePath run(Ticket& ticket, const StepLists& lists, const SamplerStages& stages) {
    Forward forward(queue_, state_, policy_, lists);
    forward.run_layers();
    Sampler sampler = state_.scratch.sampler;
    if (lists.shape.sampled_rows > 0) {
      forward.run_head(lists.sampled_rows, lists.shape.sampled_rows);
      sampler.rows = lists.sampled_rows;
      sampler.delivered = ticket.tokens();
      launch_sampler(queue_, sampler, lists.shape.sampled_rows, stages);
    }
    const std::size_t row_bytes = sizeof(float) * sampler.vocab_size;
    for (int first = 0; first < lists.shape.logit_rows; first += state_.scratch.logit_rows) {
      const int count = std::min(state_.scratch.logit_rows, lists.shape.logit_rows - first);
      forward.run_head(lists.logit_rows + first, count);
      float* to = ticket.logits.data() + std::int64_t{first} * sampler.vocab_size;
      check(cudaMemcpy2DAsync(to, row_bytes, sampler.logits, sizeof(float) * sampler.stride,
                              row_bytes, count, cudaMemcpyDeviceToHost, queue_.stream()),
            "reading logits");
    }
    return forward.moe_path();
  }

  MoePath replay(Ticket& ticket, const StepLists& lists, const SamplerStages& stages) {
    if (graphs_.size() > kMaxGraphs) {
      graphs_.clear();
    }
    RecordedStep& step = graphs_[{&ticket, choices_of(policy_), lists.shape, stages}];
    if (!step.graph) {
      step.graph = queue_.record([&] { step.moe_path = run(ticket, lists, stages); });
    }
    check(cudaGraphLaunch(step.graph.get(), queue_.stream()), "launching a graph");
    return step.moe_path;
  }

  Device device_;
  Queue queue_;
  KernelPolicy policy_;
  DeviceMemory memory_;
  DeviceState state_;
  std::vector<SamplingRule> rules_;            // [slots], as on the device.
  std::vector<std::vector<int>> page_tables_;  // Likewise.
  std::vector<Ticket> tickets_;
  std::int64_t submitted_ = 0;
  std::int64_t collected_ = 0;
  std::map<GraphKey, RecordedStep> graphs_;
  BackendReport report_;
  std::int64_t least_free_bytes_ = 0;
};

}  // namespace

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity) {
  MemoryNeed need = arena_need(model, capacity);
  need.scratch += kRuntimeBytes;
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  select_device(device.ordinal);
  return std::make_unique<GpuBackend>(device, model, capacity, policy);
}

}  // namespace moerun::gpu
