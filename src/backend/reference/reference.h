#pragma once

#include <memory>

#include "backend/device.h"

namespace moerun::reference {

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity);

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

}  // namespace moerun::reference
