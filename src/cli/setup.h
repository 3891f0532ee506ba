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
  explicit Setup(const ModelOptions& options);

  // The capacity for a demand, within the user's context.
  [[nodiscard]] Capacity plan(Demand demand) const;

  // Checks that the memory is there, and loads the weights.
  [[nodiscard]] std::unique_ptr<Backend> load(const Capacity& capacity) const;

  // As "cpu: AMD EPYC 9654, avx2, 8 threads".
  [[nodiscard]] std::string device_text() const;

  // The name of the experts' format, or of the feed-forward's in a dense model.
  [[nodiscard]] std::string expert_format() const;

  Device device;
  KernelPolicy policy;
  std::optional<int> context;
  std::filesystem::path folder;  // Empty for a synthetic model.
  ModelDescription model;
};

// The overrides with one more, given as VAR=VALUE.
KernelOverrides with_assignment(KernelOverrides overrides, std::string_view assignment);

}  // namespace moerun::cli
