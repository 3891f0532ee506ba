// Finds the device that the user named, and makes its backend.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "backend/card.h"
#include "model/description.h"

namespace moerun {

struct Device {
  DeviceKind kind = DeviceKind::reference;
  int threads = 0;  // On the host; 0 for the default.
  std::string name;
  Tier best_tier = Tier::portable;
  std::int64_t free_bytes = 0;  // When it was found.
  std::vector<Card> cards{};    // One for each stage, of a GPU.
  std::int64_t host_free_bytes = 0;
  std::optional<std::int64_t> memory_cap{};  // For each card, with CUDA's own share.
  std::string why_no_gpu{};                  // Set if `auto` took the CPU.
};

// Whether the request names a device at all, usable or not.
bool is_device_name(std::string_view request);

// `request` is auto, cuda, cuda:N, hip, hip:N, cpu or reference, or several GPUs with commas
// between. Throws an Error that says why a device that was asked for cannot be used; `auto` takes
// the CPU then.
Device find_device(std::string_view request, int threads = 0);

// For `auto`: the device itself, unless it is a GPU whose kernels lack something that the model
// needs. Then it is the CPU, with that reason.
Device device_that_runs(const ModelDescription& model, const Device& device);

// Gives a GPU device the machine's next card that can be used, if there is one.
bool add_next_card(Device& device);

// Reads the free memory again.
void refresh_memory(Device& device);

// A consumer card of that size, in a machine with any amount of RAM, for planning alone.
Device imagined_device(std::int64_t bytes);

// The bytes that a backend on the device needs.
struct MemoryNeed {
  std::int64_t weights = 0;
  std::int64_t cache = 0;
  std::int64_t scratch = 0;
  std::int64_t host = 0;  // Of experts that a GPU keeps there, which are no part of the total.
  std::int64_t slot = 0;  // On a GPU, what each takes of the cache.
  std::int64_t page = 0;

  [[nodiscard]] std::int64_t total() const { return weights + cache + scratch; }
};

MemoryNeed memory_need(const Device& device, const ModelDescription& model,
                       const Capacity& capacity);

// On one of a GPU device's cards.
MemoryNeed stage_need(const Device& device, const ModelDescription& model, const Capacity& capacity,
                      int stage);

// Reads and repacks the weights. The description need not outlive the call.
std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy);

}  // namespace moerun
