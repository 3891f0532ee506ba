#pragma once

#include <memory>

#include "backend/device.h"

namespace moerun::cpu {

// The highest tier that this processor runs.
Tier best_tier();

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity);

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

}  // namespace moerun::cpu
