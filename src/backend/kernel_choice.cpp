#include "backend/kernel_choice.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

#include "base/fail.h"
#include "base/parse_number.h"

namespace moerun {
namespace {

struct Defaults {
  std::string_view device_name;
  Crossovers crossovers;
  Tier lowest_tier;  // Besides `portable`, which every device has.
  Tier highest_tier;
};

// By DeviceKind.
constexpr std::array<Defaults, 4> kDefaults{{
    {"reference",
     {.vector_max_tokens = std::numeric_limits<int>::max()},
     Tier::portable,
     Tier::portable},
    {"cpu",
     {.fused_max_width = 16384,
      .fused_max_tokens = 1,
      .gather_max_tokens = 1,
      .vector_max_tokens = 1},
     Tier::portable,
     Tier::neon},
    {"cuda",
     {.fused_max_width = 16384,
      .fused_max_tokens = 3,
      .gather_max_tokens = 1,
      .vector_max_tokens = 1},
     Tier::sm80,
     Tier::sm90},
    // Estimates. Without tensor cores a band of rows costs more, so single rows win for longer.
    {"hip",
     {.fused_max_width = 16384,
      .fused_max_tokens = 8,
      .gather_max_tokens = 8,
      .vector_max_tokens = 4},
     Tier::portable,
     Tier::portable},
}};

constexpr std::array<std::string_view, 6> kTierNames{"portable", "avx2", "avx512",
                                                     "neon",     "sm80", "sm90"};
constexpr std::array<std::string_view, 4> kPathNames{"none", "fused", "grouped", "gather"};

constexpr const char* kFusedVariable = "MOERUN_FUSED_MOE";
constexpr const char* kWidthVariable = "MOERUN_FUSED_MOE_MAX_DFF";
constexpr const char* kGroupedVariable = "MOERUN_GROUPED_MOE";
constexpr const char* kTierVariable = "MOERUN_KERNEL_TIER";

const Defaults& defaults_of(DeviceKind device) {
  return kDefaults.at(static_cast<std::size_t>(device));
}

bool parse_switch(std::string_view variable, std::string_view value) {
  if (value != "0" && value != "1") {
    fail("{} must be 0 or 1, not '{}'", variable, value);
  }
  return value == "1";
}

int parse_width(std::string_view value) {
  const int width = parse_number<int>(value).value_or(-1);
  if (width < 0) {
    fail("{} must be a whole number from 0 to {}, not '{}'", kWidthVariable,
         std::numeric_limits<int>::max(), value);
  }
  return width;
}

Tier parse_tier(std::string_view value) {
  const auto* const found = std::ranges::find(kTierNames, value);
  if (found == kTierNames.end()) {
    fail("{} must be portable; avx2, avx512 or neon on a CPU; or sm80 or sm90 on a GPU, not '{}'",
         kTierVariable, value);
  }
  return static_cast<Tier>(found - kTierNames.begin());
}

Tier tier_under(Tier ceiling, Tier best, const Defaults& defaults) {
  const bool same_architecture = has_tier(best, ceiling) || has_tier(ceiling, best);
  const bool same_kind = ceiling >= defaults.lowest_tier && ceiling <= defaults.highest_tier;
  if (ceiling != Tier::portable && !(same_kind && same_architecture)) {
    fail("{}={} is not a tier of this {} device, whose highest is {}", kTierVariable,
         tier_name(ceiling), defaults.device_name, tier_name(best));
  }
  return std::min(best, ceiling);
}

// Empty if the step is fused.
std::string_view why_not_fused(const KernelPolicy& policy, int expert_width, int tokens) {
  const bool goes_longer = policy.fuses_narrow_longer && expert_width <= kNarrowExpert;
  if (tokens - (goes_longer ? 1 : 0) > policy.fused_max_tokens) {
    return "too many tokens to fuse";
  }
  if (!policy.fused) {
    return "MOERUN_FUSED_MOE=0";
  }
  if (expert_width <= policy.fused_max_width) {
    return "";
  }
  return policy.width_overridden ? "the experts are wider than MOERUN_FUSED_MOE_MAX_DFF"
                                 : "the experts are wider than fused_max_width";
}

}  // namespace

std::string_view device_kind_name(DeviceKind device) {
  return defaults_of(device).device_name;
}

bool has_tier(Tier best, Tier tier) {
  return best == Tier::neon ? tier == best || tier == Tier::portable : tier <= best;
}

std::string_view tier_name(Tier tier) {
  return kTierNames.at(static_cast<std::size_t>(tier));
}

std::string_view path_name(MoePath path) {
  return kPathNames.at(static_cast<std::size_t>(path));
}

std::string_view path_name(ProductPath path) {
  return path == ProductPath::vector ? "vector" : "tiled";
}

void KernelOverrides::set(std::string_view variable, std::string_view value) {
  if (variable == kFusedVariable) {
    fused = parse_switch(variable, value);
  } else if (variable == kGroupedVariable) {
    grouped = parse_switch(variable, value);
  } else if (variable == kWidthVariable) {
    fused_max_width = parse_width(value);
  } else if (variable == kTierVariable) {
    tier = parse_tier(value);
  } else {
    fail("unknown variable '{}': kernels are chosen by {}, {}, {} and {}", variable, kFusedVariable,
         kWidthVariable, kGroupedVariable, kTierVariable);
  }
}

KernelOverrides overrides_from_environment() {
  KernelOverrides overrides;
  for (const char* variable : {kFusedVariable, kWidthVariable, kGroupedVariable, kTierVariable}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') {
      overrides.set(variable, value);
    }
  }
  return overrides;
}

KernelPolicy make_policy(DeviceKind device, Tier best_tier, const KernelOverrides& overrides,
                         const std::optional<Crossovers>& tuned) {
  const Defaults& defaults = defaults_of(device);
  if (device == DeviceKind::reference) {
    return {defaults.crossovers};
  }
  KernelPolicy policy{tuned.value_or(defaults.crossovers)};
  policy.device = device;
  policy.tier = overrides.tier ? tier_under(*overrides.tier, best_tier, defaults) : best_tier;
  policy.fused = overrides.fused.value_or(true);
  policy.grouped = overrides.grouped.value_or(true);
  policy.tuned = tuned.has_value();
  policy.fuses_narrow_longer = device == DeviceKind::cuda && !tuned;
  policy.width_overridden = overrides.fused_max_width.has_value();
  policy.fused_max_width = overrides.fused_max_width.value_or(policy.fused_max_width);
  return policy;
}

std::string_view crossover_source(const KernelPolicy& policy, const CrossoverField& field) {
  if (field.value == &Crossovers::fused_max_width && policy.width_overridden) {
    return kWidthVariable;
  }
  return policy.tuned ? "tuned" : "default";
}

MoeChoice choose_moe_path(const KernelPolicy& policy, int expert_width, int tokens) {
  if (policy.device == DeviceKind::reference) {
    return {MoePath::gather, "the reference has no other path"};
  }
  const std::string_view reason = why_not_fused(policy, expert_width, tokens);
  if (reason.empty()) {
    return {MoePath::fused, "few tokens, and experts within the width that is fused"};
  }
  if (tokens <= policy.gather_max_tokens) {
    return {MoePath::gather, reason};
  }
  return policy.grouped ? MoeChoice{MoePath::grouped, reason}
                        : MoeChoice{MoePath::gather, "MOERUN_GROUPED_MOE=0"};
}

ProductPath choose_product_path(const KernelPolicy& policy, int tokens) {
  return tokens <= policy.vector_max_tokens ? ProductPath::vector : ProductPath::tiled;
}

}  // namespace moerun
