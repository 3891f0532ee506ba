// From a user's options to a model on a device.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "backend/device.h"
#include "checkpoint/checkpoint.h"
#include "engine/capacity.h"
#include "engine/engine.h"
#include "runner/options.h"

namespace moerun {

// Takes a line for the user: a warning, or news of what takes time.
using Teller = std::function<void(std::string_view line)>;

struct LoadedEngine {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Engine> engine;  // On that backend.
};

// Making one finds the device, fetches the files and checks them, but reads no weights.
struct Setup {
  Setup(const ModelOptions& given, Teller teller);

  // The capacity for a demand, within the user's context.
  [[nodiscard]] Capacity plan(Demand demand) const;

  // Checks that the memory is there, and loads the weights.
  [[nodiscard]] std::unique_ptr<Backend> load(const Capacity& capacity) const;

  // As `load`, for replies, of which `parallel` may run at once. Says why no GPU is in use.
  [[nodiscard]] LoadedEngine load_engine(const Capacity& capacity, int parallel) const;

  // The name of the experts' format, or of the feed-forward's in a dense model.
  [[nodiscard]] std::string expert_format() const;

  // The model as it runs within a context, which LongRoPE depends on; 0 for the model's own.
  [[nodiscard]] ModelDescription describe(int context) const;

  ModelOptions options;
  Teller tell;
  Device device;
  KernelPolicy policy;
  Checkpoint checkpoint;  // Empty for a synthetic model.
  ModelDescription model;
};

// As "cpu: AMD EPYC 9654, avx2, 8 threads".
std::string device_text(const Device& device, Tier tier);

}  // namespace moerun
