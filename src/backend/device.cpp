#include "backend/device.h"

#include "backend/cpu/cpu.h"
#include "backend/gpu/gpu.h"
#include "backend/host_info.h"
#include "backend/reference/reference.h"
#include "base/fail.h"
#include "base/parse_number.h"

namespace moerun {
namespace {

Device host_device(DeviceKind kind) {
  Device device;
  device.kind = kind;
  device.name = processor_name();
  device.best_tier = kind == DeviceKind::cpu ? cpu::best_tier() : Tier::portable;
  device.free_bytes = free_host_bytes();
  return device;
}

Device gpu_device(std::optional<DeviceKind> kind, int ordinal) {
  Device device;
  device.kind = gpu::built_kind(kind);
  const Card& card = device.cards.emplace_back(gpu::find_card(ordinal));
  device.name = card.name;
  device.best_tier = card.best_tier;
  device.free_bytes = card.free_bytes;
  return device;
}

Device best_device() {
  try {
    return gpu_device(std::nullopt, 0);
  } catch (const Error& error) {
    Device device = host_device(DeviceKind::cpu);
    device.why_no_gpu = error.what();
    return device;
  }
}

struct GpuName {
  DeviceKind kind;
  int ordinal;
};

// Reads "cuda", "cuda:N", "hip" or "hip:N".
std::optional<GpuName> gpu_name(std::string_view request) {
  const std::size_t colon = request.find(':');
  const int ordinal = colon == std::string_view::npos
                          ? 0
                          : parse_number<int>(request.substr(colon + 1)).value_or(-1);
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::hip}) {
    if (ordinal >= 0 && request.substr(0, colon) == device_kind_name(kind)) {
      return GpuName{kind, ordinal};
    }
  }
  return std::nullopt;
}

Device named_device(std::string_view request) {
  if (request == "auto") {
    return best_device();
  }
  if (request == "cpu" || request == "reference") {
    return host_device(request == "cpu" ? DeviceKind::cpu : DeviceKind::reference);
  }
  if (const std::optional<GpuName> name = gpu_name(request)) {
    return gpu_device(name->kind, name->ordinal);
  }
  fail("unknown device '{}': use auto, cuda, cuda:N, hip, hip:N, cpu or reference", request);
}

}  // namespace

bool is_device_name(std::string_view request) {
  return request == "auto" || request == "cpu" || request == "reference" ||
         gpu_name(request).has_value();
}

Device find_device(std::string_view request, int threads) {
  Device device = named_device(request);
  device.threads = threads;
  return device;
}

MemoryNeed memory_need(const Device& device, const ModelDescription& model,
                       const Capacity& capacity) {
  if (is_gpu(device.kind)) {
    return gpu::memory_need(device, model, capacity);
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
