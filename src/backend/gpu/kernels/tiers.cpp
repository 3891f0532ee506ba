#include "backend/gpu/kernels/tiers.h"

namespace moerun::gpu {

const TierKernels& kernels_of([[maybe_unused]] Tier tier) {
#if MOERUN_TENSOR_TIERS
  static constexpr TierKernels kTensor{.vector_product = tensor::launch_vector_product,
                                       .batch_product = tensor::launch_batch_product,
                                       .tiled_product = tensor::launch_tiled_product,
                                       .fills_tiles = tensor::fills_tiles,
                                       .decode_attention = tensor::launch_decode_attention,
                                       .prefill_attention = tensor::launch_prefill_attention,
                                       .recurrent_scan = tensor::launch_recurrent_scan};
  if (tier != Tier::portable) {
    return kTensor;
  }
#endif
  static constexpr TierKernels kPortable{
      .vector_product = portable::launch_vector_product,
      .batch_product = portable::launch_batch_product,
      .tiled_product = nullptr,
      .fills_tiles = [](const Queue&, const Product&) { return false; },
      .decode_attention = portable::launch_decode_attention,
      .prefill_attention = portable::launch_prefill_attention,
      .recurrent_scan = portable::launch_recurrent_scan};
  return kPortable;
}

}  // namespace moerun::gpu
