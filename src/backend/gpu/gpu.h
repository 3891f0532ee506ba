#pragma once

#include <memory>

#include "backend/device.h"

namespace moerun::gpu {

// Throws an Error that says why this GPU cannot be used, as it does in a build without CUDA.
Device find_device(int ordinal);

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity);

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

}  // namespace moerun::gpu
