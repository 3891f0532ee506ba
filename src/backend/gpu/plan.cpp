// What a model would take of some cards, and which kernels it would launch. None of it needs a GPU.
#include <fmt/format.h>

#include "backend/gpu/gpu.h"
#include "backend/gpu/stage_model.h"

namespace moerun::gpu {

MemoryNeed memory_need(const Card& card, const ModelDescription& model, const Capacity& capacity,
                       int stage) {
  // Kernel code, graphs and the staging area for weights, which no arena counts.
  constexpr std::int64_t kRuntimeBytes = 192 << 20;
  MemoryNeed need = stage_need(card, model, capacity, stage).memory;
  need.scratch += kRuntimeBytes;
  return need;
}

std::vector<std::string> list_kernels(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy,
                                      int sequences, int tokens_of_each) {
  constexpr int kListedDepth = 1024;  // Enough for attention to be split, as it mostly is.
  Capacity roomy = capacity;
  roomy.slots = sequences;
  roomy.step_tokens = sequences * tokens_of_each;
  const std::vector<TokenId> tokens(tokens_of_each);
  const std::vector<StepSequence> step(sequences,
                                       {0, kListedDepth, tokens, {}, StepOutput::sample});
  std::vector<std::string> lines;
  bool is_factor_pending = false;
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    Arena counter;
    const StageModel placed(model, capacity, stage, counter, counter, nullptr);
    StepLister lister(placed.tables().attention_kinds, device.cards.at(stage).multiprocessors,
                      roomy);
    std::vector<std::uint8_t> lists(lister.most_bytes());
    const Pass pass = placed.rehearse({{},
                                       {device.cards.at(stage), policy.tier},
                                       policy,
                                       lister.write(step, 0, lists.data(), lists.data()),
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
