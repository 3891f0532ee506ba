#include "runner/setup.h"

#include <utility>

#include "backend/tuning_file.h"
#include "base/count_text.h"
#include "base/size_text.h"
#include "base/thread_pool.h"
#include "checkpoint/hub/hub.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun {

Setup::Setup(const ModelOptions& given, Teller teller)
    : options(given),
      tell(std::move(teller)),
      device(find_device(given.device, given.threads)),
      policy(tuned_policy(tuning_file_path(), device, overrides_from_environment())),
      checkpoint(given.synthetic ? ""
                                 : locate_model(given.model, ModelFiles::all, require_supported)),
      model(describe(given.context.value_or(0))) {}

ModelDescription Setup::describe(int context) const {
  if (options.synthetic) {
    return load_synthetic(*options.synthetic, options.layers, options.quantize, context);
  }
  ModelDescription described = load_checkpoint(checkpoint, options.quantize, context);
  if (!std::filesystem::exists(options.model)) {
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
  if (options.quantize && expert_format() != format_name(options.quantize->feed_forward)) {
    tell(fmt::format(
        "warning: the feed-forward stays {}: {} applies only to float matrices whose "
        "width is a multiple of {}",
        expert_format(), options.quantize->name(), options.quantize->feed_forward.group));
  } else if (options.quantize && !options.synthetic && !options.quantize->warning().empty()) {
    tell(options.quantize->warning());
  }
  tell(fmt::format("loading {} ({}, {}) on {}", model.name, expert_format(),
                   size_text(weight_bytes(model)), device_text(device, policy.tier)));
  if (options.context) {
    return make_backend(device, model, capacity, policy);
  }
  return make_backend(device, describe(capacity.context), capacity, policy);
}

LoadedEngine Setup::load_engine(const Capacity& capacity, int parallel) const {
  if (!device.why_no_gpu.empty()) {
    tell(fmt::format("using the CPU: {}", device.why_no_gpu));
  }
  LoadedEngine loaded;
  loaded.backend = load(capacity);
  loaded.engine = std::make_unique<Engine>(*loaded.backend, device.kind, capacity, model, parallel);
  return loaded;
}

std::string Setup::expert_format() const {
  return format_name(main_mlp(model).up.weight->format());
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

}  // namespace moerun
