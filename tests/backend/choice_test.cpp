// The kernel choice and the cache layout, which need no device.
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>

#include "backend/cache_layout.h"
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
    EXPECT_EQ(path_of(policy, policy.fused_max_tokens + 1), MoePath::grouped);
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
