#include "engine/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "base/size_text.h"
#include "model/facts.h"

namespace moerun {
namespace {

// Pinned memory cannot be taken back by the system. This much leaves a machine of 64 GB usable.
constexpr std::int64_t kComfortableHostBytes = 53'000'000'000;

// The most that cached prefixes take of the host, and their share of what the experts leave.
constexpr std::int64_t kMostPrefixBytes = std::int64_t{16} << 30;
constexpr int kPrefixShare = 4;

std::vector<const RoutedExperts*> routed_in(const ModelDescription& model, BlockRange range) {
  std::vector<const RoutedExperts*> routed;
  for (int block = range.first; block < range.end; ++block) {
    for (const Branch& branch : model.blocks[block].branches) {
      if (const auto* experts = std::get_if<RoutedExperts>(&branch.operation)) {
        routed.push_back(experts);
      }
    }
  }
  return routed;
}

std::int64_t expert_bytes(const ModelDescription& model) {
  std::int64_t bytes = 0;
  for (const RoutedExperts* routed : routed_in(model, {0, static_cast<int>(model.blocks.size())})) {
    bytes += one_expert_bytes(routed->experts) * routed->count();
  }
  return bytes;
}

std::int64_t block_bytes(const Block& block) {
  std::int64_t bytes = 0;
  for (const Branch& branch : block.branches) {
    for (const NamedWeights& named : facts_of(branch.operation).weights) {
      bytes += named.linear->weight->bytes();
    }
  }
  return bytes;
}

void place_stage(const MemoryBudget& budget, Capacity& capacity, int stage) {
  StagePlan& plan = capacity.stages[stage];
  const std::vector<const RoutedExperts*> routed = routed_in(budget.model(), plan.blocks);
  if (routed.empty()) {
    plan.berths.reset();
    return;
  }
  const int layers = static_cast<int>(routed.size());
  const int experts = routed.front()->count();
  const auto need_with = [&](int whole_layers, int berths) {
    plan.whole_layers = whole_layers;
    plan.berths = berths;
    return stage_need(budget.device(), budget.model(), capacity, stage);
  };
  const auto fits = [&](int whole_layers, int berths) {
    return need_with(whole_layers, berths).total() <= budget.room(stage);
  };
  if (fits(layers, 0)) {
    plan = {plan.blocks};
    return;
  }
  const auto most_whole = [&](int berths) {
    return largest_that([&](int whole) { return fits(whole, berths); }, 0, layers - 1);
  };
  const auto most_berths = [&](int whole) {
    return largest_that([&](int berths) { return fits(whole, berths); }, 0, experts - 1);
  };
  const auto fewest_whole = [&](std::int64_t host_bytes) {
    const double share =
        static_cast<double>(budget.room(stage)) / static_cast<double>(budget.total());
    const auto is_over = [&](int whole) {
      return static_cast<double>(need_with(whole, 0).host) >
             share * static_cast<double>(host_bytes);
    };
    return is_over(0) ? largest_that(is_over, 0, layers) + 1 : 0;
  };
  // A whole layer needs neither the host's memory nor the cache's kernels, but hits less for its
  // room. So layers are made whole only while three quarters of the others' experts still have
  // berths; for comfort while a third of the berths are left; and at need to the last.
  const int whole =
      std::max({most_whole(experts - experts / 4),
                std::min(fewest_whole(kComfortableHostBytes), most_whole(most_berths(0) / 3)),
                std::min(fewest_whole(budget.host_room()), most_whole(0))});
  need_with(whole, most_berths(whole));
}

}  // namespace

std::vector<StagePlan> split_over_cards(const MemoryBudget& budget) {
  const ModelDescription& model = budget.model();
  const int cards = static_cast<int>(budget.device().cards.size());
  const int blocks = static_cast<int>(model.blocks.size());
  if (cards > model.layers()) {
    fail("{} has {} layers, too few for {} cards", model.name, model.layers(), cards);
  }
  std::vector<double> before{static_cast<double>(model.embedding->bytes())};  // Each block.
  for (const Block& block : model.blocks) {
    before.push_back(before.back() + static_cast<double>(block_bytes(block)));
  }
  const double all =
      before.back() + static_cast<double>(model.head.weight->bytes() + draft_head_bytes(model));
  std::vector<StagePlan> stages;
  double wanted = 0;
  for (int first = 0, stage = 0; stage < cards; ++stage) {
    wanted += all * static_cast<double>(budget.room(stage)) / static_cast<double>(budget.total());
    const int layers_after = cards - 1 - stage;
    int end = blocks;
    for (int cut = first + 1; layers_after > 0 && cut < blocks; ++cut) {
      const int layer = model.blocks[cut].layer;
      if (layer != model.blocks[cut - 1].layer && model.layers() - layer >= layers_after &&
          (end == blocks || std::abs(before[cut] - wanted) < std::abs(before[end] - wanted))) {
        end = cut;
      }
    }
    stages.push_back({{std::exchange(first, end), end}});
  }
  return stages;
}

bool has_routed_experts(const ModelDescription& model) {
  return !routed_in(model, {0, static_cast<int>(model.blocks.size())}).empty();
}

void place_experts(const MemoryBudget& budget, Capacity& capacity) {
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    place_stage(budget, capacity, stage);
  }
}

void allow_host_prefixes(const MemoryBudget& budget, Capacity& capacity) {
  constexpr std::int64_t kMostSnapshots = 64;
  constexpr std::int64_t kMostContexts = 16;
  const MemoryNeed need = memory_need(budget.device(), budget.model(), capacity);
  std::int64_t bytes = std::clamp<std::int64_t>((budget.host_room() - need.host) / kPrefixShare, 0,
                                                kMostPrefixBytes);
  if (need.slot > 0) {
    capacity.host_slots = static_cast<int>(std::min(bytes / 3 / need.slot, kMostSnapshots));
    bytes -= capacity.host_slots * need.slot;
  }
  const std::int64_t useful = kMostContexts * ceil_div(capacity.context, kPageTokens);
  capacity.host_pages =
      static_cast<int>(std::min(bytes / std::max<std::int64_t>(need.page, 1), useful));
}

double share_on_cards(const ModelDescription& model, const Capacity& capacity) {
  double on_host = 0;
  for (const StagePlan& plan : capacity.stages) {
    int layer = 0;
    for (const RoutedExperts* routed : routed_in(model, plan.blocks)) {
      if (layer++ >= plan.whole_layers && plan.berths) {
        on_host += static_cast<double>(one_expert_bytes(routed->experts)) *
                   std::max(routed->count() - *plan.berths, 0);
      }
    }
  }
  return on_host == 0 ? 1 : 1 - on_host / static_cast<double>(expert_bytes(model));
}

std::int64_t host_prefix_bytes(const MemoryNeed& need, const Capacity& capacity) {
  return capacity.host_pages * need.page + capacity.host_slots * need.slot;
}

std::string placement_text(const Device& device, const ModelDescription& model,
                           const Capacity& capacity) {
  const std::int64_t experts = expert_bytes(model);
  const MemoryNeed need = memory_need(device, model, capacity);
  std::string text = fmt::format("{} of dense weights, a context of {}",
                                 size_text(weight_bytes(model) - experts), capacity.context);
  if (capacity.has_experts_on_host()) {
    text += fmt::format(", and at least {:.0f}% of {} of experts",
                        std::floor(100 * share_on_cards(model, capacity)), size_text(experts));
  } else if (experts > 0) {
    text += fmt::format(", and all {} of experts", size_text(experts));
  }
  text += capacity.stage_count() > 1 ? " on the cards" : " on the card";
  std::vector<std::string> on_host;
  if (need.host > 0) {
    on_host.push_back(size_text(need.host) + " of experts");
  }
  if (const std::int64_t bytes = host_prefix_bytes(need, capacity); bytes > 0) {
    on_host.push_back(fmt::format("up to {} of cached prefixes", size_text(bytes)));
  }
  return on_host.empty() ? text
                         : fmt::format("{}; {} in host memory", text, fmt::join(on_host, " and "));
}

}  // namespace moerun
