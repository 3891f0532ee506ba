#include "backend/gpu/pass.h"

#include <fmt/format.h>

#include "backend/gpu/stream_mix.h"

namespace moerun::gpu {

Pass::Pass(const PassSetting& setting, const StageTables& tables, const DeviceNorm& norm)
    : setting_(setting),
      tables_(tables),
      dense_path_(choose_product_path(setting.policy, tokens())),
      start_(tables.start),
      norm_(norm) {
  ResidualStream& stream = start_.stream;
  stream.width = tables.hidden_size;
  stream.stride = round_up(stream.width, kTileColumns);
  stream.values = scratch_rows<float>(stream.stride);
  stream.normed = scratch_rows<Bf16>(stream.stride);
  stream.squares = scratch_rows<float>(stream.stride / kStripRows);
  if (tables.streams > 1) {
    const int width = tables.streams * stream.width;
    streams_ = {tables.streams, scratch_rows<float>(width), scratch_rows<Bf16>(width),
                scratch_rows<float>(kMaxStreams)};
  }
  stream_bytes_ = setting_.workspace.used();
  start_.rows = step().rows;
  start_.turns = scratch_rows<Turn>(start_.pairs);
  if (tables.has_branch_sums) {
    start_.branch_results = scratch_rows<float>(stream.stride);
    branch_sums_ = scratch_rows<float>(stream.stride);
    router_input_ = scratch_rows<Bf16>(stream.stride);
  }
  shared_scratch_bytes_ = setting_.workspace.used();
}

Product Pass::product_by(const PackedMatrix& weights, const Bf16* input) const {
  Product product;
  product.weights = weights;
  product.tokens = tokens();
  product.path = dense_path_;
  product.input = input;
  return product;
}

float* Pass::project(const Projections& projections, ProductPath path, Order order,
                     const Bf16* input) {
  auto* const all = scratch_rows<float>(projections.stride);
  float* out = all;
  for (const PackedMatrix& weights : projections.matrices) {
    Product product = product_by(weights, input);
    product.path = path;
    product.order = out != all                        ? Order::follows
                    : projections.matrices.size() > 1 ? Order::leads
                                                      : order;
    product.out = out;
    product.out_stride = projections.stride;
    project(product);
    out += weights.rows();
  }
  return all;
}

void Pass::project(Product product) {
  const ResidualStream& stream = start_.stream;
  product.reads_stream = true;
  if (product.input != nullptr) {
    multiply(product);
    return;
  }
  // A LayerNorm is more than a factor.
  if (is_tiled(card(), product) || norm_.bias != nullptr) {
    complete_norm();
  }
  product.input = stream.normed;
  product.order = follows_side_pass_ ? Order::follows : product.order;
  if (is_factor_pending()) {
    product.factor = {stream.squares, stream.stride / kStripRows, stream.width, norm_.epsilon};
  }
  multiply(product);
}

void Pass::complete_norm() {
  if (is_factor_pending()) {
    launch(AddAndNormalize{start_.stream, norm_, {}}, stream_shape());
    setting_.is_factor_pending = false;
  }
}

const Bf16* Pass::normed_by(const DeviceNorm& norm) {
  if (has_router_input_) {
    return router_input_;
  }
  ResidualStream stream = start_.stream;
  stream.normed = scratch_rows<Bf16>(stream.stride);
  launch(AddAndNormalize{stream, norm, {}}, stream_shape());
  return stream.normed;
}

const Bf16* Pass::sum_routed(const Product& product) {
  const int width = product.weights.rows();
  const ResidualStream sum{scratch_rows<float>(width), scratch_rows<Bf16>(width),
                           scratch_rows<float>(width / kStripRows), width, width};
  if (product.mode == ProductMode::fused) {
    launch(SumParts{{sum, {}, {}}}, row_shape(width));  // Zeros, for the product to add to.
  }
  if (const StoredParts parts = add_or_store(product, sum, 1); parts.count > 0) {
    launch(SumParts{{sum, {}, parts}}, row_shape(width));
  }
  return sum.normed;
}

void Pass::add_early(const Product& product) {
  const ResidualStream stream =
      unread_stream(frame_.is_plain ? start_.stream.values : start_.branch_results);
  const float scale = frame_.is_plain ? frame_.scale : 1;
  const std::int64_t before = setting_.workspace.used();
  if (const StoredParts parts = add_or_store(product, stream, scale); parts.count > 0) {
    launch(AddAndNormalize{stream, norm_, parts, scale}, stream_shape());
  }
  setting_.workspace.rewind(before);
}

void Pass::keep_staging(std::int64_t bytes) {
  staging_ = scratch<std::uint8_t>(bytes);
  shared_scratch_bytes_ = setting_.workspace.used();
}

void Pass::start_streams(const std::optional<PackedMix>& mix) {
  spread(SpreadResult::Way::copied, {}, mix);
}

void Pass::begin_branch(const BranchFrame& frame) {
  frame_ = frame;
  setting_.workspace.rewind(shared_scratch_bytes_);
  if (is_rehearsal()) {
    notes_.emplace_back();
  }
}

void Pass::end_branch(const Product& product) {
  norm_ = frame_.next;
  has_router_input_ = frame_.next_router.gain != nullptr;
  if (product.tokens == 0) {
    spread(SpreadResult::Way::unused, {}, frame_.next_mix);
    return;
  }
  if (streams_.count > 1) {
    const StoredParts parts = add_or_store(product, start_.stream, frame_.scale);
    spread(SpreadResult::Way::injected, parts, frame_.next_mix);
    return;
  }
  if (frame_.is_plain) {
    const StoredParts parts = add_or_store(product, start_.stream, frame_.scale);
    setting_.is_factor_pending = parts.count == 0;
    if (parts.count > 0) {
      launch(AddAndNormalize{start_.stream, norm_, parts, frame_.scale}, stream_shape());
    }
    return;
  }
  const StoredParts parts = add_or_store(product, unread_stream(start_.branch_results), 1);
  setting_.is_factor_pending = false;
  launch(CloseBranch{{start_.stream, norm_, parts, frame_.scale},
                     start_.branch_results,
                     branch_sums_,
                     frame_.is_first,
                     frame_.is_last,
                     frame_.after_branch,
                     frame_.after_block,
                     frame_.stream_scale,
                     frame_.next_router,
                     router_input_},
         stream_shape());
}

Pass Pass::begin_side_pass(const StageTables& tables, const DeviceNorm& norm) const {
  PassSetting setting = setting_;
  setting.workspace.rewind(shared_scratch_bytes_);
  setting.is_factor_pending = false;
  return {setting, tables, norm};
}

void Pass::end_side_pass(const Pass& side) {
  setting_.workspace = side.setting_.workspace;
  shared_scratch_bytes_ = setting_.workspace.used();
  follows_side_pass_ = true;
}

// With few tokens, every load of a row is in flight at once. With many, smaller blocks pack better.
LaunchShape Pass::row_shape(int width) const {
  constexpr int kFewTokens = 128;
  const int fours = width / 4;
  const int threads =
      tokens() <= kFewTokens && fours <= kMaxStreamThreads ? fours : ceil_div(fours, kStreamFours);
  return {{tokens()}, round_up(threads, kWarpLanes)};
}

void Pass::spread(SpreadResult::Way way, const StoredParts& parts,
                  const std::optional<PackedMix>& mix) {
  LaunchShape shape = stream_shape();
  shape.blocks.y = tokens() * streams_.count <= card().multiprocessors ? streams_.count : 1;
  launch(SpreadResult{{start_.stream, norm_, parts, frame_.scale}, streams_, way}, shape);
  if (mix) {
    setting_.workspace.rewind(shared_scratch_bytes_);
    mix_streams(*this, *mix);
  }
}

void Pass::note(const char* kernel, const LaunchShape& shape) {
  if (kernel == nullptr) {
    return;
  }
  const Blocks& blocks = shape.blocks;
  notes_.back().push_back(
      fmt::format("{} {}x{}", kernel, blocks.x * blocks.y * blocks.z, shape.threads / kWarpLanes));
}

void Pass::multiply(const Product& product) {
  const ProductPlan plan = plan_product(card(), product);
  std::visit([&](const auto& job) { launch(job, plan.shape); }, plan.job);
}

ResidualStream Pass::unread_stream(float* values) {
  ResidualStream stream = start_.stream;
  stream.values = values;
  stream.normed = scratch_rows<Bf16>(stream.stride);
  stream.squares = scratch_rows<float>(stream.stride / kStripRows);
  return stream;
}

StoredParts Pass::add_or_store(Product product, const ResidualStream& stream, float scale) {
  const int most_rows = std::max(tokens() * product.routing.token_rows,
                                 std::min(tokens() * kMostColumnParts, kMostRowsOfColumnParts));
  auto* const parts = scratch<float>(std::int64_t{most_rows} * stream.stride);
  product.column_parts = column_parts(card(), product);
  const int count = product.routing.token_rows * product.column_parts;
  const bool is_written = product.mode == ProductMode::routed;
  if (!is_written && !is_tiled(card(), product)) {
    product.ending = Ending::residual;
    product.scale = scale;
    product.stream = stream;
    product.next_gain = product.next_gain == nullptr ? norm_.gain : product.next_gain;
    multiply(product);
    return {};
  }
  product.out = parts;
  product.out_stride = stream.stride;
  // Many tokens' parts are the most that prefill writes. Their sum is rounded for its next use too.
  const bool is_rounded = product.routing.token_rows > 1 && is_tiled(card(), product);
  if (is_rounded) {
    product.ending = Ending::rounded;
    product.inner = reinterpret_cast<Bf16*>(parts);
  }
  multiply(product);
  return {parts, is_written ? product.routed.weights : nullptr, count, is_rounded};
}

}  // namespace moerun::gpu
