// The kernel choice and the cache layout, which need no device.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "backend/cache_layout.h"
#include "backend/gpu/features.h"
#include "backend/kernel_choice.h"
#include "base/error.h"

namespace moerun {
namespace {

constexpr int kWidth = 768;

KernelPolicy policy_with(DeviceKind device, std::string_view variable = "",
                         std::string_view value = "") {
  KernelOverrides overrides;
  if (!variable.empty()) {
    overrides.set(variable, value);
  }
  const Tier gpu_tier = device == DeviceKind::cuda ? Tier::sm90 : Tier::portable;
  return make_policy(device, is_gpu(device) ? gpu_tier : Tier::avx2, overrides);
}

MoePath path_of(const KernelPolicy& policy, int tokens, int width = kWidth) {
  return choose_moe_path(policy, width, tokens).path;
}

TEST(KernelChoice, DefaultsFuseOneTokenAndGroupAPrompt) {
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda}) {
    const KernelPolicy policy = policy_with(device);
    for (const int width : {512, 2880, 14336}) {
      EXPECT_EQ(path_of(policy, 1, width), MoePath::fused);
      EXPECT_EQ(path_of(policy, 512, width), MoePath::grouped);
    }
    EXPECT_EQ(path_of(policy, policy.fused_max_tokens), MoePath::fused);
    EXPECT_EQ(path_of(policy, policy.fused_max_tokens + 1, kNarrowExpert + 1), MoePath::grouped);
    EXPECT_EQ(path_of(policy, policy.fused_max_tokens + 1, kNarrowExpert),
              device == DeviceKind::cuda ? MoePath::fused : MoePath::grouped);
    EXPECT_EQ(path_of(policy, policy.fused_max_tokens + 2, kNarrowExpert), MoePath::grouped);
    EXPECT_EQ(choose_product_path(policy, policy.vector_max_tokens), ProductPath::vector);
    EXPECT_EQ(choose_product_path(policy, policy.vector_max_tokens + 1), ProductPath::tiled);
  }
}

TEST(KernelChoice, TheReferenceAlwaysGathers) {
  const KernelPolicy policy = policy_with(DeviceKind::reference, "MOERUN_FUSED_MOE", "1");
  for (const int tokens : {1, 2, 4096}) {
    EXPECT_EQ(path_of(policy, tokens), MoePath::gather);
  }
  EXPECT_EQ(policy_with(DeviceKind::reference, "MOERUN_KERNEL_TIER", "sm80").tier, Tier::portable);
}

TEST(KernelChoice, AStepThatMayNotFuseGathersOneTokenAndGroupsMore) {
  KernelPolicy policy = policy_with(DeviceKind::cuda, "MOERUN_FUSED_MOE", "0");
  policy.fused_max_tokens = 8;
  EXPECT_EQ(path_of(policy, 1), MoePath::gather);
  EXPECT_EQ(choose_moe_path(policy, kWidth, 1).reason, "MOERUN_FUSED_MOE=0");
  EXPECT_EQ(path_of(policy, 2), MoePath::grouped);
  policy.grouped = false;
  EXPECT_EQ(path_of(policy, 2), MoePath::gather);
}

TEST(KernelChoice, WithoutGroupingAPromptGathers) {
  const KernelPolicy policy = policy_with(DeviceKind::cuda, "MOERUN_GROUPED_MOE", "0");
  EXPECT_EQ(path_of(policy, 1), MoePath::fused);
  EXPECT_EQ(path_of(policy, 512), MoePath::gather);
  EXPECT_EQ(choose_moe_path(policy, kWidth, 512).reason, "MOERUN_GROUPED_MOE=0");
}

TEST(KernelChoice, TheWidthVariableBeatsTheDefaultBothWays) {
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda}) {
    const KernelPolicy narrow = policy_with(device, "MOERUN_FUSED_MOE_MAX_DFF", "768");
    EXPECT_EQ(path_of(narrow, 1, 768), MoePath::fused);
    EXPECT_EQ(path_of(narrow, 1, 769), MoePath::gather);
    EXPECT_EQ(path_of(policy_with(device), 1, 1'000'000), MoePath::gather);
    const KernelPolicy wide = policy_with(device, "MOERUN_FUSED_MOE_MAX_DFF", "1000000");
    EXPECT_EQ(path_of(wide, 1, 1'000'000), MoePath::fused);
  }
}

TEST(KernelChoice, TheTierVariableIsACeiling) {
  EXPECT_EQ(policy_with(DeviceKind::cuda).tier, Tier::sm90);
  EXPECT_EQ(policy_with(DeviceKind::cuda, "MOERUN_KERNEL_TIER", "sm80").tier, Tier::sm80);
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda, DeviceKind::hip}) {
    EXPECT_EQ(policy_with(device, "MOERUN_KERNEL_TIER", "portable").tier, Tier::portable);
  }
  KernelOverrides overrides;
  overrides.tier = Tier::sm90;
  EXPECT_EQ(make_policy(DeviceKind::cuda, Tier::sm80, overrides).tier, Tier::sm80);
  EXPECT_EQ(policy_with(DeviceKind::cpu, "MOERUN_KERNEL_TIER", "avx512").tier, Tier::avx2);
}

TEST(KernelChoice, ArmSharesOnlyThePortableTier) {
  const auto tier_under = [](std::optional<Tier> ceiling) {
    KernelOverrides overrides;
    overrides.tier = ceiling;
    return make_policy(DeviceKind::cpu, Tier::neon, overrides).tier;
  };
  EXPECT_EQ(tier_under(std::nullopt), Tier::neon);
  EXPECT_EQ(tier_under(Tier::portable), Tier::portable);
  EXPECT_THROW(tier_under(Tier::avx2), Error);
}

TEST(KernelChoice, AnRtx50RunsBulkCopiesOnlyFromCodeLaterThanHoppers) {
  EXPECT_FALSE(gpu::runs_bulk_copies(12, 90));
  EXPECT_TRUE(gpu::runs_bulk_copies(12, 120));
  EXPECT_TRUE(gpu::runs_bulk_copies(10, 90));
  EXPECT_TRUE(gpu::runs_bulk_copies(9, 90));
  EXPECT_FALSE(gpu::runs_bulk_copies(9, 89));
}

TEST(KernelChoice, AnErrorNamesTheVariable) {
  using Case = std::tuple<DeviceKind, std::string, std::string>;
  for (const auto& [device, variable, value] : {
           Case{DeviceKind::cpu, "MOERUN_FUSED_MOE", "off"},
           Case{DeviceKind::cpu, "MOERUN_GROUPED_MOE", ""},
           Case{DeviceKind::cpu, "MOERUN_FUSED_MOE_MAX_DFF", "-1"},
           Case{DeviceKind::cpu, "MOERUN_FUSED_MOE_MAX_DFF", "12k"},
           Case{DeviceKind::cpu, "MOERUN_FUSED_MOE_MAX_DFF", "99999999999"},
           Case{DeviceKind::cpu, "MOERUN_KERNEL_TIER", "fast"},
           Case{DeviceKind::cpu, "MOERUN_KERNEL_TIER", "sm80"},
           Case{DeviceKind::cpu, "MOERUN_KERNEL_TIER", "neon"},
           Case{DeviceKind::cuda, "MOERUN_KERNEL_TIER", "avx2"},
           Case{DeviceKind::hip, "MOERUN_KERNEL_TIER", "sm80"},
           Case{DeviceKind::cpu, "MOERUN_TURBO", "1"},
       }) {
    try {
      policy_with(device, variable, value);
      ADD_FAILURE() << variable << "=" << value << " was accepted";
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).find(variable) != std::string_view::npos)
          << error.what();
    }
  }
}

// Mostly small, so that widths and steps often meet their limits exactly.
int any_count(int lowest) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  return *rc::gen::weightedOneOf<int>({{8, rc::gen::inRange(lowest, 12)},
                                       {1, rc::gen::inRange(lowest, kLargest)},
                                       {1, rc::gen::just(kLargest)}});
}

template <class Value>
std::optional<Value> perhaps(Value value) {
  return *rc::gen::element(false, true) ? std::optional(value) : std::nullopt;
}

// Any device that has a choice, with any tuning file and any valid variables.
class AnyPolicy : public testing::Test {
 protected:
  AnyPolicy() {
    const std::vector<Tier> tiers = tiers_of(device);
    best_tier = *rc::gen::elementOf(tiers);
    overrides.tier = perhaps(*rc::gen::elementOf(tiers));
    overrides.fused = perhaps(*rc::gen::element(true, false));
    overrides.grouped = perhaps(*rc::gen::element(true, false));
    overrides.fused_max_width = perhaps(any_count(0));
    policy = make_policy(device, best_tier, overrides, tuned);
  }

  static std::vector<Tier> tiers_of(DeviceKind device) {
    if (device == DeviceKind::cpu) {
      return {Tier::portable, Tier::avx2, Tier::avx512};
    }
    return device == DeviceKind::cuda ? std::vector{Tier::portable, Tier::sm80, Tier::sm90}
                                      : std::vector{Tier::portable};
  }

  DeviceKind device = *rc::gen::element(DeviceKind::cpu, DeviceKind::cuda, DeviceKind::hip);
  std::optional<Crossovers> tuned =
      perhaps(Crossovers{any_count(0), any_count(0), any_count(0), any_count(0)});
  int width = any_count(1);
  int tokens = any_count(1);
  Tier best_tier = Tier::portable;
  KernelOverrides overrides;
  KernelPolicy policy;
};

RC_GTEST_FIXTURE_PROP(AnyPolicy, TheVariablesAreObeyedAndEveryStepHasAPathAndAReason, ()) {
  const MoeChoice choice = choose_moe_path(policy, width, tokens);
  RC_ASSERT(choice.path != MoePath::none);
  RC_ASSERT_FALSE(choice.reason.empty());
  if (!overrides.fused.value_or(true) || width > overrides.fused_max_width.value_or(width)) {
    RC_ASSERT(choice.path != MoePath::fused);
  }
  if (!overrides.grouped.value_or(true)) {
    RC_ASSERT(choice.path != MoePath::grouped);
  }
  RC_ASSERT(has_tier(best_tier, policy.tier));
  RC_ASSERT(has_tier(overrides.tier.value_or(best_tier), policy.tier));
  RC_ASSERT(policy.tier == best_tier || policy.tier == overrides.tier);
}

RC_GTEST_FIXTURE_PROP(AnyPolicy, AVariableBeatsATunedValueWhichBeatsTheDefault, ()) {
  Crossovers expected = tuned.value_or(policy_with(device));
  expected.fused_max_width = overrides.fused_max_width.value_or(expected.fused_max_width);
  RC_ASSERT(Crossovers(policy) == expected);
}

RC_GTEST_FIXTURE_PROP(AnyPolicy, AStepWithinBothLimitsFusesUnlessThatIsForbidden, ()) {
  const int more = device == DeviceKind::cuda && !tuned && width <= kNarrowExpert ? 1 : 0;
  const bool is_within =
      width <= policy.fused_max_width && tokens - more <= policy.fused_max_tokens;
  const bool is_fused = path_of(policy, tokens, width) == MoePath::fused;
  RC_ASSERT(is_fused == (is_within && overrides.fused.value_or(true)));
}

// `tune` relies on this: one crossover says where a path ends.
RC_GTEST_FIXTURE_PROP(AnyPolicy, ALargerStepNeverReturnsToAPathForSmallOnes, ()) {
  const int more = std::max(tokens, any_count(1));
  const auto rank = [&](int step) {
    const MoePath path = path_of(policy, step, width);
    return path == MoePath::fused ? 0 : path == MoePath::gather ? 1 : 2;
  };
  RC_ASSERT(rank(tokens) <= rank(more));
  RC_ASSERT(choose_product_path(policy, tokens) <= choose_product_path(policy, more));
}

TEST(CacheLayout, ALayerIsPagedUnlessItsRingsAreSmaller) {
  const Capacity capacity{.context = 4096, .slots = 2, .pages = 128, .step_tokens = 512};
  const int table[] = {7, 3};
  for (const int window : {0, 4096}) {
    const LayerCache cache = layer_cache(window, capacity);
    EXPECT_EQ(cache.pages, 128);
    EXPECT_EQ(cache.page(table, 1, 1), 3);
  }
  EXPECT_LT(layer_cache(128, capacity).pages, 128);
}

TEST(CacheLayout, ARingTurnsExactlyAtAnyPosition) {
  constexpr int kLastIndex = std::numeric_limits<int>::max() / kPageTokens;
  for (const int window : {1, 128, 1000, 100'000}) {
    const LayerCache cache = layer_cache(window, {1 << 20, 2, 1 << 15, 1});
    const int ring = cache.ring_pages;
    for (const int first : {0, kLastIndex - 2 * ring}) {
      for (int index = first; index <= first + 2 * ring; ++index) {
        ASSERT_EQ(cache.page(nullptr, 1, index), ring + index % ring);
      }
    }
  }
}

TEST(CacheLayout, ARingHoldsAStepAndItsWindowApartFromOtherSlots) {
  for (const int window : {1, 63, 64, 128, 200}) {
    for (const int step : {1, 64, 65, 512}) {
      const LayerCache cache = layer_cache(window, {8192, 3, 384, step});
      ASSERT_GT(cache.ring_pages, 0);
      for (int first = window; first < window + 2 * kPageTokens; ++first) {
        const int oldest = (first - window + 1) / kPageTokens;
        const int newest = (first + step - 1) / kPageTokens;
        std::set<int> pages;
        for (int slot = 0; slot < 3; ++slot) {
          for (int index = oldest; index <= newest; ++index) {
            pages.insert(cache.page(nullptr, slot, index));
          }
        }
        ASSERT_EQ(std::ssize(pages), 3 * (newest - oldest + 1));
        ASSERT_LT(*pages.rbegin(), cache.pages);
      }
    }
  }
}

}  // namespace
}  // namespace moerun
