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
#include "model/load.h"
#include "runner/options.h"

namespace moerun {

// Takes a line for the user: a warning, or news of what takes time.
using Teller = std::function<void(std::string_view line)>;

struct LoadedEngine {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Engine> engine;  // On that backend.
};

struct LoadedModel {
  Capacity capacity;
  std::unique_ptr<Backend> backend;
};

enum class Purpose : std::uint8_t {
  run,
  plan,  // Where there is no GPU, `gpu_memory` then stands for a card of that size.
};

// Making one finds the device, fetches the files and checks them, but reads no weights.
struct Setup {
  Setup(const ModelOptions& given, Teller teller, Purpose purpose = Purpose::run);

  // The capacity for a demand, within the user's context. While a GPU that `auto` found cannot hold
  // the model, this adds the machine's further cards to the device. `--draft auto` gives up
  // the model's draft head here, if that would cost more than it gains.
  [[nodiscard]] Capacity plan(Demand demand);

  // Plans for the memory that is free now, and loads the weights. If a card then has less room than
  // it reported, it tries again with a smaller plan.
  [[nodiscard]] LoadedModel load(const Demand& demand);

  // The name of the experts' format, or of the feed-forward's in a dense model.
  [[nodiscard]] std::string expert_format() const;

  // The model as it runs within a context, which LongRoPE depends on; 0 for the model's own.
  [[nodiscard]] ModelDescription describe(int context) const;

  ModelOptions options;
  Teller tell;
  bool is_imagined = false;  // The device, for Purpose::plan.
  Device device;
  KernelPolicy policy;
  Checkpoint checkpoint;  // Empty for a synthetic model.
  WithDraftHead with_draft_head;
  ModelDescription model;

 private:
  [[nodiscard]] Capacity plan_with_cards(const Demand& demand);
};

// As "cpu: AMD EPYC 9654, avx2, 8 threads".
std::string device_text(const Device& device, Tier tier);

}  // namespace moerun
