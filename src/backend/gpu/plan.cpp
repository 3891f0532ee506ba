// What a model would take of some cards, and which kernels it would launch. None of it needs a GPU.
#include <fmt/format.h>

#include <numeric>

#include "backend/gpu/gpu.h"
#include "backend/gpu/stage_model.h"

namespace moerun::gpu {

MemoryNeed memory_need(const Device& device, const ModelDescription& model,
                       const Capacity& capacity) {
  // Kernel code, graphs and the staging area for weights, which no arena counts.
  constexpr std::int64_t kRuntimeBytes = 256 << 20;
  MemoryNeed need;
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    const MemoryNeed own = stage_need(device.cards.at(stage), model, capacity, stage);
    need.weights += own.weights;
    need.cache += own.cache;
    need.scratch += own.scratch + kRuntimeBytes;
  }
  return need;
}

std::vector<std::string> list_kernels(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy,
                                      int sequences, int tokens_of_each) {
  Capacity roomy = capacity;
  roomy.slots = sequences;
  roomy.step_tokens = sequences * tokens_of_each;
  const std::vector<TokenId> tokens(tokens_of_each);
  const std::vector<StepSequence> step(sequences, {0, 0, tokens, {}, StepOutput::sample});
  std::vector<std::uint8_t> lists(most_list_bytes(roomy));
  std::vector<std::string> lines;
  bool is_factor_pending = false;
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    Arena counter;
    const StageModel placed(model, capacity, stage, counter, counter, nullptr);
    const Pass pass = placed.rehearse({nullptr,
                                       {device.cards.at(stage), policy.tier},
                                       policy,
                                       write_lists(step, lists.data(), lists.data()),
                                       {},
                                       is_factor_pending});
    is_factor_pending = pass.is_factor_pending();
    for (const auto& kernels : std::span(pass.notes()).subspan(1)) {
      lines.push_back(fmt::format("{}", fmt::join(kernels, ", ")));
    }
  }
  return lines;
}

}  // namespace moerun::gpu
