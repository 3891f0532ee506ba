#include "engine/capacity.h"

#include <algorithm>

#include "base/fail.h"
#include "base/size_text.h"
#include "engine/sequence_cache.h"
#include "model/facts.h"

namespace moerun {
namespace {

// Enough tokens that reading the weights is a small part of a step, and few enough to bound scratch
// memory and the wait for a cancellation.
int max_step_tokens(DeviceKind device) {
  return is_gpu(device) ? 4096 : 512;
}

// A cache that took the last free byte would leave none for the rest of the machine.
std::int64_t budget_of(const Device& device) {
  return device.free_bytes - device.free_bytes / 16;
}

// The largest number in the range that fits, or else `low`. If one fits, so do the smaller.
template <class Fits>
int largest_that(const Fits& fits, int low, int high) {
  while (low < high) {
    const int middle = high - (high - low) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Sizes a pool that sequences and cached prefixes share: first the slots, then the context, and
// then further pages.
class PoolPlanner {
 public:
  PoolPlanner(const Device& device, const ModelDescription& model, int parallel)
      : device_(device), model_(model), parallel_(parallel) {
    const std::int64_t least = bytes(capacity(1, 1));
    // Cached prefixes fill any pool in time, and a host has other programs to run.
    room_ = std::max<std::int64_t>(budget_of(device) - least, 0) / (is_host() ? 2 : 1);
    most_bytes_ = least + room_;
  }

  Capacity plan(int least_context, int most_context) {
    slots_ = running_slots();
    slots_ += spare_slots(most_context);
    const int context = largest_that(
        [&](int tried) { return bytes(capacity(tried, pages_for(tried))) <= most_bytes_; },
        least_context, most_context);
    if (is_host()) {
      most_bytes_ = std::min(most_bytes_, most_bytes_ - room_ + kHostPoolBytes);
    }
    const int pages =
        largest_that([&](int tried) { return bytes(capacity(context, tried)) <= most_bytes_; },
                     pages_for(context), useful_pages(context));
    return capacity(context, pages);
  }

 private:
  // On a host, a pool is larger than this only to hold one whole context.
  static constexpr std::int64_t kHostPoolBytes = std::int64_t{2} << 30;

  [[nodiscard]] bool is_host() const { return !is_gpu(device_.kind); }

  [[nodiscard]] Capacity capacity(int context, int pages) const {
    const int step_tokens = std::min(max_step_tokens(device_.kind), pages * kPageTokens);
    return {context, slots_, pages, std::max(step_tokens, slots_)};
  }

  [[nodiscard]] std::int64_t bytes(const Capacity& capacity) const {
    return memory_need(device_, model_, capacity).total();
  }

  // A whole context for each sequence, and one more that is cached.
  [[nodiscard]] int useful_pages(int context) const {
    return static_cast<int>(std::min<std::int64_t>(
        (std::int64_t{parallel_} + 1) * pages_for(context), kMaxContext / kPageTokens));
  }

  // The states of a recurrent model could leave no room for a context: they get a third at most.
  [[nodiscard]] int running_slots() const {
    const std::int64_t limit = most_bytes_ - room_ + room_ / 3;
    return largest_that([&](int slots) { return bytes({1, slots, 1, slots}) <= limit; }, 1,
                        parallel_);
  }

  // A turn of a conversation leaves up to three snapshots. They get an eighth of the room at most,
  // and on a host no more than half of what the pool may take.
  [[nodiscard]] int spare_slots(int context) const {
    Capacity tried = capacity(context, useful_pages(context));
    if (!needs_snapshots(model_, tried)) {
      return 0;
    }
    const std::int64_t share = is_host() ? std::min(room_ / 8, kHostPoolBytes / 2) : room_ / 8;
    const std::int64_t limit = bytes(tried) + share;
    const auto fits = [&](int spare) {
      tried.slots = slots_ + spare;
      return bytes(tried) <= limit;
    };
    return largest_that(fits, 2, 4 * (slots_ + 1));
  }

  const Device& device_;
  const ModelDescription& model_;
  int parallel_;
  int slots_ = 1;
  std::int64_t room_ = 0;  // For the cache, past the least that could run.
  std::int64_t most_bytes_ = 0;
};

Capacity capacity_at(int context, DeviceKind device, const Demand& demand) {
  std::int64_t pages = 0;
  std::int64_t tokens = 0;
  for (const std::int64_t positions : demand.positions) {
    const std::int64_t held = std::min<std::int64_t>(positions + demand.growth, context);
    pages += ceil_div<std::int64_t>(held, kPageTokens);
    tokens += held;
  }
  const int slots = static_cast<int>(demand.positions.size());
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
  const Format& format = main_mlp(model).gate.weight->format();
  return fmt::format("{}{}a smaller model",
                     format.encoding == Encoding::floats ? "--quantize q4m, or " : "",
                     is_gpu(device.kind) ? "--device cpu, or " : "");
}

}  // namespace

Demand serving_demand(int parallel) {
  return {.positions = {1}, .growth = kMaxContext, .parallel = parallel};
}

Capacity plan_capacity(const Device& device, const ModelDescription& model, const Demand& demand) {
  const int limit = std::min(demand.context.value_or(model.max_context), kMaxContext);
  const std::int64_t longest = std::ranges::max(demand.positions);
  if (longest > limit) {
    fail("the input takes {} tokens, more than {} context of {}", longest,
         demand.context ? "the" : "the model's", limit);
  }
  const int high = static_cast<int>(std::min<std::int64_t>(longest + demand.growth, limit));
  const int low = demand.context ? high : static_cast<int>(longest);
  if (demand.parallel > 0) {
    return PoolPlanner(device, model, demand.parallel).plan(low, high);
  }
  const auto fits = [&](int context) {
    const Capacity capacity = capacity_at(context, device.kind, demand);
    return memory_need(device, model, capacity).total() <= budget_of(device);
  };
  return capacity_at(largest_that(fits, low, high), device.kind, demand);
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

}  // namespace moerun
