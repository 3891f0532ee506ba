// The kernels that each tier has in a form of its own. All others are shared.
#pragma once

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/product.h"
#include "backend/gpu/kernels/recurrence.h"

namespace moerun::gpu {

using LaunchProduct = void(Queue& queue, const Product& product);
using FillsTiles = bool(const Queue& queue, const Product& product);
using LaunchDecodeAttention = void(Queue& queue, DecodeAttention attention, int rows, bool is_deep);
using LaunchPrefillAttention = void(Queue& queue, const PrefillAttention& attention, int tiles);
using LaunchRecurrentScan = void(Queue& queue, const RecurrentScan& job, int sequences, int chunks);

struct TierKernels {
  // Streams the weights once for each row. With routing, this is the fused or the gather path.
  LaunchProduct* vector_product;
  // These two read the weights once for each tile of rows, and with routing are the grouped path.
  // The first has a residual ending only if it is dense.
  LaunchProduct* batch_product;
  LaunchProduct* tiled_product;
  FillsTiles* fills_tiles;  // Whether a product is large enough for the second.
  LaunchDecodeAttention* decode_attention;
  LaunchPrefillAttention* prefill_attention;
  LaunchRecurrentScan* recurrent_scan;
};

const TierKernels& kernels_of(Tier tier);

// For sm80 and sm90.
namespace tensor {
LaunchProduct launch_vector_product;
LaunchProduct launch_batch_product;
LaunchProduct launch_tiled_product;
FillsTiles fills_tiles;
LaunchDecodeAttention launch_decode_attention;
LaunchPrefillAttention launch_prefill_attention;
LaunchRecurrentScan launch_recurrent_scan;
}  // namespace tensor

namespace portable {
LaunchProduct launch_vector_product;
LaunchProduct launch_batch_product;
LaunchDecodeAttention launch_decode_attention;
LaunchPrefillAttention launch_prefill_attention;
LaunchRecurrentScan launch_recurrent_scan;
}  // namespace portable

}  // namespace moerun::gpu
