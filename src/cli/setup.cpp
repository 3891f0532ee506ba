#include "cli/setup.h"

#include "backend/tuning_file.h"
#include "base/fail.h"
#include "base/thread_pool.h"
#include "checkpoint/hub/hub.h"
#include "cli/console.h"
#include "engine/generation_config.h"
#include "model/load.h"

namespace moerun::cli {

SamplingRule SamplingOptions::applied_to(SamplingRule rule) const {
  for (const auto& [index, value] : parameters) {
    rule.*kSamplingParameters.at(index).field = value;
  }
  rule.top_k = top_k.value_or(rule.top_k);
  rule.seed = seed.value_or(rule.seed);
  return rule;
}

Setup::Setup(const ModelOptions& flags)
    : options(flags),
      device(find_device(flags.device, flags.threads)),
      policy(tuned_policy(tuning_file_path(), device, overrides_from_environment())),
      folder(flags.synthetic ? "" : locate_model(flags.model, ModelFiles::all)),
      model(describe(flags.context.value_or(0))) {}

ModelDescription Setup::describe(int context) const {
  if (options.synthetic) {
    return load_synthetic(*options.synthetic, options.layers, options.quantize, context);
  }
  ModelDescription described = load_checkpoint(folder, options.quantize, context);
  if (!std::filesystem::is_directory(options.model)) {
    described.name = options.model;  // A snapshot's folder is named by its commit.
  }
  return described;
}

Capacity Setup::plan(Demand demand) const {
  demand.context = options.context;
  const Capacity capacity = plan_capacity(device, model, demand);
  if (capacity.context > model.max_context) {
    tell(fmt::format("warning: {} was made for a context of {} tokens, not {}", model.name,
                     model.max_context, capacity.context));
  }
  if (capacity.slots < demand.parallel) {
    tell(fmt::format("warning: the free memory holds {} at once, not {}",
                     count_text(capacity.slots, "sequence"), demand.parallel));
  }
  return capacity;
}

std::unique_ptr<Backend> Setup::load(const Capacity& capacity) const {
  require_memory(device, model, capacity);
  tell(fmt::format("loading {} ({}, {}) on {}", model.name, expert_format(),
                   size_text(weight_bytes(model)), device_text(device, policy.tier)));
  if (options.context) {
    return make_backend(device, model, capacity, policy);
  }
  return make_backend(device, describe(capacity.context), capacity, policy);
}

std::string Setup::expert_format() const {
  for (const Layer& layer : model.layers) {
    if (const auto* routed = std::get_if<RoutedExperts>(&layer.feed_forward)) {
      return format_name(routed->experts.gate.weight->format());
    }
  }
  return format_name(std::get<GatedMlp>(model.layers.at(0).feed_forward).gate.weight->format());
}

std::string device_text(const Device& device, Tier tier) {
  std::string text = fmt::format("{}: {}", device_kind_name(device.kind), device.name);
  if (device.kind == DeviceKind::reference) {
    return text;
  }
  if (is_gpu(device.kind)) {
    return fmt::format("{}, {}", text, tier_name(tier));
  }
  const int threads = device.threads > 0 ? device.threads : default_thread_count();
  return fmt::format("{}, {}, {}", text, tier_name(tier), count_text(threads, "thread"));
}

void warn_of_sharing(const Device& device) {
  tell(fmt::format("warning: another process is using {}, so timings cannot be trusted",
                   device.name));
}

KernelOverrides with_assignment(KernelOverrides overrides, std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) {
    fail("'{}' is not VAR=VALUE, as in MOERUN_FUSED_MOE=0", assignment);
  }
  overrides.set(assignment.substr(0, equals), assignment.substr(equals + 1));
  return overrides;
}

}  // namespace moerun::cli
