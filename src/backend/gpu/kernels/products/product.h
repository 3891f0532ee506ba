// Products of packed weights with bf16 activations.
#pragma once

#include <numbers>

#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/formats/packed_matrix.h"
#include "backend/gpu/kernels/routing/routing.h"
#include "backend/gpu/kernels/stream/residual.h"
#include "backend/kernel_choice.h"
#include "model/formulas.h"

namespace moerun::gpu {

// Which rows of the input a product reads, and which experts multiply them.
enum class ProductMode : std::uint8_t {
  dense,   // A row for each token.
  picked,  // The tokens that `input_rows` lists.
  fused,   // Each token's routed rows, which the products choose from the scores themselves.
  routed,  // The routed rows that a Route has written out.
};

// What becomes of a product's sums, after the bias.
enum class Ending : std::uint8_t {
  store,      // out[row] = scale * sums, in f32.
  gated,      // inner[row] = activation(even sums, odd sums), in bf16.
  rounded,    // inner[row] = sums, in bf16.
  activated,  // inner[row] = activation(out[row], sums), with no gate if `out` is null.
  residual,   // stream[token] += scale * the weighted sum over the token's experts.
};

// An Activation, whose sigmoid is 1 / (1 + 2^(g * (linear + cubic * g * g))).
struct DeviceActivation {
  DeviceActivation() = default;
  explicit DeviceActivation(const Activation& source)
      : linear(-std::numbers::log2e_v<float> *
               (source.curve == Curve::gelu ? kGeluLinear : source.sharpness)),
        cubic(source.curve == Curve::gelu ? -std::numbers::log2e_v<float> * kGeluCubic : 0),
        limit(source.limit),
        up_offset(source.up_offset),
        curve(source.curve) {}

  // Ending::gated is on the path of most models, so it has only the curves of this one form.
  static constexpr bool is_gate_times_sigmoid(Curve curve) {
    return curve == Curve::swish || curve == Curve::gelu;
  }

  float linear = 0;
  float cubic = 0;
  float limit = 0;
  float up_offset = 0;
  Curve curve = Curve::swish;
};

// Siblings are consecutive products of which none reads what another writes, so they can overlap.
// A product can also follow a whole side pass.
enum class Order : std::uint8_t { alone, leads, follows };

// For one token's vector products, whose experts may not all be on the card yet. The blocks of the
// first product that reads the stream copy the whole of each such expert.
struct ExpertFetch {
  const std::uint8_t* const* sources = nullptr;  // As ExpertCache::sources; null if all are there.
  int expert_bytes = 0;
};

// A row of the result is a token or, with routing, a routed row.
struct Product {
  PackedMatrix weights;
  int tokens = 0;
  ProductMode mode = ProductMode::dense;
  ProductPath path = ProductPath::vector;
  Order order = Order::alone;

  const Bf16* input = nullptr;  // [rows, weights.columns()]
  bool reads_stream = false;    // If so, a token's routed rows share its row of the input.
  const StepRow* input_rows = nullptr;

  Routing routing;
  RoutedRows routed;
  ExpertFetch fetch;

  Ending ending = Ending::store;
  float scale = 1;
  float* out = nullptr;
  int out_stride = 0;
  Bf16* inner = nullptr;  // [rows, the feed-forward's width]
  DeviceActivation activation;

  // For a vector product alone: if set, the last strip's sums are stored there, [rows, kStripRows].
  float* last_strip_out = nullptr;

  // For a dense tiled product that stores: so many equal parts of the columns have blocks of their
  // own, and `out` is [rows, column_parts, out_stride].
  int column_parts = 1;
  int part_tiles = 0;  // The plan fills it in.

  // The tiled product takes none of these.
  PendingFactor factor;  // Of the input.
  ResidualStream stream;
  const float* next_gain = nullptr;  // Of the norm that follows a residual ending.

  [[nodiscard]] MOERUN_HOST_DEVICE bool is_routed() const { return mode >= ProductMode::fused; }
  [[nodiscard]] MOERUN_HOST_DEVICE bool scales_inputs() const {
    return reads_stream && is_routed() && routing.rule == RouterRule::sigmoid_on_input;
  }
};

// The five kernels of the tensor tiers, and the two of `portable`. product_plan.cpp picks one, and
// fills in its fields. A warp's ring holds this many bundles.
constexpr int kRingBundles = 4;

// What a vector product needs to start on its weights. It comes first among the kernel's arguments,
// since each further line of those is a miss that the first loads would wait for.
struct Slicing {
  int chosen_rows = 0;     // A token's routed rows whose experts the router decides.
  int expert_shift = 0;    // From a later row's rank to its expert.
  int ranks = 1;           // A token's experts that a block has in flight.
  int slices = 1;          // Warps that share a strip of one expert.
  int slices_inverse = 0;  // Times 256 and rounded up, which divides any warp's index exactly.
  int slice_tiles = 0;     // Tiles of each.
  int slice_bytes = 0;     // And its shared memory.
  std::uint8_t ending_warp = 0;  // The last. It may have no slice.
  bool uses_bulk_copies = false;
  bool starts_early = false;       // Before the kernel ahead has ended.
  bool starts_next_early = false;  // So that a mixer or a router can load meanwhile.
};

// Streams the weights once for each row: the fused and gather paths.
struct VectorProduct : Slicing, Product {
  static constexpr const char* kName = "vector product";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kMaxSlices = 16;  // The warps of a block.
};

struct PlainVectorProduct : VectorProduct {
  static constexpr const char* kName = "plain vector product";
  static constexpr KernelSet kKernels = KernelSet::portable;
};

// Streams them once for a band of a few rows. It has a residual ending only if it is dense. Shared
// memory holds a panel of the band's columns, the rings, and the sums that the cluster sends.
struct BatchProduct : Product {
  static constexpr const char* kName = "batch product";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kBandRows = 32;
  // Experts here have few rows, but for a shared one, whose blocks would end long after the others.
  static constexpr int kRoutedBandRows = 16;
  static constexpr int kMaxWarps = 8;
  static constexpr int kRowPadding = 16;  // Bytes, so that eight rows fall in different banks.
  static constexpr int kOctetBytes = kWarpLanes * 4 * sizeof(float);  // Sums of a strip by 8 rows.

  int band_rows = 0;    // The most in a band.
  int warp_strips = 1;  // That a warp takes, one after another.
  int slice_tiles = 0;  // Of a strip, for each block of the cluster.
  int ring_places = 0;  // The ring's depth, or all the bundles that a warp has if that is fewer.
  bool uses_bulk_copies = false;
  int panel_bytes = 0;
  int sums_offset = 0;
};

// A dense product of up to eight rows, with too few strips to give each warp its own. A block has
// some strips, and its warps split their columns. Shared memory holds the input, and then the
// rings.
struct OctetProduct : Product {
  static constexpr const char* kName = "octet product";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kRows = 8;
  static constexpr int kMaxWarps = 16;

  int block_strips = 1;
  int slices = 1;       // Warps that share a strip.
  int slice_tiles = 0;  // Tiles of each.
  int slice_bytes = 0;  // And its ring.
  int row_bytes = 0;    // Of the input.
  bool uses_bulk_copies = false;
  bool starts_next_early = false;

  static constexpr bool takes(DecoderKind decoder) { return facts_of(decoder).is_tuned; }
};

struct PlainBatchProduct : Product {
  static constexpr const char* kName = "plain batch product";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kBandRows = 16;
  static constexpr int kWarps = 4;
  static constexpr int kWarpStrips = 2;  // So that a load of the input serves 16 multiplications.
};

struct TiledShape {
  const char* name;
  int band_rows;
  int warp_strips;
  int warps;
  int blocks_on_sm;
  bool uses_wgmma;
  bool needs_tuned_decoder;
};

// mma.sync reads the input through each warp, so there a warp takes two strips.
enum class TiledKind : std::uint8_t { wgmma_small, wgmma_large, mma_small, mma_large };
constexpr TiledShape kTiledShapes[] = {{"small wgmma tiled product", 64, 1, 8, 3, true, false},
                                       {"large wgmma tiled product", 128, 1, 8, 2, true, false},
                                       {"small mma tiled product", 64, 2, 4, 3, false, true},
                                       {"large mma tiled product", 64, 2, 8, 2, false, false}};

// The product of prefill, for bands of many rows.
struct TiledProduct : Product {
  static constexpr KernelSet kKernels = KernelSet::tensor;

  TiledKind kind = TiledKind::mma_large;

  [[nodiscard]] const char* name() const { return kTiledShapes[static_cast<int>(kind)].name; }
};

// For enough bands to fill Hopper's SMs. There is a block for each SM.
struct PersistentProduct : Product {
  static constexpr const char* kName = "persistent product";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kBandRows = 128;
  static constexpr int kStrips = 16;  // That a block takes at once.
  static constexpr int kWarps = kStrips / 2 + 4;

  int strip_groups = 0;

  // Weights that need no unpacking would make ptxas wait for each product.
  static constexpr bool takes(DecoderKind decoder) {
    return facts_of(decoder).is_tuned && decoder != DecoderKind::bf16;
  }
};

void launch_kernel(Queue& queue, const PersistentProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const VectorProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PlainVectorProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const OctetProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const BatchProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PlainBatchProduct& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const TiledProduct& job, const LaunchShape& shape);

}  // namespace moerun::gpu
