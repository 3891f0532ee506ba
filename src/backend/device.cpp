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

Device best_device() {
  try {
    return gpu::find_device(0);
  } catch (const Error& error) {
    Device device = host_device(DeviceKind::cpu);
    device.why_no_gpu = error.what();
    return device;
  }
}

// The N of "cuda:N", or 0 for "cuda".
std::optional<int> cuda_ordinal(std::string_view request) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!request.starts_with(kPrefix)) {
    return request == "cuda" ? std::optional(0) : std::nullopt;
  }
  const std::optional<int> ordinal = parse_number<int>(request.substr(kPrefix.size()));
  return ordinal >= 0 ? ordinal : std::nullopt;
}

Device named_device(std::string_view request) {
  if (request == "auto") {
    return best_device();
  }
  if (request == "cpu" || request == "reference") {
    return host_device(request == "cpu" ? DeviceKind::cpu : DeviceKind::reference);
  }
  if (const std::optional<int> ordinal = cuda_ordinal(request)) {
    return gpu::find_device(*ordinal);
  }
  if (request == "hip") {
    fail("this moerun has no hip backend: use --device cpu");
  }
  fail("unknown device '{}': use auto, cuda, cuda:N, cpu or reference", request);
}

}  // namespace

bool is_device_name(std::string_view request) {
  return request == "auto" || request == "cpu" || request == "reference" || request == "hip" ||
         cuda_ordinal(request).has_value();
}

Device find_device(std::string_view request, int threads) {
  Device device = named_device(request);
  device.threads = threads;
  return device;
}

MemoryNeed memory_need(const Device& device, const ModelDescription& model,
                       const Capacity& capacity) {
  if (device.kind == DeviceKind::cuda) {
    return gpu::memory_need(model, capacity);
  }
  if (device.kind == DeviceKind::cpu) {
    return cpu::memory_need(model, capacity);
  }
  return reference::memory_need(model, capacity);
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  if (device.kind == DeviceKind::cuda) {
    return gpu::make_backend(device, model, capacity, policy);
  }
  if (device.kind == DeviceKind::cpu) {
    return cpu::make_backend(device, model, capacity, policy);
  }
  return reference::make_backend(device, model, capacity, policy);
}

}  // namespace moerun
