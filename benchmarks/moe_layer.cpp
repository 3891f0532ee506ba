// Times one layer of routed experts at a config's shapes, by format and token count.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/tuning_file.h"
#include "base/fail.h"
#include "base/parse_number.h"
#include "bench/block_timer.h"
#include "checkpoint/synthetic_weights.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun {
namespace {

constexpr const char* kUsage = R"(usage: moe_layer CONFIG.json [DEVICE] [FORMAT...] [TOKENS...]

Times one layer of routed experts. Without them, it takes the best device, every format that fits,
and 1, 8, 32, 512 and 4096 tokens. The MOERUN_ variables apply.

  moe_layer configs/gpt-oss-20b.json cuda q4 mxfp4 Q4_0 1 512
)";

constexpr const char* kMethod =
    R"(# Each layer has attention of one small head before its experts. Its time, 'other us',
# is taken as half that of a layer whose feed-forward is as small, and is left out of the rest.
# The norm, router, activation, shared expert and residual sum are timed. TFLOP/s counts the
# products of the chosen and shared experts; GB/s counts the weights of each distinct one once.
)";

constexpr std::string_view kRow = "{:8}{:>7}  {:8}{:>8}{:>11}{:>8}{:>10}{:>9}{:>8}\n";

constexpr int kMostTokens = 32768;
constexpr Format kBf16 = Format::floats(FloatType::bf16);

struct Options {
  std::string config;
  std::string device = "auto";
  std::vector<Format> formats;
  std::vector<int> tokens;
};

Options parse_options(std::span<char*> arguments) {
  Options options;
  options.config = arguments.front();
  for (const std::string_view argument : arguments.subspan(1)) {
    if (const std::optional<int> tokens = parse_number<int>(argument)) {
      if (*tokens < 1 || *tokens > kMostTokens) {
        fail("a step has 1 to {} tokens, not {}", kMostTokens, *tokens);
      }
      options.tokens.push_back(*tokens);
    } else if (is_device_name(argument)) {
      options.device = argument;
    } else {
      options.formats.push_back(argument == "bf16" ? kBf16 : parse_synthetic_format(argument));
    }
  }
  if (options.formats.empty()) {
    options.formats = quantized_formats();
    options.formats.push_back(kBf16);
  }
  if (options.tokens.empty()) {
    options.tokens = {1, 8, 32, 512, 4096};
  }
  return options;
}

std::vector<Operation> routed_blocks(const std::string& config, const Format& format) {
  std::vector<Operation> blocks;
  const ModelDescription model = load_synthetic(config, 0, format);
  for (const Operation* operation : model.operations()) {
    if (std::holds_alternative<RoutedExperts>(*operation)) {
      blocks.push_back(*operation);
    }
  }
  if (blocks.empty()) {
    fail("{} has no routed experts", config);
  }
  return blocks;
}

std::vector<BlockTiming> time_blocks(const Device& device, const KernelPolicy& policy,
                                     std::vector<Operation> blocks, std::span<const int> steps) {
  BlockTimer timer(device, policy, std::move(blocks), std::ranges::max(steps));
  std::vector<BlockTiming> timings;
  for (const int tokens : steps) {
    timings.push_back(timer.time(tokens, std::span(&policy, 1)).front());
  }
  return timings;
}

std::vector<Operation> tiny_blocks(int hidden_size, int layers) {
  std::vector<Operation> blocks;
  blocks.reserve(layers);
  for (int layer = 0; layer < layers; ++layer) {
    blocks.push_back(synthetic_block({hidden_size, kTinyWidth}, layer));
  }
  return blocks;
}

void print_row(const RoutedExperts& block, int tokens, const BlockTiming& timing, double other) {
  const GatedMlp& mlp = block.experts;
  const int width = block.top_k * mlp.width() + (block.shared ? block.shared->mlp.width() : 0);
  const double operations = 2.0 * 3 * tokens * width * mlp.down.weight->rows();
  const double bytes = timing.experts_per_step * static_cast<double>(one_expert_bytes(mlp)) +
                       static_cast<double>(block.shared ? one_expert_bytes(block.shared->mlp) : 0);
  const double seconds = timing.seconds.median - other;
  const auto tenths = [](double value) { return fmt::format("{:.1f}", value); };
  fmt::print(kRow, format_name(mlp.gate.weight->format()), tokens, path_name(timing.path),
             tenths(timing.experts_per_step), tenths(seconds * 1e6),
             tenths(timing.seconds.spread * 100) + "%", tenths(other * 1e6),
             fmt::format("{:.3f}", operations / seconds / 1e12), tenths(bytes / seconds / 1e9));
}

void run(const Options& options) {
  const Device device = find_device(options.device);
  const KernelPolicy policy =
      tuned_policy(tuning_file_path(), device, overrides_from_environment());
  const auto shape = std::get<RoutedExperts>(routed_blocks(options.config, kBf16).front());
  const int hidden_size = shape.experts.down.weight->rows();
  fmt::print("# {}: {} experts of width {}, top {}, hidden size {}\n# {}, {}\n{}", options.config,
             shape.count(), shape.experts.width(), shape.top_k, hidden_size, device.name,
             tier_name(policy.tier), kMethod);
  fmt::print(kRow, "format", "tokens", "path", "experts", "us", "spread", "other us", "TFLOP/s",
             "GB/s");
  for (const Format& format : options.formats) {
    if (!format.fits(hidden_size) || !format.fits(shape.experts.width())) {
      fmt::print("# {} does not fit the shape\n", format_name(format));
      continue;
    }
    std::vector<Operation> blocks = routed_blocks(options.config, format);
    const auto block = std::get<RoutedExperts>(blocks.front());
    const int layers = std::min(layers_to_time(device, block), static_cast<int>(blocks.size()));
    blocks.resize(layers);
    const auto timings = time_blocks(device, policy, std::move(blocks), options.tokens);
    const auto tiny = time_blocks(device, policy, tiny_blocks(hidden_size, layers), options.tokens);
    for (std::size_t step = 0; step < timings.size(); ++step) {
      print_row(block, options.tokens[step], timings[step], tiny[step].seconds.median / 2);
    }
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace moerun

int main(int argc, char** argv) {
  if (argc < 2 || argv[1][0] == '-') {
    std::fputs(moerun::kUsage, stderr);
    return 2;
  }
  try {
    moerun::run(moerun::parse_options(std::span(argv, argc).subspan(1)));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_layer: %s\n", error.what());
    return 1;
  }
  return 0;
}
