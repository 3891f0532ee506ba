// The one place that picks kernels. Everything here is pure, except overrides_from_environment.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace moerun {

enum class DeviceKind : std::uint8_t { reference, cpu, cuda, hip };

constexpr bool is_gpu(DeviceKind device) {
  return device == DeviceKind::cuda || device == DeviceKind::hip;
}

// Sets of instructions. Within an architecture, a later tier includes the earlier ones.
enum class Tier : std::uint8_t { portable, avx2, avx512, neon, sm80, sm90 };

// Whether a device whose highest tier is `best` runs `tier`, which is one of its kind.
bool has_tier(Tier best, Tier tier);

enum class MoePath : std::uint8_t { none, fused, grouped, gather };

std::string_view device_kind_name(DeviceKind device);
std::string_view tier_name(Tier tier);
std::string_view path_name(MoePath path);

// The MOERUN_ variables. An empty field changes nothing.
struct KernelOverrides {
  std::optional<bool> fused;
  std::optional<bool> grouped;
  std::optional<int> fused_max_width;
  std::optional<Tier> tier;

  // Takes one variable. Throws an Error that names an unknown variable or a bad value.
  void set(std::string_view variable, std::string_view value);
};

KernelOverrides overrides_from_environment();

// Where one kernel gives way to another. These are what `tune` measures.
struct Crossovers {
  int fused_max_width = 0;    // The widest expert that is fused.
  int fused_max_tokens = 0;   // The largest step that is fused.
  int gather_max_tokens = 0;  // The largest step that, if not fused, is gathered and not grouped.
  int vector_max_tokens = 0;  // The largest step whose dense products run token by token.

  auto operator<=>(const Crossovers&) const = default;
};

// The names are those of the tuning file.
struct CrossoverField {
  std::string_view name;
  int Crossovers::* value;
};

constexpr std::array<CrossoverField, 4> kCrossoverFields{{
    {"fused_max_width", &Crossovers::fused_max_width},
    {"fused_max_tokens", &Crossovers::fused_max_tokens},
    {"gather_max_tokens", &Crossovers::gather_max_tokens},
    {"vector_max_tokens", &Crossovers::vector_max_tokens},
}};

// A layer has many such experts, so a few tokens seldom share one, and grouping saves little.
constexpr int kNarrowExpert = 1024;

struct KernelPolicy : Crossovers {
  DeviceKind device = DeviceKind::reference;
  Tier tier = Tier::portable;
  bool fused = false;
  bool grouped = false;
  bool tuned = false;                // Whether the crossovers were measured on this device.
  bool width_overridden = false;     // Whether a variable set fused_max_width.
  bool fuses_narrow_longer = false;  // Whether narrow experts are fused for one more token.

  auto operator<=>(const KernelPolicy&) const = default;
};

// An override beats a tuned value, which beats the backend's default. `best_tier` is the highest
// that the device has. Throws an Error if the overrides ask for a tier of another architecture.
// The reference has nothing to choose, and ignores both.
KernelPolicy make_policy(DeviceKind device, Tier best_tier, const KernelOverrides& overrides,
                         const std::optional<Crossovers>& tuned = std::nullopt);

// What set a crossover, for `inspect`: a variable's name, "tuned" or "default".
std::string_view crossover_source(const KernelPolicy& policy, const CrossoverField& field);

struct MoeChoice {
  MoePath path = MoePath::gather;
  std::string_view reason;  // Static text, for `inspect`.
};

// Every format has every path, so the format is not an argument.
MoeChoice choose_moe_path(const KernelPolicy& policy, int expert_width, int tokens);

// Whether a dense product streams the weights for each token, or once for a band of them.
enum class ProductPath : std::uint8_t { vector, tiled };

std::string_view path_name(ProductPath path);

ProductPath choose_product_path(const KernelPolicy& policy, int tokens);

}  // namespace moerun
