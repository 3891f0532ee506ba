#include "runner/setup.h"

#include <algorithm>
#include <utility>

#include "backend/tuning_file.h"
#include "base/count_text.h"
#include "base/fail.h"
#include "base/size_text.h"
#include "base/thread_pool.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/quantized_copy.h"
#include "engine/draft_choice.h"
#include "engine/placement.h"
#include "model/facts.h"
#include "runner/download_check.h"

namespace moerun {
namespace {

bool has_gpu() {
  return is_gpu(find_device("auto").kind);
}

bool imagines_card(const ModelOptions& options, Purpose purpose) {
  return purpose == Purpose::plan && options.gpu_memory && options.device != "cpu" &&
         options.device != "reference" && !has_gpu();
}

// As many as the request names.
Device imagined_cards(std::string_view request, std::int64_t bytes) {
  Device device = imagined_device(bytes);
  for (int ordinal = 1; ordinal <= std::ranges::count(request, ','); ++ordinal) {
    device.cards.emplace_back(Card(device.cards.front())).ordinal = ordinal;
    device.name += " + " + device.cards.front().name;
    device.free_bytes += bytes;
  }
  return device;
}

Device device_for(const ModelOptions& options, bool is_imagined) {
  if (is_imagined) {
    return imagined_cards(options.device, *options.gpu_memory);
  }
  Device device = find_device(options.device, options.threads);
  device.memory_cap = options.gpu_memory;
  return device;
}

KernelPolicy policy_for(const Device& device) {
  return tuned_policy(tuning_file_path(), device, overrides_from_environment());
}

Checkpoint locate(const ModelOptions& options, const Device& device) {
  if (options.synthetic) {
    return "";
  }
  if (options.quantize) {
    if (const auto copy = hub::find_quantized_copy(options.model, options.quantize->name())) {
      return *copy;
    }
  }
  return locate_model(options.model, ModelFiles::all, require_supported,
                      [&](const Checkpoint& unfinished, std::int64_t bytes) {
                        require_room_for_download(options, device, unfinished, bytes);
                      });
}

void warn_of_format(const Setup& setup) {
  const std::optional<Quantization>& quantize = setup.options.quantize;
  if (quantize && setup.expert_format() != format_name(quantize->feed_forward)) {
    setup.tell(
        fmt::format("warning: the feed-forward stays {}: {} applies only to float matrices whose "
                    "width is a multiple of {}",
                    setup.expert_format(), quantize->name(), quantize->feed_forward.group));
  } else if (quantize && !setup.options.synthetic && !quantize->warning().empty()) {
    setup.tell(quantize->warning());
  }
}

// The head must send no experts to the host, leave an agent its context, and be able to gain.
bool keeps_draft_head(const Device& device, const ModelDescription& model, const Capacity& with,
                      const Capacity& without) {
  return fits_in_memory(device, model, with) &&
         with.has_experts_on_host() == without.has_experts_on_host() &&
         with.context >= std::min(without.context, kAgentContext) &&
         can_head_gain(draft_costs(device.kind, with, model));
}

// Leaves the next plan an eighth less of each card.
void lower_cap(Device& device) {
  const std::int64_t free = std::ranges::max(device.cards, {}, &Card::free_bytes).free_bytes;
  device.memory_cap = std::min(device.memory_cap.value_or(free), free) / 8 * 7;
}

}  // namespace

Setup::Setup(const ModelOptions& given, Teller teller, Purpose purpose)
    : options(given),
      tell(std::move(teller)),
      is_imagined(imagines_card(given, purpose)),
      device(device_for(given, is_imagined)),
      policy(policy_for(device)),
      checkpoint(locate(given, device)),
      with_draft_head(given.draft == DraftMode::automatic || given.draft == DraftMode::mtp
                          ? WithDraftHead::if_any
                          : WithDraftHead::no),
      model(describe(given.context.value_or(0))) {
  if (given.draft == DraftMode::mtp && !model.draft_head) {
    fail("{} has no MTP head that moerun can use{}{}", model.name,
         model.why_no_draft_head.empty() ? "" : ": ", model.why_no_draft_head);
  }
  if (given.device == "auto" && is_gpu(device.kind)) {
    device = device_that_runs(model, device);
    policy = policy_for(device);
  }
  if (given.context > model.max_context) {
    tell(fmt::format("warning: {} was made for a context of {} tokens, not {}", model.name,
                     model.max_context, *given.context));
  }
}

ModelDescription Setup::describe(int context) const {
  if (options.synthetic) {
    return load_synthetic(*options.synthetic, options.layers, options.quantize, context,
                          with_draft_head);
  }
  ModelDescription described =
      load_checkpoint(checkpoint, options.quantize, context, with_draft_head);
  if (!std::filesystem::exists(options.model)) {
    described.name = options.model;  // A snapshot's folder is named by its commit.
  }
  return described;
}

Capacity Setup::plan(Demand demand) {
  demand.context = options.context;
  demand.cache_type = options.cache_type;
  if (options.draft != DraftMode::off) {
    demand.step_tokens =
        std::max(demand.step_tokens, most_drafted_rows(std::ssize(demand.positions)));
  }
  if (options.draft != DraftMode::automatic || !model.draft_head) {
    return plan_with_cards(demand);
  }
  std::optional<DraftHead> head = std::exchange(model.draft_head, std::nullopt);
  Capacity without = plan_with_cards(demand);
  model.draft_head = std::move(head);
  Capacity with = plan_capacity(device, model, demand);
  if (keeps_draft_head(device, model, with, without)) {
    return with;
  }
  with_draft_head = WithDraftHead::no;
  model.draft_head.reset();
  return without;
}

Capacity Setup::plan_with_cards(const Demand& demand) {
  Capacity capacity = plan_capacity(device, model, demand);
  const bool may_add_cards = options.device == "auto" && is_gpu(device.kind) && !is_imagined;
  while (may_add_cards && capacity.stage_count() < model.layers() &&
         (capacity.has_experts_on_host() || !fits_in_memory(device, model, capacity)) &&
         add_next_card(device)) {
    policy = policy_for(device);
    capacity = plan_capacity(device, model, demand);
  }
  return capacity;
}

LoadedModel Setup::load(const Demand& demand) {
  if (!device.why_no_gpu.empty()) {
    tell("using the CPU: " + device.why_no_gpu);
  }
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    refresh_memory(device);  // A download may have taken an hour.
    const Capacity capacity = plan(demand);
    require_memory(device, model, capacity);
    // With experts on the host, few slots are the plan and no shortage.
    if (capacity.slots < demand.parallel && !capacity.has_experts_on_host()) {
      tell(fmt::format("warning: the free memory holds {} at once, not {}",
                       count_text(capacity.slots, "sequence"), demand.parallel));
    }
    if (attempt == 1) {
      warn_of_format(*this);
      tell(fmt::format("loading {} ({}, {}) on {}", model.name, expert_format(),
                       size_text(weight_bytes(model)), device_text(device, policy.tier)));
    }
    if (is_gpu(device.kind)) {
      tell("plan: " + placement_text(device, model, capacity));
    }
    try {
      return {capacity, make_backend(device, options.context ? model : describe(capacity.context),
                                     capacity, policy)};
    } catch (const OutOfMemory&) {
      if (attempt == kAttempts) {
        throw;
      }
      tell("warning: the GPU has less room than it reported, so the plan shrinks");
      lower_cap(device);
    }
  }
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
