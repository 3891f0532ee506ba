#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/device.h"

namespace moerun::gpu {

// A build has one kind of GPU backend or none. Each throws an Error that says why it has none, or
// why no GPU, or that one, can be used.
DeviceKind built_kind(std::optional<DeviceKind> wanted);
int count_cards();
Card find_card(int ordinal);

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

// The rest work in any build.

MemoryNeed memory_need(const Card& card, const ModelDescription& model, const Capacity& capacity,
                       int stage);

// The kernels of a step, with their blocks and warps: a line for each operation, and then the
// head's.
std::vector<std::string> list_kernels(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy,
                                      int sequences, int tokens_of_each);

}  // namespace moerun::gpu
