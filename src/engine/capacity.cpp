#include "engine/capacity.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/feed_forward.h"

namespace moerun {
namespace {

// Enough tokens that reading the weights is a small part of a step, and few enough to bound scratch
// memory and the wait for a cancellation.
int max_step_tokens(DeviceKind device) {
  return device == DeviceKind::cuda ? 4096 : 512;
}

Capacity capacity_at(int context, DeviceKind device, const Demand& demand) {
  std::int64_t pages = 0;
  std::int64_t tokens = 0;
  for (const std::int64_t positions : demand.positions) {
    const std::int64_t held = std::min<std::int64_t>(positions + demand.growth, context);
    pages += ceil_div<std::int64_t>(held, kPageTokens);
    tokens += held;
  }
  const int slots = std::max(static_cast<int>(demand.positions.size()), demand.parallel);
  if (pages > kMaxContext / kPageTokens) {
    fail("{} sequences with a context of {} tokens are more than a cache holds", slots, context);
  }
  const auto step_tokens =
      std::min<std::int64_t>({demand.step_tokens, tokens, max_step_tokens(device)});
  return {.context = context,
          .slots = slots,
          .pages = static_cast<int>(pages),
          .step_tokens = std::max(static_cast<int>(step_tokens), slots)};
}

std::string what_to_try(const Device& device, const ModelDescription& model,
                        const Capacity& capacity) {
  // Recurrent state and scratch do not shrink with the context alone.
  const Capacity least{.context = 1, .slots = 1, .pages = 1, .step_tokens = 1};
  if (memory_need(device, model, least).total() <= device.free_bytes) {
    return capacity.slots > 1 ? "a shorter context, or fewer sequences at once"
                              : "a shorter context";
  }
  const Format& format = main_mlp(model.layers.back().feed_forward).gate.weight->format();
  return fmt::format("{}{}a smaller model",
                     format.encoding == Encoding::floats ? "--quantize q4, or " : "",
                     device.kind == DeviceKind::cuda ? "--device cpu, or " : "");
}

}  // namespace

Demand serving_demand(int parallel) {
  return {
      .positions = {1}, .growth = kMaxContext, .step_tokens = kMaxContext, .parallel = parallel};
}

Capacity plan_capacity(const Device& device, const ModelDescription& model, const Demand& demand) {
  const int limit = std::min(demand.context.value_or(model.max_context), kMaxContext);
  const std::int64_t longest = std::ranges::max(demand.positions);
  if (longest > limit) {
    fail("the input takes {} tokens, more than {} context of {}", longest,
         demand.context ? "the" : "the model's", limit);
  }
  int high = static_cast<int>(std::min<std::int64_t>(longest + demand.growth, limit));
  int low = demand.context ? high : static_cast<int>(longest);
  // A cache that took the last free byte would leave none for the rest of the machine.
  const std::int64_t budget = device.free_bytes - device.free_bytes / 16;
  while (low < high) {
    const int middle = high - (high - low) / 2;
    if (memory_need(device, model, capacity_at(middle, device.kind, demand)).total() <= budget) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return capacity_at(low, device.kind, demand);
}

void require_memory(const Device& device, const ModelDescription& model, const Capacity& capacity) {
  const MemoryNeed need = memory_need(device, model, capacity);
  if (need.total() <= device.free_bytes) {
    return;
  }
  fail(
      "{} does not fit in memory: it needs {} ({} of weights, {} of cache for a context of {}, "
      "{} of scratch), and {} has {} free. Try {}",
      model.name, size_text(need.total()), size_text(need.weights), size_text(need.cache),
      capacity.context, size_text(need.scratch), device.name, size_text(device.free_bytes),
      what_to_try(device, model, capacity));
}

std::string size_text(std::int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) {
    return fmt::format("{:.2f} GB", value / 1e9);
  }
  return value >= 1e6 ? fmt::format("{:.1f} MB", value / 1e6)
                      : fmt::format("{:.1f} kB", value / 1e3);
}

}  // namespace moerun
