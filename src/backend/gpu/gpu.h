#pragma once

#include <memory>
#include <optional>

#include "backend/device.h"

namespace moerun::gpu {

// A build has one kind of GPU backend or none, and an empty `kind` takes that one. Throws an Error
// that says why this GPU cannot be used.
Device find_device(std::optional<DeviceKind> kind, int ordinal);

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity);

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

}  // namespace moerun::gpu
