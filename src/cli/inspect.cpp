#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backend/tuning_file.h"
#include "base/size_text.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "runner/setup.h"

namespace moerun::cli {
namespace {

// The steps for which kernels are shown: one stream, several, and a prompt.
constexpr std::array<int, 3> kStepSizes{1, 8, 512};

std::string field(std::string_view name, std::string_view value) {
  return fmt::format("{:10}{}\n", name, value);
}

std::string matrix_line(std::string_view role, const Matrix& matrix, std::string_view note = "") {
  const std::string stack = matrix.experts() > 1 ? fmt::format("{} x ", matrix.experts()) : "";
  const std::string shape = fmt::format("{}{} x {}", stack, matrix.rows(), matrix.columns());
  return fmt::format("  {:10}{:22}{:8}{:>10}{}\n", role, shape, format_name(matrix.format()),
                     size_text(matrix.bytes()), note);
}

std::string linear_line(std::string_view role, const Linear& linear) {
  return matrix_line(role, *linear.weight, linear.bias.empty() ? "" : "  with a bias");
}

std::string kernel_line(int tokens, std::string_view kernel, std::string_view reason) {
  return fmt::format("  {:12}{:9}{}\n", count_text(tokens, "token") + ":", kernel, reason);
}

std::string product_kernels(const KernelPolicy& policy) {
  const std::string reason = policy.device == DeviceKind::reference
                                 ? "the reference has no other path"
                                 : fmt::format("steps of more than {} are tiled",
                                               count_text(policy.vector_max_tokens, "token"));
  std::string text;
  for (const int tokens : kStepSizes) {
    text += kernel_line(tokens, path_name(choose_product_path(policy, tokens)), reason);
  }
  return text;
}

std::string optional_line(std::string_view role, const std::optional<Linear>& linear) {
  return linear ? linear_line(role, *linear) : "";
}

std::string mlp_lines(const GatedMlp& mlp) {
  return linear_line("gate", mlp.gate) + linear_line("up", mlp.up) + linear_line("down", mlp.down);
}

// One item of a list of features, or nothing.
std::string feature(bool present, std::string_view text) {
  return present ? fmt::format(", {}", text) : "";
}

std::string_view rule_text(RouterRule rule) {
  switch (rule) {
    case RouterRule::softmax_of_chosen:
      return "a softmax over the chosen";
    case RouterRule::softmax_of_all:
      return "a softmax over all";
    case RouterRule::sigmoid_of_chosen:
      return "normalized sigmoids";
    case RouterRule::sparsemixer:
      return "sparsemixer";
    case RouterRule::sigmoid_on_input:
      return "a sigmoid on the input";
  }
  return "";
}

std::string describe(const Attention& attention, const KernelPolicy& policy) {
  return fmt::format("attention, {} heads of {} over {} key and value heads", attention.heads,
                     attention.head_size, attention.kv_heads) +
         feature(attention.window > 0, fmt::format("a window of {}", attention.window)) +
         feature(attention.chunk > 0, fmt::format("chunks of {}", attention.chunk)) +
         feature(attention.query_norm.has_value(), "normed queries and keys") +
         feature(!attention.rotary, "no RoPE") +
         feature(attention.temperature != 0, "queries scaled by position") +
         feature(!attention.sinks.empty(), "sinks") +
         feature(attention.gate.has_value(), "a gated output") + "\n" +
         linear_line("query", attention.query) + linear_line("key", attention.key) +
         linear_line("value", attention.value) + optional_line("gate", attention.gate) +
         linear_line("output", attention.output) + product_kernels(policy);
}

std::string describe(const ShortConvolution& block, const KernelPolicy& policy) {
  return fmt::format("short convolution of width {}\n", block.convolution.width) +
         linear_line("input", block.input) + linear_line("output", block.output) +
         product_kernels(policy);
}

std::string describe(const Mamba2& block, const KernelPolicy& policy) {
  return fmt::format("Mamba-2, {} heads of {} with a state of {}\n", block.heads, block.head_size,
                     block.state_size) +
         linear_line("input", block.input) + linear_line("output", block.output) +
         product_kernels(policy);
}

std::string describe(const DeltaRule& block, const KernelPolicy& policy) {
  return fmt::format("gated delta rule, {} heads of {} over {} key heads of {}\n", block.heads,
                     block.value_size, block.key_heads, block.key_size) +
         linear_line("q, k, v", block.qkv) + linear_line("z", block.z) + linear_line("a", block.a) +
         linear_line("b", block.b) + linear_line("output", block.output) + product_kernels(policy);
}

std::string describe(const GatedMlp& mlp, const KernelPolicy& policy) {
  return fmt::format("dense feed-forward of width {}\n", mlp.width()) + mlp_lines(mlp) +
         product_kernels(policy);
}

std::string describe(const RoutedExperts& routed, const KernelPolicy& policy) {
  std::string text = fmt::format("{} experts of width {}, top {}, weighted by {}", routed.count(),
                                 routed.experts.width(), routed.top_k, rule_text(routed.rule));
  text += feature(!routed.selection_bias.empty(), "chosen with a bias") + "\n";
  text += linear_line("router", routed.router) + mlp_lines(routed.experts);
  if (routed.shared) {
    text += fmt::format("  and a shared expert of width {}\n", routed.shared->mlp.width());
    text += mlp_lines(routed.shared->mlp) + optional_line("its gate", routed.shared->gate);
  }
  for (const int tokens : kStepSizes) {
    const MoeChoice choice = choose_moe_path(policy, routed.experts.width(), tokens);
    text += kernel_line(tokens, path_name(choice.path), choice.reason);
  }
  return text;
}

// As "layers 0-3, 5".
std::string layers_text(const std::vector<int>& layers) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) {
      ++last;
    }
    runs.push_back(first == last ? std::to_string(layers[first])
                                 : fmt::format("{}-{}", layers[first], layers[last]));
  }
  return fmt::format("layer{} {}", layers.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

// Blocks that read the same are shown once.
std::string describe_layers(const ModelDescription& model, const KernelPolicy& policy) {
  struct Kind {
    std::string description;
    std::vector<int> layers;
  };
  std::vector<Kind> kinds;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const auto add = [&](const auto& block) {
      std::string description = describe(block, policy);
      const auto kind = std::ranges::find(kinds, description, &Kind::description);
      if (kind == kinds.end()) {
        kinds.push_back({std::move(description), {index}});
      } else {
        kind->layers.push_back(index);
      }
    };
    std::visit(add, model.layers[index].mixer);
    std::visit(add, model.layers[index].feed_forward);
  }
  std::string text;
  for (const Kind& kind : kinds) {
    text += fmt::format("\n{}: {}", layers_text(kind.layers), kind.description);
  }
  return text;
}

std::string describe_memory(const Setup& setup) {
  const Capacity capacity =
      setup.plan({.positions = {1}, .growth = kMaxContext, .step_tokens = kMaxContext});
  const MemoryNeed need = memory_need(setup.device, setup.model, capacity);
  const bool fits = need.total() <= setup.device.free_bytes;
  return field("context", fmt::format("{}; the model's own is {}", capacity.context,
                                      setup.model.max_context)) +
         field("memory", fmt::format("{}: {} of weights, {} of cache, {} of scratch",
                                     size_text(need.total()), size_text(need.weights),
                                     size_text(need.cache), size_text(need.scratch))) +
         field("free", size_text(setup.device.free_bytes) + (fits ? "" : ", so it does not fit"));
}

std::string describe_crossovers(const KernelPolicy& policy) {
  if (policy.device == DeviceKind::reference) {
    return "";
  }
  std::string text = policy.tuned
                         ? fmt::format("\ncrossovers, from {}\n", tuning_file_path().string())
                         : "\ncrossovers, which 'moerun tune' has not measured here\n";
  for (const CrossoverField& crossover : kCrossoverFields) {
    text += fmt::format("  {:19}{:<7} {}\n", crossover.name, policy.*crossover.value,
                        crossover_source(policy, crossover));
  }
  return text;
}

}  // namespace

int inspect(const ModelOptions& options) {
  const Setup setup(options, tell);
  const ModelDescription& model = setup.model;
  std::string text = field("model", model.name) + field("family", model.family);
  text += field("shape", fmt::format("{}, hidden size {}, vocabulary {}, {}",
                                     count_text(std::ssize(model.layers), "layer"),
                                     model.hidden_size, model.vocab_size,
                                     model.final_norm.bias.empty() ? "RMS norm" : "LayerNorm"));
  text +=
      field("weights", fmt::format("{}, of which a token reads {}", size_text(weight_bytes(model)),
                                   size_text(weight_bytes_per_token(model))));
  text += field("device", device_text(setup.device, setup.policy.tier));
  if (!setup.device.why_no_gpu.empty()) {
    text += field("no GPU", setup.device.why_no_gpu);
  }
  text += describe_memory(setup) + describe_crossovers(setup.policy);
  text += "\nembedding and output head\n" + matrix_line("embedding", *model.embedding);
  text += model.head.weight == model.embedding ? matrix_line("head", *model.embedding, "  tied")
                                               : linear_line("head", model.head);
  print(text + product_kernels(setup.policy) + describe_layers(model, setup.policy));
  return 0;
}

}  // namespace moerun::cli
