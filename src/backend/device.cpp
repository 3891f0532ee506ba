#include "backend/device.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "backend/cpu/cpu.h"
#include "backend/gpu/gpu.h"
#include "backend/host_info.h"
#include "backend/reference/reference.h"
#include "base/fail.h"
#include "base/parse_number.h"
#include "base/size_text.h"

namespace moerun {
namespace {

Device host_device(DeviceKind kind) {
  Device device;
  device.kind = kind;
  device.name = processor_name();
  device.best_tier = kind == DeviceKind::cpu ? cpu::best_tier() : Tier::portable;
  return device;
}

void add_card(Device& device, const Card& card) {
  const bool is_first = device.cards.empty();
  device.name += (is_first ? "" : " + ") + card.name;
  device.best_tier = is_first ? card.best_tier : std::min(device.best_tier, card.best_tier);
  device.cards.push_back(card);
}

Device gpu_device(std::optional<DeviceKind> kind, std::span<const int> ordinals) {
  Device device;
  device.kind = gpu::built_kind(kind);
  for (const int ordinal : ordinals) {
    add_card(device, gpu::find_card(ordinal));
  }
  return device;
}

Device best_device() {
  try {
    return gpu_device(std::nullopt, std::array{0});
  } catch (const Error& error) {
    Device device = host_device(DeviceKind::cpu);
    device.why_no_gpu = error.what();
    return device;
  }
}

struct GpuNames {
  DeviceKind kind = DeviceKind::cuda;
  std::vector<int> ordinals;
};

// Reads "cuda", "cuda:N", "hip" or "hip:N", or several of one kind with commas between.
std::optional<GpuNames> gpu_names(std::string_view request) {
  GpuNames names{request.starts_with("hip") ? DeviceKind::hip : DeviceKind::cuda, {}};
  for (const auto part : std::views::split(request, ',')) {
    const std::string_view name(part.begin(), part.end());
    const std::size_t colon = name.find(':');
    names.ordinals.push_back(colon == std::string_view::npos
                                 ? 0
                                 : parse_number<int>(name.substr(colon + 1)).value_or(-1));
    if (names.ordinals.back() < 0 || name.substr(0, colon) != device_kind_name(names.kind)) {
      return std::nullopt;
    }
  }
  return names.ordinals.empty() ? std::nullopt : std::optional(names);
}

Device named_device(std::string_view request) {
  if (request == "auto") {
    return best_device();
  }
  if (request == "cpu" || request == "reference") {
    return host_device(request == "cpu" ? DeviceKind::cpu : DeviceKind::reference);
  }
  if (const std::optional<GpuNames> names = gpu_names(request)) {
    return gpu_device(names->kind, names->ordinals);
  }
  fail(
      "unknown device '{}': use auto, cuda, cuda:N, hip, hip:N, cpu or reference, or cards as in "
      "cuda:0,cuda:1",
      request);
}

}  // namespace

bool is_device_name(std::string_view request) {
  return request == "auto" || request == "cpu" || request == "reference" ||
         gpu_names(request).has_value();
}

Device find_device(std::string_view request, int threads) {
  Device device = named_device(request);
  device.threads = threads;
  refresh_memory(device);
  return device;
}

Device device_that_runs(const ModelDescription& model, const Device& device) {
  constexpr std::string_view kAdvice = ": use --device cpu";  // It ends every such refusal.
  if (!is_gpu(device.kind)) {
    return device;
  }
  try {
    stage_need(device, model, {.context = 1, .pages = 1, .step_tokens = 1}, 0);
    return device;
  } catch (const Error& error) {
    const std::string_view refusal = error.what();
    if (!refusal.ends_with(kAdvice)) {
      throw;
    }
    Device cpu = find_device("cpu", device.threads);
    cpu.why_no_gpu = refusal.substr(0, refusal.size() - kAdvice.size());
    return cpu;
  }
}

bool add_next_card(Device& device) {
  constexpr std::int64_t kUsefulBytes = std::int64_t{3} << 30;
  for (int ordinal = device.cards.back().ordinal + 1; ordinal < gpu::count_cards(); ++ordinal) {
    try {
      // A card without tensor cores would take them from the others too.
      const Card card = gpu::find_card(ordinal);
      if (!card.shares_host_memory && card.free_bytes >= kUsefulBytes &&
          (card.best_tier != Tier::portable || device.best_tier == Tier::portable)) {
        add_card(device, card);
        refresh_memory(device);
        return true;
      }
    } catch (const Error&) {
      continue;  // This build has no kernels for it, or it is taken.
    }
  }
  return false;
}

void refresh_memory(Device& device) {
  device.host_free_bytes = free_host_bytes();
  device.free_bytes = device.cards.empty() ? device.host_free_bytes : 0;
  std::set<int> counted;
  for (Card& card : device.cards) {
    card.free_bytes = gpu::find_card(card.ordinal).free_bytes;
    device.free_bytes += counted.insert(card.ordinal).second ? card.free_bytes : 0;
  }
}

Device imagined_device(std::int64_t bytes) {
  Device device;
  device.kind = DeviceKind::cuda;
  add_card(device, {.name = fmt::format("a card of {}", size_text(bytes)),
                    .best_tier = Tier::sm80,
                    .multiprocessors = 46,
                    .shared_bytes = 99 << 10,
                    .free_bytes = bytes});
  device.free_bytes = bytes;
  device.host_free_bytes = std::int64_t{1} << 50;
  device.memory_cap = bytes;
  return device;
}

MemoryNeed stage_need(const Device& device, const ModelDescription& model, const Capacity& capacity,
                      int stage) {
  return gpu::memory_need(device.cards.at(stage), model, capacity, stage);
}

MemoryNeed memory_need(const Device& device, const ModelDescription& model,
                       const Capacity& capacity) {
  if (is_gpu(device.kind)) {
    MemoryNeed all;
    for (int stage = 0; stage < capacity.stage_count(); ++stage) {
      const MemoryNeed own = stage_need(device, model, capacity, stage);
      all = {all.weights + own.weights, all.cache + own.cache, all.scratch + own.scratch,
             all.host + own.host,       all.slot + own.slot,   all.page + own.page};
    }
    return all;
  }
  if (device.kind == DeviceKind::cpu) {
    return cpu::memory_need(model, capacity);
  }
  return reference::memory_need(model, capacity);
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  if (is_gpu(device.kind)) {
    return gpu::make_backend(device, model, capacity, policy);
  }
  if (device.kind == DeviceKind::cpu) {
    return cpu::make_backend(device, model, capacity, policy);
  }
  return reference::make_backend(device, model, capacity, policy);
}

}  // namespace moerun
