// The thresholds here were measured on an H100 and an H200.
#include "backend/gpu/product_plan.h"

#include <algorithm>
#include <optional>

namespace moerun::gpu {
namespace {

constexpr int kRouterStrips = kMaxExperts / kStripRows;
constexpr int kInputTileBytes = kTileColumns * sizeof(Bf16);  // Of one row of the input.

int bundle_tiles(const PackedMatrix& weights) {
  return facts_of(weights.format.decoder).bundle_tiles;
}

int bundle_bytes(const PackedMatrix& weights) {
  return weights.format.bytes_of(bundle_tiles(weights));
}

int result_rows(const Product& product) {
  return product.tokens * product.routing.token_rows;
}

int rows_of_expert(const Product& product) {
  return result_rows(product) / product.routing.stack_experts();
}

// The most that any routing gives: each expert that has rows may end in a short band.
int most_bands(const Product& product, int band_rows) {
  const int rows = result_rows(product);
  return (rows + std::min(rows, product.routing.stack_experts()) * (band_rows - 1)) / band_rows;
}

// How many blocks there are for each hundred SMs.
int load_percent(const Features& card, int blocks) {
  return static_cast<int>(std::int64_t{blocks} * 100 / card.multiprocessors);
}

// So that the kernel after it can load meanwhile. A router's scores are read before a wait, so it
// cannot. Nor does gate and up gain by it.
bool starts_next_early(const Product& product) {
  const bool may_be_router =
      product.ending == Ending::store && product.weights.strips <= kRouterStrips;
  return product.order == Order::alone && !product.is_routed() && !may_be_router &&
         product.ending != Ending::gated;
}

// The vector product.

constexpr int kMostWarps = VectorProduct::kMaxSlices;
constexpr int kWarpsOfSm = 2 * kMostWarps;

int warps_of_down(const Features& card, int strips, int ranks) {
  // An SM has the shared memory for two blocks of eight warps, or three of six.
  const bool needs_three = strips > 2 * card.multiprocessors && ranks <= 2;
  return std::clamp(ranks, needs_three ? 6 : 8, kMostWarps);
}

// Each warp repeats the top-k and starts its ring empty, so strips are split only to fill SMs.
int warps_of_routed_up(const Features& card, const Product& product) {
  constexpr int kBlocksThatFillAnSm = 6;
  const int blocks = ceil_div(product.weights.strips * result_rows(product), card.multiprocessors);
  if (blocks > kBlocksThatFillAnSm) {
    return 1;
  }
  // The blocks of `down` can load early only if their registers fit beside these.
  const int down_strips = product.weights.columns() / kStripRows;
  const int of_down = ceil_div(down_strips, card.multiprocessors) *
                      warps_of_down(card, down_strips, product.routing.token_rows);
  return std::clamp((kWarpsOfSm - of_down) / blocks, 2, 4);
}

// A phase that memory bounds wants small blocks, so that all are resident at once. One that only
// waits for its input wants each warp to have few tiles.
int wanted_warps(const Features& card, const Product& product) {
  const int strips = product.weights.strips;
  const int tiles = product.weights.strip_tiles;
  if (product.ending == Ending::residual) {
    return product.is_routed() ? warps_of_down(card, strips, product.routing.token_rows)
                               : kMostWarps;
  }
  if (product.is_routed()) {
    return product.reads_stream ? warps_of_routed_up(card, product) : 4;
  }
  if (product.mode == ProductMode::picked) {
    return 2;  // An output head has blocks to spare, so each may as well last.
  }
  const int few_strips = product.tokens > 1 ? 8 : 4;
  constexpr int kManyTiles = 64;
  if (strips <= few_strips || (strips <= card.multiprocessors && tiles > kManyTiles)) {
    return kMostWarps;
  }
  const int most_blocks_of_sm = tiles < kManyTiles / 2 ? 2 : 4;
  const bool has_large_blocks = strips <= most_blocks_of_sm * card.multiprocessors &&
                                (tiles > kManyTiles / 2 || !card.next_is_large);
  return product.ending == Ending::store && (strips <= kRouterStrips || has_large_blocks) ? 8 : 4;
}

// Without dependent launch, a warp that prepares the ending would start late on its slice. So one
// more does only that, if all blocks are still resident at once.
bool has_room_for_ending(const Features& card, const Blocks& blocks, int warps) {
  const int of_sm = ceil_div(blocks.x * blocks.y * blocks.z, card.multiprocessors);
  return card.has_tensor_cores && !card.has_clusters && warps < kMostWarps &&
         of_sm * (warps + 1) <= kWarpsOfSm;
}

ProductPlan plan_vector(const Features& card, const Product& product) {
  constexpr int kMaxSharedBytes = 96 << 10;  // Every card with tensor tiers gives a block this.
  const PackedMatrix& weights = product.weights;
  const int bundle = bundle_tiles(weights);
  const int place_bytes =
      card.has_tensor_cores ? bundle * kInputTileBytes + bundle_bytes(weights) : 0;
  const bool adds = product.ending == Ending::residual;
  VectorProduct job{{}, product};
  job.chosen_rows = product.is_routed() ? product.routing.top_k : 0;
  job.expert_shift = product.routing.experts - product.routing.top_k;
  job.starts_next_early = starts_next_early(product);
  job.uses_bulk_copies = card.has_bulk_copies;
  const auto shared_bytes = [&] { return job.ranks * job.slices * job.slice_bytes; };
  int warps = wanted_warps(card, product);
  do {
    job.ranks = adds ? std::min(product.routing.token_rows, warps) : 1;
    job.slice_tiles = round_up(ceil_div(weights.strip_tiles, warps / job.ranks), bundle);
    job.slices = ceil_div(weights.strip_tiles, job.slice_tiles);
    job.slice_bytes = std::min(job.slice_tiles / bundle, kRingBundles) * place_bytes;
    --warps;
  } while (shared_bytes() > kMaxSharedBytes);
  job.slices_inverse = ceil_div(256, job.slices);
  const Blocks blocks{adds ? 1 : product.routing.token_rows, product.tokens, weights.strips};
  warps = job.ranks * job.slices;
  warps += has_room_for_ending(card, blocks, warps) ? 1 : 0;
  job.ending_warp = warps - 1;
  job.starts_early = card.has_clusters;
  const LaunchShape shape{.blocks = blocks,
                          .threads = warps * kWarpLanes,
                          .shared_bytes = shared_bytes(),
                          .is_spread = adds && !product.is_routed() &&
                                       product.tokens * weights.strips <= card.multiprocessors};
  return card.has_tensor_cores ? ProductPlan{job, shape}
                               : ProductPlan{PlainVectorProduct{job}, shape};
}

// The octet product.

// Nothing if the batch product has enough blocks as it is, or the input does not fit.
std::optional<ProductPlan> plan_octet(const Features& card, const Product& product) {
  constexpr int kStaticBytes = 1 << 10;
  constexpr int kMostBlockStrips = OctetProduct::kMaxWarps / 2;
  const PackedMatrix& weights = product.weights;
  OctetProduct job{product};
  job.block_strips = ceil_div(weights.strips, card.multiprocessors);
  if (product.mode != ProductMode::dense || product.tokens > OctetProduct::kRows ||
      !OctetProduct::takes(weights.format.decoder) || job.block_strips > kMostBlockStrips) {
    return std::nullopt;
  }
  const int bundle = bundle_tiles(weights);
  job.slice_tiles =
      round_up(ceil_div(weights.strip_tiles, OctetProduct::kMaxWarps / job.block_strips), bundle);
  job.slices = ceil_div(weights.strip_tiles, job.slice_tiles);
  job.slice_bytes = std::min(job.slice_tiles / bundle, kRingBundles) * bundle_bytes(weights);
  job.row_bytes = weights.strip_tiles * kInputTileBytes + BatchProduct::kRowPadding;
  job.uses_bulk_copies = card.has_bulk_copies;
  job.starts_next_early = starts_next_early(product);
  const int warps = job.block_strips * job.slices;
  const int shared_bytes = product.tokens * job.row_bytes + warps * job.slice_bytes;
  if (shared_bytes + kStaticBytes > card.shared_bytes) {
    return std::nullopt;
  }
  return ProductPlan{job,
                     {.blocks = {ceil_div(weights.strips, job.block_strips)},
                      .threads = warps * kWarpLanes,
                      .shared_bytes = shared_bytes,
                      .is_spread = true}};
}

// The batch product.

// An expert's blocks are mostly small, so that all of a step's are resident at once and share
// memory's bandwidth evenly. A dense product's hold all their weights before the wait where they
// can.
struct BatchBlock {
  int warps;
  int ring_places;
  int least_bundles;  // Of a warp, to be worth the search for its rows.
  int shared_bytes;   // With bundles of up to kUsualBundleBytes.
};
constexpr int kUsualBundleBytes = 2304;
constexpr BatchBlock kRoutedBlock{4, 2, 6, 35 << 10};
constexpr BatchBlock kBusyRoutedBlock{BatchProduct::kMaxWarps, 2, 6, 72 << 10};
constexpr BatchBlock kDenseBlock{BatchProduct::kMaxWarps, kRingBundles, 1, 110 << 10};

const BatchBlock& batch_block(const Features& card, const Product& product) {
  if (!product.is_routed()) {
    return kDenseBlock;
  }
  // With so many rows, small blocks read nearly half as many bytes of input as of weights. Large
  // ones pay if they come in several waves, and an SM holds more than one.
  constexpr int kRowsOfBusyExpert = 6;
  constexpr int kLeastStripsOfSm = 64;
  const bool is_busy =
      rows_of_expert(product) >= kRowsOfBusyExpert &&
      card.shared_bytes >= 2 * kBusyRoutedBlock.shared_bytes &&
      product.routing.experts * product.weights.strips >= kLeastStripsOfSm * card.multiprocessors;
  return is_busy ? kBusyRoutedBlock : kRoutedBlock;
}

// A slice starts at a header, if there are any.
int slice_tiles(const PackedMatrix& weights, int slices) {
  const int multiple = weights.format.header_bytes > 0 ? kSpanTiles : 1;
  return round_up(ceil_div(weights.strip_tiles, slices), multiple);
}

// Halves a dense product's columns until nearly every SM has a block.
int count_slices(const Features& card, const PackedMatrix& weights, int blocks) {
  const int bundles = ceil_div(weights.strip_tiles, bundle_tiles(weights));
  constexpr int kMostBundleBytes = 3500;  // Larger ones leave no room for the cluster's sums.
  constexpr int kNearlyAllPercent = 90;
  const bool has_room = card.has_wgmma || bundle_bytes(weights) <= kMostBundleBytes;
  int slices = 1;
  for (; card.has_clusters && has_room && slices < kMaxClusterBlocks; slices *= 2) {
    const bool leaves_one_empty =
        slice_tiles(weights, 2 * slices) * (2 * slices - 1) >= weights.strip_tiles;
    if (bundles < 2 * slices || leaves_one_empty ||
        load_percent(card, blocks * slices) >= kNearlyAllPercent) {
      break;
    }
  }
  return slices;
}

// The rows of a dense product's bands, which are equal, since it takes as long as its largest.
// Where several would be nearly full, one more saves each warp an octet. That pays if it brings the
// SMs nearer to two blocks each, short of the last places, which clusters cannot all use.
int dense_band_rows(const Features& card, int rows, int blocks_of_band) {
  constexpr int kMostPercentOfClusters = 185;
  constexpr int kFewerRows = BatchProduct::kBandRows - 8;
  const int bands = ceil_div(rows, BatchProduct::kBandRows);
  const int blocks = (bands + 1) * blocks_of_band;
  const bool takes_another = bands > 1 && ceil_div(rows, kFewerRows) == bands + 1 &&
                             blocks > card.multiprocessors &&
                             load_percent(card, blocks) <= kMostPercentOfClusters;
  return ceil_div(rows, takes_another ? bands + 1 : bands);
}

ProductPlan plan_batch(const Features& card, const Product& product) {
  constexpr int kStaticBytes = 2 << 10;
  const PackedMatrix& weights = product.weights;
  const BatchBlock& block = batch_block(card, product);
  const int bundle = bundle_tiles(weights);
  const int bundles = ceil_div(weights.strip_tiles, bundle);

  BatchProduct job{product};
  job.warp_strips = ceil_div(block.least_bundles, bundles);
  const int groups = ceil_div(weights.strips, block.warps * job.warp_strips);
  const int whole_blocks = groups * ceil_div(product.tokens, BatchProduct::kBandRows);
  const int slices = product.is_routed() ? 1 : count_slices(card, weights, whole_blocks);
  job.band_rows = product.is_routed() ? BatchProduct::kRoutedBandRows
                                      : dense_band_rows(card, product.tokens, groups * slices);
  job.slice_tiles = slice_tiles(weights, slices);
  job.uses_bulk_copies = card.has_bulk_copies;

  const int rows = std::min(product.tokens, job.band_rows);
  // Only a tuned decoder's kernel has odd numbers of octets.
  const int octets = round_up(ceil_div(rows, 8), facts_of(weights.format.decoder).is_tuned ? 1 : 2);
  const int sum_bytes =
      slices == 1 ? 0 : BatchProduct::kMaxWarps * octets * BatchProduct::kOctetBytes;
  const auto panel_of = [&](int tiles) {
    return rows * (tiles * kInputTileBytes + BatchProduct::kRowPadding);
  };
  const int least_panel = panel_of(std::min(bundle, job.slice_tiles));
  const int places_bytes = block.warps * bundle_bytes(weights);
  const int more = product.is_routed() ? 2 * (places_bytes - block.warps * kUsualBundleBytes) : 0;
  const int budget =
      std::min(card.shared_bytes - kStaticBytes, block.shared_bytes + std::max(more, 0));
  job.ring_places =
      std::min(block.ring_places, ceil_div(job.slice_tiles, bundle) * job.warp_strips);
  // Each further panel stalls the block, which costs more than a shallow ring.
  if (panel_of(job.slice_tiles) + job.ring_places * places_bytes + sum_bytes > budget) {
    job.ring_places = std::min(job.ring_places, 2);
  }
  const int ring_bytes = job.ring_places * places_bytes;
  const int room = budget - ring_bytes - sum_bytes;
  job.panel_bytes = std::clamp(room, least_panel, panel_of(job.slice_tiles));
  job.sums_offset = job.panel_bytes + ring_bytes;
  const Blocks blocks{groups, most_bands(product, job.band_rows), slices};
  return {job, {blocks, block.warps * kWarpLanes, job.sums_offset + sum_bytes, slices}};
}

ProductPlan plan_plain_batch(const Product& product) {
  using Job = PlainBatchProduct;
  return {Job{product},
          {{ceil_div(product.weights.strips, Job::kWarps * Job::kWarpStrips),
            most_bands(product, Job::kBandRows)},
           Job::kWarps * kWarpLanes}};
}

// The tiled product.

// Whether blocks of this size are enough for most SMs.
bool fills(const Features& card, const Product& product, int band_rows, int strips) {
  const int most_percent = product.is_routed() ? 70 : 55;
  const int blocks = ceil_div(result_rows(product), band_rows) *
                     ceil_div(product.weights.strips, strips) * product.column_parts;
  return load_percent(card, blocks) >= most_percent;
}

// Where it overtakes the batch product, at the shapes of Qwen3, Qwen3.5 and gpt-oss. That is sooner
// for a matrix as tall as an output head, which gives each SM several blocks.
int least_rows(const Features& card, const Product& product) {
  if (product.is_routed()) {
    constexpr int kLeastRowsOfExpert = 11;
    return kLeastRowsOfExpert;
  }
  constexpr int kStripsOfSmIfTall = 32;
  const bool is_tall = product.weights.strips >= kStripsOfSmIfTall * card.multiprocessors;
  return is_tall ? BatchProduct::kBandRows / 2 + 1 : 2 * BatchProduct::kBandRows + 1;
}

bool has_large_bands(const Features& card, const Product& product, int strips) {
  constexpr int kMostRowsForSmallBands = 48;
  return rows_of_expert(product) > kMostRowsForSmallBands && fills(card, product, 128, strips);
}

TiledKind tiled_kind(const Features& card, const Product& product) {
  const bool is_large = has_large_bands(card, product, 8);
  if (card.has_wgmma) {
    return is_large ? TiledKind::wgmma_large : TiledKind::wgmma_small;
  }
  const bool is_tuned = facts_of(product.weights.format.decoder).is_tuned;
  return is_tuned && !is_large ? TiledKind::mma_small : TiledKind::mma_large;
}

// A persistent block's items are large, so a last round that few SMs share in costs much.
bool suits_persistent(const Features& card, const Product& product, int groups) {
  constexpr int kLeastBusyPercent = 80;
  constexpr int kBandRows = PersistentProduct::kBandRows;
  const Routing& routing = product.routing;
  const int routed_bands =
      std::max(ceil_div(product.tokens * routing.top_k, kBandRows), routing.experts);
  const int shared_bands =
      (routing.token_rows - routing.top_k) * ceil_div(product.tokens, kBandRows);
  const int items = groups * (routed_bands + shared_bands);
  return card.has_wgmma && PersistentProduct::takes(product.weights.format.decoder) &&
         has_large_bands(card, product, PersistentProduct::kStrips) &&
         load_percent(card, items) >= kLeastBusyPercent * ceil_div(items, card.multiprocessors);
}

ProductPlan plan_tiled(const Features& card, const Product& product) {
  const int groups = ceil_div(product.weights.strips, PersistentProduct::kStrips);
  if (product.column_parts == 1 && suits_persistent(card, product, groups)) {
    return {PersistentProduct{product, groups},
            {{card.multiprocessors - card.copying_multiprocessors},
             PersistentProduct::kWarps * kWarpLanes}};
  }
  TiledProduct job{product, tiled_kind(card, product)};
  job.part_tiles = product.weights.strip_tiles / product.column_parts;
  const TiledShape& shape = kTiledShapes[static_cast<int>(job.kind)];
  const Blocks blocks{ceil_div(product.weights.strips, shape.warps * shape.warp_strips),
                      most_bands(product, shape.band_rows), product.column_parts};
  return {
      job,
      {.blocks = blocks, .threads = shape.warps * kWarpLanes, .is_spread = !product.is_routed()}};
}

}  // namespace

bool is_tiled(const Features& card, const Product& product) {
  return card.has_tensor_cores && product.path == ProductPath::tiled &&
         rows_of_expert(product) >= least_rows(card, product) && fills(card, product, 64, 8);
}

int column_parts(const Features& card, Product product) {
  if (product.is_routed() || product.factor.is_pending() || is_tiled(card, product)) {
    return 1;
  }
  for (int parts = 2; parts <= kMostColumnParts; parts *= 2) {
    product.column_parts = parts;
    if (product.weights.strip_tiles % (parts * kSpanTiles) == 0 &&
        product.tokens * parts <= kMostRowsOfColumnParts && is_tiled(card, product)) {
      return parts;
    }
  }
  return 1;
}

ProductPlan plan_product(const Features& card, const Product& product) {
  if (product.path == ProductPath::vector) {
    return plan_vector(card, product);
  }
  if (!card.has_tensor_cores) {
    return plan_plain_batch(product);
  }
  if (const std::optional<ProductPlan> plan = plan_octet(card, product)) {
    return *plan;
  }
  return is_tiled(card, product) ? plan_tiled(card, product) : plan_batch(card, product);
}

}  // namespace moerun::gpu
