#include "engine/capacity.h"

#include <algorithm>

#include "base/fail.h"
#include "base/size_text.h"
#include "engine/placement.h"
#include "engine/sequence_cache.h"
#include "model/facts.h"

namespace moerun {
namespace {

// Enough tokens that reading the weights is a small part of a step, and few enough to bound scratch
// memory and the wait for a cancellation. With experts on the host, a step must outlast the link.
constexpr int kHostStepTokens = 512;
constexpr int kGpuStepTokens = 4096;
constexpr int kLongStepTokens = 8192;

// Beside the weights. Long steps fill the experts' bands better, which gains about 3%.
constexpr std::int64_t kRoomForLongSteps = 32'000'000'000;

// The most of a card that a longer context takes from the experts, unless the user asks.
constexpr std::int64_t kLongContextBytes = 2'800'000'000;

// What every capacity that a plan tries starts from.
Capacity outline_of(const MemoryBudget& budget, const Demand& demand) {
  Capacity outline{.context = 1, .pages = 1, .step_tokens = kHostStepTokens};
  outline.cache_type = demand.cache_type;
  if (is_gpu(budget.device().kind)) {
    const bool is_roomy = budget.total() - weight_bytes(budget.model()) >= kRoomForLongSteps;
    // Twice that gains under 2% more: worth it where nobody waits, and one ring must hold a step.
    const bool is_alone = demand.parallel == 0 && demand.positions.size() <= 1;
    const int factor = is_alone && has_routed_experts(budget.model()) ? 2 : 1;
    outline.step_tokens = is_roomy ? factor * kLongStepTokens : kGpuStepTokens;
    outline.stages = split_over_cards(budget);
  }
  return outline;
}

Capacity pool_of(Capacity outline, int context, int slots, int pages) {
  outline.context = context;
  outline.slots = slots;
  outline.pages = pages;
  outline.step_tokens = std::max(std::min(outline.step_tokens, pages * kPageTokens), slots);
  return outline;
}

// Sizes a pool that sequences and cached prefixes share: first the slots, then the context, and
// then further pages.
class PoolPlanner {
 public:
  PoolPlanner(const MemoryBudget& budget, Capacity outline, int parallel)
      : budget_(budget), outline_(std::move(outline)), parallel_(parallel) {
    const std::int64_t least = bytes(capacity(1, 1));
    // Cached prefixes fill any pool in time, and a host has other programs to run.
    room_ = std::max<std::int64_t>(budget.total() - least, 0) / (is_host() ? 2 : 1);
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

  [[nodiscard]] bool is_host() const { return budget_.is_host(); }

  [[nodiscard]] Capacity capacity(int context, int pages) const {
    return pool_of(outline_, context, slots_, pages);
  }

  [[nodiscard]] std::int64_t bytes(const Capacity& capacity) const {
    return budget_.bytes(capacity);
  }

  // A whole context for each sequence, and one more that is cached.
  [[nodiscard]] int useful_pages(int context) const {
    return static_cast<int>(std::min<std::int64_t>(
        (std::int64_t{parallel_} + 1) * pages_for(context), kMaxContext / kPageTokens));
  }

  // The states of a recurrent model could leave no room for a context: they get a third at most.
  [[nodiscard]] int running_slots() const {
    const std::int64_t limit = most_bytes_ - room_ + room_ / 3;
    return largest_that([&](int slots) { return bytes(pool_of(outline_, 1, slots, 1)) <= limit; },
                        1, parallel_);
  }

  // A turn of a conversation leaves up to three snapshots. They get an eighth of the room at most,
  // and on a host no more than half of what the pool may take.
  [[nodiscard]] int spare_slots(int context) const {
    Capacity tried = capacity(context, useful_pages(context));
    if (!needs_snapshots(budget_.model(), tried)) {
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

  const MemoryBudget& budget_;
  Capacity outline_;
  int parallel_;
  int slots_ = 1;
  std::int64_t room_ = 0;  // For the cache, past the least that could run.
  std::int64_t most_bytes_ = 0;
};

Capacity capacity_at(int context, Capacity outline, const Demand& demand) {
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
  outline.step_tokens =
      static_cast<int>(std::min<std::int64_t>({demand.step_tokens, tokens, outline.step_tokens}));
  return pool_of(std::move(outline), context, slots, static_cast<int>(pages));
}

// The contexts that would meet a demand.
struct ContextRange {
  int low;
  int high;
};

Capacity plan_resident(const MemoryBudget& budget, const Capacity& outline, const Demand& demand,
                       ContextRange contexts) {
  if (demand.parallel > 0) {
    return PoolPlanner(budget, outline, demand.parallel).plan(contexts.low, contexts.high);
  }
  const auto fits = [&](int context) { return budget.fits(capacity_at(context, outline, demand)); };
  return capacity_at(largest_that(fits, contexts.low, contexts.high), outline, demand);
}

// Each sequence's rings hold a window and a whole step. So a model with windows gives up long steps
// and further sequences for an agent's context, as does one that has no experts to move instead.
Capacity plan_resident(const MemoryBudget& budget, Demand demand, ContextRange contexts) {
  const bool has_windows = std::ranges::any_of(
      budget.model().operations(), [](const Operation* own) { return cache_need(*own).reach > 0; });
  const bool economizes = !budget.is_host() && (has_windows || !has_routed_experts(budget.model()));
  Capacity outline = outline_of(budget, demand);
  Capacity best = plan_resident(budget, outline, demand, contexts);
  const auto context_of = [&](const Capacity& plan) {
    return budget.fits(plan) ? plan.context : 0;
  };
  while (economizes && context_of(best) < std::min(kAgentContext, contexts.high) &&
         (outline.step_tokens > kHostStepTokens || demand.parallel > 1)) {
    outline.step_tokens = std::max(outline.step_tokens / 2, kHostStepTokens);
    demand.parallel = ceil_div(demand.parallel, 2);
    Capacity tried = plan_resident(budget, outline, demand, contexts);
    if (context_of(tried) > context_of(best)) {
      best = std::move(tried);
    }
  }
  return best;
}

// Every byte that the cache or the scratch takes is one less for experts, so a pool has just one
// context, and cached prefixes make way by moving to the host.
Capacity plan_offloaded(const MemoryBudget& budget, const Demand& demand, ContextRange contexts) {
  Capacity outline = outline_of(budget, demand);
  for (StagePlan& stage : outline.stages) {
    stage.berths = 0;
  }
  int slots = 1;
  const auto capacity_for = [&](int context) {
    return demand.parallel > 0 ? pool_of(outline, context, slots, pages_for(context))
                               : capacity_at(context, outline, demand);
  };
  Capacity tried = pool_of(outline, 1, 1, 1);
  tried.step_tokens = 1;
  const std::int64_t least = budget.bytes(tried);
  const std::int64_t room = budget.total() - least;

  // Steps take up to half of the room, but leave the least context its own.
  const auto is_too_long = [&] {
    tried.step_tokens = outline.step_tokens;
    return budget.bytes(tried) > least + room / 2 ||
           budget.bytes(capacity_for(contexts.low)) > budget.total();
  };
  for (outline.step_tokens = kLongStepTokens; outline.step_tokens > kPageTokens && is_too_long();) {
    outline.step_tokens /= 2;
  }
  const std::int64_t with_steps = budget.bytes(tried);

  // An agent's context takes up to two thirds of the rest, and a longer one a quarter of the room.
  const auto longest_in = [&](std::int64_t bytes, int most) {
    return largest_that(
        [&](int context) { return budget.bytes(capacity_for(context)) <= with_steps + bytes; },
        contexts.low, std::max(most, contexts.low));
  };
  const int context = std::max(
      longest_in((budget.total() - with_steps) / 3 * 2, std::min(kAgentContext, contexts.high)),
      longest_in(std::min(room / 4, kLongContextBytes), contexts.high));

  // Further sequences and their snapshots take up to a twelfth.
  if (demand.parallel > 0) {
    constexpr int kLeastSpares = 2;
    const int spares = needs_snapshots(budget.model(), capacity_for(context)) ? kLeastSpares : 0;
    const std::int64_t limit = budget.bytes(capacity_for(context)) + room / 12;
    const auto fits_in = [&](std::int64_t bytes) {
      return [&, bytes](int count) {
        slots = count;
        return budget.bytes(capacity_for(context)) <= bytes;
      };
    };
    const int fewest = largest_that(fits_in(budget.total()), 1, 1 + spares);
    slots = largest_that(fits_in(std::min(limit, budget.total())), fewest,
                         std::max(fewest, demand.parallel * (1 + spares)));
  }
  Capacity capacity = capacity_for(context);
  place_experts(budget, capacity);
  return capacity;
}

Capacity plan_within(const MemoryBudget& budget, const Demand& demand, ContextRange contexts) {
  Capacity resident = plan_resident(budget, demand, contexts);
  const bool fits = budget.fits(resident);
  const bool suffices = fits && resident.context >= std::min(kAgentContext, contexts.high);
  if (suffices || budget.is_host() || !has_routed_experts(budget.model())) {
    return resident;
  }
  Capacity offloaded = plan_offloaded(budget, demand, contexts);
  const bool is_better = budget.fits(offloaded) && offloaded.context > resident.context;
  return fits && !is_better ? resident : offloaded;
}

std::string what_to_try(const MemoryBudget& budget, const Capacity& capacity) {
  // Recurrent state and scratch do not shrink with the context alone.
  Capacity least = pool_of(capacity, 1, 1, 1);
  least.step_tokens = 1;
  if (budget.fits(least)) {
    return capacity.slots > 1 ? "a shorter context, or fewer sequences at once"
                              : "a shorter context";
  }
  const bool has_floats = main_mlp(budget.model()).up.weight->format().encoding == Encoding::floats;
  const bool may_use_cpu = is_gpu(budget.device().kind) &&
                           weight_bytes(budget.model()) < budget.device().host_free_bytes;
  return fmt::format("{}{}a smaller model", has_floats ? "--quantize q4m, or " : "",
                     may_use_cpu ? "--device cpu, or " : "");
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
  // A model that leaves no useful context with the wide margin gets the tight one.
  constexpr int kUsefulContext = 4096;
  const MemoryBudget budget(device, model, Margin::wide);
  Capacity capacity = plan_within(budget, demand, {low, high});
  if (!budget.is_host() &&
      (!budget.fits(capacity) || capacity.context < std::min(kUsefulContext, high))) {
    capacity = plan_within({device, model, Margin::tight}, demand, {low, high});
  }
  if (!budget.is_host() && demand.parallel > 0) {
    allow_host_prefixes(budget, capacity);
  }
  return capacity;
}

bool fits_in_memory(const Device& device, const ModelDescription& model, const Capacity& capacity) {
  return MemoryBudget(device, model, Margin::none).fits(capacity);
}

void require_memory(const Device& device, const ModelDescription& model, const Capacity& capacity) {
  const MemoryBudget budget(device, model, Margin::none);
  if (budget.fits(capacity)) {
    return;
  }
  const MemoryNeed need = memory_need(device, model, capacity);
  const std::string on_host =
      need.host == 0 ? ""
                     : fmt::format("; its experts need {} of host memory, which has {} free",
                                   size_text(need.host), size_text(budget.host_room()));
  fail(
      "{} does not fit in memory: it needs {} ({} of weights, {} of cache for a context of {}, "
      "{} of scratch), and {} has {} free{}. Try {}",
      model.name, size_text(need.total()), size_text(need.weights), size_text(need.cache),
      capacity.context, size_text(need.scratch), device.name, size_text(budget.total()), on_host,
      what_to_try(budget, capacity));
}

}  // namespace moerun
