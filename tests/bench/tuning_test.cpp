// From timings to crossovers, to their file, and back into the kernel choice. Needs no GPU.
#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "backend/gpu_sharing.h"
#include "backend/tuning_file.h"
#include "base/error.h"
#include "base/files.h"
#include "base/scratch_folder.h"
#include "bench/tuner.h"
#include "checkpoint/config.h"
#include "model/load.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

Device device_of(DeviceKind kind, const std::string& name = "Card") {
  Device device;
  device.kind = kind;
  device.name = name;
  device.best_tier = kind == DeviceKind::cuda ? Tier::sm90 : Tier::avx2;
  return device;
}

KernelPolicy defaults_of(DeviceKind kind) {
  return make_policy(kind, device_of(kind).best_tier, {});
}

const Crossovers& crossovers_of(const KernelPolicy& policy) {
  return policy;
}

// Counts the routed blocks that it checked.
int expect_fast_paths(const ModelDescription& model, const Format& format) {
  int checked = 0;
  for (const Operation* operation : model.operations()) {
    const auto* routed = std::get_if<RoutedExperts>(operation);
    if (routed == nullptr || !format.fits(routed->experts.up.weight->columns()) ||
        !format.fits(routed->experts.width())) {
      continue;
    }
    EXPECT_EQ(routed->experts.up.weight->format(), format);
    EXPECT_EQ(routed->experts.down.weight->format(), format);
    for (const DeviceKind kind : {DeviceKind::cpu, DeviceKind::cuda}) {
      const int width = routed->experts.width();
      EXPECT_EQ(choose_moe_path(defaults_of(kind), width, 1).path, MoePath::fused);
      EXPECT_EQ(choose_moe_path(defaults_of(kind), width, 512).path, MoePath::grouped);
    }
    ++checked;
  }
  return checked;
}

TEST(Defaults, EveryConfigInEveryFormatFusesOneTokenAndGroupsAPrompt) {
  std::vector<Format> formats = quantized_formats();
  formats.push_back(Format::floats(FloatType::bf16));
  for (const fs::path& config : fs::directory_iterator("configs")) {
    int checked = 0;
    for (const Format& format : formats) {
      SCOPED_TRACE(config.string() + " in " + format_name(format));
      checked += expect_fast_paths(load_synthetic(config, 0, format), format);
    }
    const Config text = Config(config).text();
    EXPECT_EQ(checked > 0, text.has("num_experts_per_tok") || text.has("top_k_experts")) << config;
  }
}

using Seconds = std::function<double(int width, int tokens)>;

// The standard sweep of a device whose paths take these times.
KernelPolicy fit_experts(const Seconds& fused, const Seconds& gather, const Seconds& grouped,
                         double spread = 0.01) {
  const Sweep sweep = standard_sweep(DeviceKind::cuda);
  std::vector<SweepPoint> points;
  for (const BlockShape& shape : sweep.routed) {
    for (const int tokens : sweep.tokens) {
      points.push_back({shape,
                        tokens,
                        {{"fused", {fused(shape.width, tokens), spread}},
                         {"gather", {gather(shape.width, tokens), spread}},
                         {"grouped", {grouped(shape.width, tokens), spread}}}});
    }
  }
  return fit_crossovers(defaults_of(DeviceKind::cuda), points);
}

Seconds linear(double fixed, double per_token) {
  return [=](int /*width*/, int tokens) { return fixed + per_token * tokens; };
}

TEST(Fit, FindsWhereGroupingOvertakesFusing) {
  for (const int crossover : {1, 3, 24}) {
    Crossovers expected = defaults_of(DeviceKind::cuda);
    expected.fused_max_tokens = crossover;
    const KernelPolicy fitted = fit_experts(linear(0, 1), linear(9, 2), linear(crossover + 0.5, 0));
    EXPECT_EQ(crossovers_of(fitted), expected);
  }
}

TEST(Fit, FindsWhereWideExpertsStopFusingAndWhatTheyTakeInstead) {
  const auto fused = [](int width, int tokens) { return (width > 2880 ? 3.0 : 0.5) * tokens; };
  const KernelPolicy fitted = fit_experts(fused, linear(0, 1), linear(6.5, 0));
  EXPECT_EQ(fitted.fused_max_width, 2880);
  EXPECT_EQ(fitted.fused_max_tokens, 12);
  EXPECT_EQ(fitted.gather_max_tokens, 6);
}

TEST(Fit, GainsForManyStreamsNeverUnfuseOneStream) {
  const auto grouped = [](int width, int /*tokens*/) { return width > 2880 ? 1.1 : 60.0; };
  const KernelPolicy fitted = fit_experts(linear(0, 1), linear(0.1, 1), grouped);
  EXPECT_EQ(choose_moe_path(fitted, 14336, 1).path, MoePath::fused);
}

TEST(Fit, ADifferenceInsideTheSpreadLeavesTheDefaults) {
  const Crossovers defaults = defaults_of(DeviceKind::cuda);
  EXPECT_EQ(crossovers_of(fit_experts(linear(104, 0), linear(100, 0), linear(102, 0), 0.05)),
            defaults);
  EXPECT_EQ(fit_experts(linear(104, 0), linear(100, 0), linear(102, 0), 0.01).fused_max_width, 0);
}

TEST(Fit, APathThatWasLeftOutCountsAsSlow) {
  const BlockShape dense{64, 64};
  const std::vector<SweepPoint> points{{dense, 1, {{"vector", {1, 0}}, {"tiled", {2, 0}}}},
                                       {dense, 2, {{"vector", {2, 0}}, {"tiled", {2.5, 0}}}},
                                       {dense, 4, {{"tiled", {3, 0}}}}};
  EXPECT_EQ(fit_crossovers(defaults_of(DeviceKind::cuda), points).vector_max_tokens, 2);
}

TEST(Sweep, RunsEveryPathOnTheCpu) {
  const Device device = find_device("cpu", 1);
  const Sweep sweep{
      .dense = {128, 64}, .routed = {{128, 64, 4, 2}}, .tokens = {1, 70}, .layers = 2};
  std::vector<SweepPoint> points;
  tune_policy(device, make_policy(device.kind, device.best_tier, {}), sweep,
              [&](const SweepPoint& point) { points.push_back(point); });
  ASSERT_EQ(points.size(), 4);
  std::string paths;
  for (const SweepPoint& point : {points[0], points[2]}) {
    for (const PathTiming& timing : point.timings) {
      paths += std::string(timing.path) + " ";
      EXPECT_GT(timing.seconds.median, 0);
    }
  }
  EXPECT_EQ(paths, "vector tiled fused gather grouped ");
}

TEST(Sweep, RefusesToCompareAPathWithItself) {
  const Sweep sweep{.dense = {64, 64}, .routed = {{64, 64, 4, 2}}, .tokens = {1}, .layers = 1};
  // The reference gathers, whatever it is told.
  EXPECT_THROW(tune_policy(find_device("reference", 1), defaults_of(DeviceKind::cpu), sweep,
                           [](const SweepPoint&) {}),
               Error);
}

TEST(BlockTimer, RoutingFollowsTheTokens) {
  const Device device = find_device("cpu", 1);
  const KernelPolicy policy = make_policy(device.kind, device.best_tier, {});
  BlockTimer timer(device, policy, {synthetic_block({256, 64, 16, 2}, 0)}, 256);
  EXPECT_DOUBLE_EQ(timer.time(1, {&policy, 1}).front().experts_per_step, 2);
  EXPECT_DOUBLE_EQ(timer.time(256, {&policy, 1}).front().experts_per_step, 16);
}

TEST(GpuSharing, CountsTheProcessesOfTheCardInUse) {
  Device card = device_of(DeviceKind::cuda);
  for (const int processes : {0, 1, 2, 1000}) {
    card.cards.resize(1);
    card.cards[0].ordinal = processes;
    EXPECT_EQ(is_shared(card, {FAKE_DRIVER, FAKE_DRIVER}), processes > 1);
  }
  EXPECT_FALSE(is_shared(card, {FAKE_DRIVER, "libabsent.so"}));
  card.kind = DeviceKind::cpu;
  EXPECT_FALSE(is_shared(card, {FAKE_DRIVER, FAKE_DRIVER}));
}

TEST(Measurement, ATieIsADifferenceInsideEitherSpread) {
  const Measurement noisy = measurement_of({104, 100, 94});
  EXPECT_DOUBLE_EQ(noisy.median, 100);
  EXPECT_DOUBLE_EQ(noisy.spread, 0.1);
  EXPECT_TRUE(is_tie(noisy, {109, 0}));
  EXPECT_TRUE(is_tie({91, 0}, noisy));
  EXPECT_FALSE(is_tie(noisy, {111, 0.01}));
}

class TuningFile : public testing::Test {
 protected:
  std::optional<fs::path> store(const Device& device, const Crossovers& crossovers) const {
    return store_tuning(file, device, make_policy(device.kind, device.best_tier, {}, crossovers));
  }

  void write(std::string_view text) const { scratch.write("moerun/tuning.json", text); }

  [[nodiscard]] std::string error() const {
    try {
      tuned_policy(file, card, {});
    } catch (const Error& fault) {
      return fault.what();
    }
    return "";
  }

  const fixtures::Folder scratch;
  const fs::path folder = scratch.path();
  const fs::path file = folder / "moerun/tuning.json";
  const Device card = device_of(DeviceKind::cuda);
  const Crossovers tuned{2880, 4, 2, 6};
};

TEST_F(TuningFile, TheVariableBeatsTheTunedValueWhichBeatsTheBackendsDefault) {
  EXPECT_NE(crossovers_of(defaults_of(DeviceKind::cpu)),
            crossovers_of(defaults_of(DeviceKind::cuda)));
  const CrossoverField& width = kCrossoverFields.front();
  KernelOverrides variable;
  variable.set("MOERUN_FUSED_MOE_MAX_DFF", "6400");
  for (const DeviceKind kind : {DeviceKind::cpu, DeviceKind::cuda}) {
    const Device device = device_of(kind);
    const KernelPolicy untuned = tuned_policy(file, device, {});
    EXPECT_EQ(crossovers_of(untuned), crossovers_of(defaults_of(kind)));
    EXPECT_EQ(crossover_source(untuned, width), "default");
    EXPECT_EQ(tuned_policy(file, device, variable).fused_max_width, 6400);

    store(device, tuned);
    const KernelPolicy stored = tuned_policy(file, device, {});
    EXPECT_EQ(crossovers_of(stored), tuned);
    EXPECT_EQ(crossover_source(stored, width), "tuned");
    EXPECT_EQ(choose_moe_path(stored, 6400, 1).path, MoePath::gather);

    const KernelPolicy overridden = tuned_policy(file, device, variable);
    EXPECT_EQ(choose_moe_path(overridden, 6400, 1).path, MoePath::fused);
    EXPECT_EQ(crossover_source(overridden, width), "MOERUN_FUSED_MOE_MAX_DFF");
    EXPECT_EQ(crossover_source(overridden, kCrossoverFields.back()), "tuned");
  }
}

TEST_F(TuningFile, AnEntryIsOfOneDeviceAndTier) {
  const Device other = device_of(DeviceKind::cuda, "Other \"card\"");
  store(card, tuned);
  EXPECT_FALSE(tuned_policy(file, other, {}).tuned);
  KernelOverrides lower;
  lower.tier = Tier::sm80;
  EXPECT_FALSE(tuned_policy(file, card, lower).tuned);
  store(other, {1, 1, 1, 1});
  EXPECT_EQ(tuned_policy(file, other, {}).fused_max_width, 1);
  EXPECT_EQ(crossovers_of(tuned_policy(file, card, {})), tuned);
  EXPECT_EQ(std::distance(fs::directory_iterator(file.parent_path()), {}), 1);
}

TEST_F(TuningFile, ADamagedFileIsNamedAndThenSetAside) {
  for (const char* text : {"", R"({"version": 1, "devi)", "[]", "7", R"({"version": 1})",
                           R"({"version": 2, "devices": {}})"}) {
    write(text);
    EXPECT_NE(error().find(file.string()), std::string::npos) << text;
    EXPECT_EQ(read_file(store(card, tuned).value()), text);
    EXPECT_EQ(crossovers_of(tuned_policy(file, card, {})), tuned);
  }
}

TEST_F(TuningFile, ABadValueIsNamedAndThenReplaced) {
  for (const std::string value : {"-1", "1.5", "\"8\"", "null", "4294967297"}) {
    write(R"({"version": 1, "devices": {"Card, sm90": {"fused_max_width": )" + value + "}}}");
    const std::string shown = value == "null" ? "missing" : value;
    for (const std::string& part : {file.string(), std::string("fused_max_width"), shown}) {
      EXPECT_NE(error().find(part), std::string::npos) << error();
    }
    EXPECT_FALSE(tuned_policy(file, device_of(DeviceKind::cpu), {}).tuned);
    EXPECT_FALSE(store(card, tuned));
    EXPECT_EQ(error(), "");
  }
}

TEST_F(TuningFile, ASymbolicLinkStaysOne) {
  store(card, {});
  fs::rename(file, folder / "kept.json");
  fs::create_symlink(folder / "kept.json", file);
  store(card, tuned);
  EXPECT_EQ(crossovers_of(tuned_policy(folder / "kept.json", card, {})), tuned);
}

}  // namespace
}  // namespace moerun
