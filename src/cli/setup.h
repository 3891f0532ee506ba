// From the flags that commands share to a model on a device.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "backend/device.h"
#include "cli/commands.h"
#include "engine/capacity.h"

namespace moerun::cli {

// Making one finds the device, fetches the files and checks them, but reads no weights.
struct Setup {
  explicit Setup(const ModelOptions& flags);

  // The capacity for a demand, within the user's context.
  [[nodiscard]] Capacity plan(Demand demand) const;

  // Checks that the memory is there, and loads the weights.
  [[nodiscard]] std::unique_ptr<Backend> load(const Capacity& capacity) const;

  // The name of the experts' format, or of the feed-forward's in a dense model.
  [[nodiscard]] std::string expert_format() const;

  // The model as it runs within a context, which LongRoPE depends on; 0 for the model's own.
  [[nodiscard]] ModelDescription describe(int context) const;

  ModelOptions options;
  Device device;
  KernelPolicy policy;
  std::filesystem::path folder;  // Empty for a synthetic model.
  ModelDescription model;
};

// As "cpu: AMD EPYC 9654, avx2, 8 threads".
std::string device_text(const Device& device, Tier tier);

void warn_of_sharing(const Device& device);

// The overrides with one more, given as VAR=VALUE.
KernelOverrides with_assignment(KernelOverrides overrides, std::string_view assignment);

}  // namespace moerun::cli
