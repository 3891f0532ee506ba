// The tensor tiers' products for one decoder. The build compiles tensor.cuh once for each.
#pragma once

#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

template <DecoderKind kKind>
struct TensorProducts {
  static void launch(Queue& queue, const VectorProduct& job, const LaunchShape& shape);
  static void launch(Queue& queue, const OctetProduct& job, const LaunchShape& shape);
  static void launch(Queue& queue, const BatchProduct& job, const LaunchShape& shape);
  static void launch(Queue& queue, const TiledProduct& job, const LaunchShape& shape);
  static void launch(Queue& queue, const PersistentProduct& job, const LaunchShape& shape);
};

}  // namespace moerun::gpu
