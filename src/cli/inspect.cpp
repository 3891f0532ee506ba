#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backend/gpu/gpu.h"
#include "backend/tuning_file.h"
#include "base/size_text.h"
#include "checkpoint/gguf/types.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/placement.h"
#include "model/facts.h"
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
  return fmt::format("  {:12}{:22}{:8}{:>10}{}{}\n", role, shape, format_name(matrix.format()),
                     size_text(matrix.bytes()), note, gguf::widening_note(matrix.format()));
}

std::string linear_line(std::string_view role, const Linear& linear) {
  return matrix_line(role, *linear.weight, linear.bias.empty() ? "" : "  with a bias");
}

std::string linear_lines(const std::vector<NamedWeights>& weights) {
  std::string text;
  for (const NamedWeights& named : weights) {
    text += linear_line(named.role, *named.linear);
  }
  return text;
}

// For each of kStepSizes, what gpu::list_kernels gives; nothing on the host.
using KernelLists = std::vector<std::vector<std::string>>;

KernelLists list_kernels(const Setup& setup, const Capacity& capacity) {
  KernelLists lists;
  for (int step = 0; is_gpu(setup.device.kind) && step < std::ssize(kStepSizes); ++step) {
    const int sequences = kStepSizes[step] == kStepSizes.back() ? 1 : kStepSizes[step];
    lists.push_back(gpu::list_kernels(setup.device, setup.model, capacity, setup.policy, sequences,
                                      kStepSizes[step] / sequences));
  }
  return lists;
}

// The path and its reason, for routed experts or else for dense products.
std::string path_text(const RoutedExperts* routed, const KernelPolicy& policy, int tokens) {
  if (routed != nullptr) {
    const MoeChoice choice = choose_moe_path(policy, routed->experts.width(), tokens);
    return fmt::format("{:9}{}", path_name(choice.path), choice.reason);
  }
  return fmt::format("{:9}{}", path_name(choose_product_path(policy, tokens)),
                     policy.device == DeviceKind::reference
                         ? "the reference has no other path"
                         : fmt::format("steps of more than {} are tiled",
                                       count_text(policy.vector_max_tokens, "token")));
}

// `index` is the operation's in the lists.
std::string kernel_lines(const RoutedExperts* routed, const KernelPolicy& policy,
                         const KernelLists& lists, std::size_t index) {
  std::string text;
  for (std::size_t step = 0; step < kStepSizes.size(); ++step) {
    text += fmt::format("  {:12}{}\n", count_text(kStepSizes[step], "token") + ":",
                        path_text(routed, policy, kStepSizes[step]));
    text += lists.empty() ? "" : fmt::format("{:14}{}\n", "", lists[step].at(index));
  }
  return text;
}

std::string describe(const Block& block, const Branch& branch) {
  const OperationFacts facts = facts_of(branch.operation);
  std::string text = facts.summary;
  text += block.branches.size() > 1 ? ", beside another branch" : "";
  text += branch.after || block.after ? ", with a norm after it\n" : "\n";
  text += linear_lines(weights_of(branch.mix)) + linear_lines(facts.weights);
  const GatedMlp* mlp = mlp_of(branch.operation);
  if (mlp != nullptr && mlp->has_gate() && mlp->gate.weight->format() != mlp->up.weight->format()) {
    text += "  gate and up differ in format, so each is a product of its own\n";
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
std::string describe_layers(const ModelDescription& model, const KernelPolicy& policy,
                            const KernelLists& lists) {
  struct Kind {
    std::string description;
    std::vector<int> layers;
  };
  std::vector<Kind> kinds;
  std::size_t index = 0;
  for (const Block& block : model.blocks) {
    for (const Branch& branch : block.branches) {
      std::string description =
          describe(block, branch) +
          kernel_lines(std::get_if<RoutedExperts>(&branch.operation), policy, lists, index++);
      const auto kind = std::ranges::find(kinds, description, &Kind::description);
      if (kind == kinds.end()) {
        kinds.push_back({std::move(description), {block.layer}});
      } else {
        kind->layers.push_back(block.layer);
      }
    }
  }
  std::string text;
  for (const Kind& kind : kinds) {
    text += fmt::format("\n{}: {}", layers_text(kind.layers), kind.description);
  }
  return text;
}

std::string need_text(const MemoryNeed& need) {
  return fmt::format("{}: {} of weights, {} of cache, {} of scratch", size_text(need.total()),
                     size_text(need.weights), size_text(need.cache), size_text(need.scratch));
}

std::string describe_memory(const Setup& setup, const Capacity& capacity) {
  const bool fits = fits_in_memory(setup.device, setup.model, capacity);
  const std::int64_t free = MemoryBudget(setup.device, setup.model, Margin::none).total();
  return field("context", fmt::format("{}; the model's own is {}", capacity.context,
                                      setup.model.max_context)) +
         field("memory", need_text(memory_need(setup.device, setup.model, capacity))) +
         field("free", size_text(free) + (fits ? "" : ", so it does not fit"));
}

std::string stage_lines(const Setup& setup, const Capacity& capacity, int stage) {
  const StagePlan& plan = capacity.stages[stage];
  const MemoryNeed need = stage_need(setup.device, setup.model, capacity, stage);
  std::string text =
      field(fmt::format("  card {}", setup.device.cards[stage].ordinal),
            fmt::format("layers {}-{} take {}", setup.model.blocks[plan.blocks.first].layer,
                        setup.model.blocks[plan.blocks.end - 1].layer, need_text(need)));
  if (plan.berths) {
    text += field("", fmt::format("keeps at least {} of each layer, and all those of {}",
                                  count_text(*plan.berths, "expert"),
                                  count_text(plan.whole_layers, "layer")));
  }
  return text;
}

// `user` is the command whose plan it is.
std::string describe_plan(const Setup& setup, const Capacity& capacity, std::string_view user) {
  if (!fits_in_memory(setup.device, setup.model, capacity)) {
    return "\n" + field(user, "does not fit");
  }
  std::string text = "\n" + field(user, placement_text(setup.device, setup.model, capacity));
  text += field("  steps", fmt::format("of up to {}, with {} and keys and values in {}",
                                       count_text(capacity.step_tokens, "token"),
                                       count_text(capacity.slots, "slot"),
                                       cache_type_name(capacity.cache_type)));
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    text += stage_lines(setup, capacity, stage);
  }
  return text;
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
  Setup setup(options, tell, Purpose::plan);
  const ModelDescription& model = setup.model;
  // The server's comes first, since it needs the most cards.
  const std::optional<Capacity> served =
      is_gpu(setup.device.kind) ? std::optional(setup.plan(serving_demand(kParallelOnGpu)))
                                : std::nullopt;
  const Capacity capacity =
      setup.plan({.positions = {1}, .growth = kMaxContext, .step_tokens = kMaxContext});
  std::string text = field("model", model.name) + field("family", model.family);
  text += field(
      "shape", fmt::format("{}, hidden size {}, vocabulary {}, {}",
                           count_text(model.layers(), "layer"), model.hidden_size, model.vocab_size,
                           model.final_norm.bias.empty() ? "RMS norm" : "LayerNorm"));
  text += model.streams > 1 ? field("streams", std::to_string(model.streams)) : "";
  text +=
      field("weights", fmt::format("{}, of which a token reads {}", size_text(weight_bytes(model)),
                                   size_text(weight_bytes_per_token(model))));
  if (model.draft_head) {
    text += field("MTP head", size_text(draft_head_bytes(model)) + " of those, for drafts");
  }
  text += field("device", device_text(setup.device, setup.policy.tier));
  if (!setup.device.why_no_gpu.empty()) {
    text += field("no GPU", setup.device.why_no_gpu);
  }
  const KernelLists lists = list_kernels(setup, capacity);
  text += describe_memory(setup, capacity);
  if (served) {
    text += describe_plan(setup, capacity, "generate") + describe_plan(setup, *served, "serve");
  }
  text += describe_crossovers(setup.policy);
  text += lists.empty() ? "" : "\nkernels are listed with their blocks x the warps of each\n";
  text += "\nembedding and output head\n" + matrix_line("embedding", *model.embedding);
  text += linear_lines(weights_of(model.final_mix));
  text += model.head.weight == model.embedding ? matrix_line("head", *model.embedding, "  tied")
                                               : linear_line("head", model.head);
  text += kernel_lines(nullptr, setup.policy, lists, model.operations().size());
  print(text + describe_layers(model, setup.policy, lists));
  return 0;
}

}  // namespace moerun::cli
