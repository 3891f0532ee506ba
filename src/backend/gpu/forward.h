#pragma once

#include "backend/gpu/kernels/product.h"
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

 private:
  // The norm that reads the stream after a layer.
  [[nodiscard]] const DeviceNorm& norm_after(std::size_t layer) const;

  void embed();
  void attend(std::size_t layer);
  void feed_forward(std::size_t layer);
  void run_gate_up(const DeviceFeedForward& block, const Product& routed, ProductPath path);

  // Multiplies the normalized stream.
  void project(Product product, ProductPath path);

  // Adds a product to the stream, in its own kernel or through `parts`, and applies the next norm.
  void add_at_once(Product product, const DeviceNorm& next);
  void add_through_parts(Product product, ProductPath path, const DeviceNorm& next);
  void add_dense(const Product& product, const DeviceNorm& next);

  void launch(const Product& product, ProductPath path);

  Queue& queue_;
  const DeviceModel& model_;
  const Caches& caches_;
  const Scratch& scratch_;
  const KernelPolicy& policy_;
  StepLists step_;
  ProductPath dense_path_;
  DeviceNorm norm_;               // That `normed` was made with.
  bool lacks_norm_factor_ = false;  // See ResidualStream.
};

}  // namespace moerun::gpu
