#pragma once

#include "backend/gpu/kernels/tiers.h"
#include "backend/gpu/step_input.h"
#include "backend/gpu/workspace.h"

namespace moerun::gpu {

// What is on the device between steps.
struct DeviceState {
  DeviceModel model;
  Caches caches;
  Scratch scratch;
};

// Launches the kernels of one step. It reads nothing back, so a graph can record it.
class Forward {
 public:
  Forward(Queue& queue, const DeviceState& state, const KernelPolicy& policy,
          const StepLists& step);

  // The embedding and all layers.
  void run_layers();

  // Writes the logits of the listed rows to the sampler's buffer.
  void run_head(const StepRow* rows, int count);

  // That the last block of experts took.
  [[nodiscard]] MoePath moe_path() const { return moe_path_; }

 private:
  void embed();

  void mix(const DeviceLayer& layer, const Caches::Layer& cache);

  // From the projections to `mixed`. Returns the factor that is left for the output's product.
  PendingFactor run_core(const DeviceMixer& mixer, AttentionBlock block,
                         const Caches::Layer& cache);
  PendingFactor run_core(const DeviceMixer& mixer, GatedConvolution job,
                         const Caches::Layer& cache);
  PendingFactor run_core(const DeviceMixer& mixer, Recurrence recurrence,
                         const Caches::Layer& cache);
  void bind(DeviceConvolution& convolution, const DeviceMixer& mixer,
            const Caches::Layer& cache) const;

  void feed_forward(const DeviceFeedForward& block, const DeviceNorm& next);
  void run_experts(const ExpertStack& stack, MoePath path, const DeviceNorm* next);

  // Runs gate and up, and returns the product by down.
  Product widen(const PackedMlp& mlp, Product routed, ProductPath path);

  // Multiply the normalized stream.
  void project(const Projections& projections, float* out, ProductPath path);
  void project(Product product, ProductPath path);

  // Applies a pending factor in a kernel of its own.
  void complete_norm();

  // Adds a product to the stream, and applies the next norm. With none, the normalized stream stays
  // as it was.
  void add(Product product, ProductPath path, const DeviceNorm* next);

  [[nodiscard]] bool is_tiled(const Product& product, ProductPath path) const;
  void launch(const Product& product, ProductPath path);

  Queue& queue_;
  const DeviceModel& model_;
  const Caches& caches_;
  const Scratch& scratch_;
  const KernelPolicy& policy_;
  const TierKernels& kernels_;
  StepLists step_;
  ProductPath dense_path_;
  MoePath moe_path_ = MoePath::none;
  DeviceNorm norm_;  // That `normed` was made with.
  bool is_factor_pending_ = false;
  int* expert_counts_;  // Of the next stack of experts.
};

}  // namespace moerun::gpu
