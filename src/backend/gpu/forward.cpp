#include "backend/gpu/forward.h"

namespace moerun::gpu {

Forward::Forward(Queue& queue, const DeviceState& state, const KernelPolicy& policy,
                 const StepLists& step)
    : queue_(queue),
      model_(state.model),
      caches_(state.caches),
      scratch_(state.scratch),
      policy_(policy),
      step_(step),
      dense_path_(choose_product_path(policy, step.shape.tokens)) {}

void Forward::run_layers() {
  embed();
  for (std::size_t layer = 0; layer < model_.layers.size(); ++layer) {
    attend(layer);
    feed_forward(layer);
  }
}

void Forward::run_head(const StepRow* rows, int count) {
  Product head;
  head.weights = model_.head;
  head.tokens = count;
  head.input_rows = rows;
  head.scale = model_.logit_scale;
  head.out = scratch_.sampler.logits;
  head.out_stride = scratch_.sampler.stride;
  project(head, choose_product_path(policy_, count));
}

const DeviceNorm& Forward::norm_after(std::size_t layer) const {
  return layer + 1 < model_.layers.size() ? model_.layers[layer + 1].mixer_norm : model_.final_norm;
}

void Forward::embed() {
  norm_ = model_.layers.front().mixer_norm;
  const int counts = static_cast<int>(model_.layers.size()) * scratch_.most_experts;
  launch_embedding(queue_,
                   {.table = model_.embedding,
                    .scale = model_.embedding_scale,
                    .rows = step_.rows,
                    .last_sampled = scratch_.sampler.last_sampled,
                    .stream = scratch_.stream,
                    .norm = norm_,
                    .frequencies = model_.frequencies,
                    .pairs = model_.rope_pairs,
                    .amplitude = model_.rope_amplitude,
                    .rotations = scratch_.rotations,
                    .expert_counts = scratch_.expert_counts,
                    .expert_counts_size = counts},
                   step_.shape.tokens);
}

void Forward::attend(std::size_t layer) {
  const DeviceAttention& attention = model_.layers[layer].attention;
  AttentionBlock block = attention.block;
  block.layout = caches_.layers[layer].layout;
  block.cache = caches_.layers[layer].pages;
  block.page_tables = caches_.page_tables;
  block.table_stride = caches_.table_stride;
  block.rotations = scratch_.rotations;
  block.projected = scratch_.projected;
  block.mixed = scratch_.mixed;

  Product projection;
  projection.tokens = step_.shape.tokens;
  projection.out = scratch_.projected;
  projection.out_stride = (block.heads + 2 * block.kv_heads) * block.head_size;
  for (const PackedMatrix& weights : attention.projections) {
    projection.weights = weights;
    project(projection, dense_path_);
    projection.out += weights.rows();
  }

  if (step_.shape.single_rows > 0) {
    launch_decode_attention(
        queue_, {block, step_.single_rows, scratch_.attention_partials, scratch_.attention_arrivals},
        step_.shape.single_rows);
  }
  if (step_.shape.query_tiles > 0) {
    launch_prefill_attention(queue_, {block, step_.query_tiles, scratch_.queries},
                             step_.shape.query_tiles);
  }

  Product output;
  output.weights = attention.output;
  output.tokens = step_.shape.tokens;
  output.input = scratch_.mixed;
  add_dense(output, model_.layers[layer].feed_forward_norm);
}

void Forward::feed_forward(std::size_t layer) {
  const DeviceFeedForward& block = model_.layers[layer].feed_forward;
  const int tokens = step_.shape.tokens;
  Product down;
  down.weights = block.down;
  down.tokens = tokens;
  down.input = scratch_.inner;
  if (!block.router) {
    run_gate_up(block, down, dense_path_);
    add_dense(down, norm_after(layer));
    return;
  }

  const MoePath path = choose_moe_path(policy_, block.width, tokens).path;
  Product router;
  router.weights = *block.router;
  router.tokens = tokens;
  router.out = scratch_.scores;
  router.out_stride = block.routing.stride;
  project(router, dense_path_);

  down.routing = block.routing;
  down.routing.scores = scratch_.scores;
  down.routing.counts = scratch_.expert_counts + layer * scratch_.most_experts;
  down.routing.distinct_total = scratch_.distinct_experts;
  if (path == MoePath::fused) {
    run_gate_up(block, down, ProductPath::vector);
    add_at_once(down, norm_after(layer));
    return;
  }
  down.routed = scratch_.routed;
  launch_route(queue_, {down.routing, down.routed, tokens});
  const ProductPath products = path == MoePath::grouped ? ProductPath::tiled : ProductPath::vector;
  run_gate_up(block, down, products);
  add_through_parts(down, products, norm_after(layer));
}

void Forward::run_gate_up(const DeviceFeedForward& block, const Product& routed, ProductPath path) {
  Product gate_up = routed;
  gate_up.weights = block.gate_up;
  gate_up.ending = Ending::gated;
  gate_up.inner = scratch_.inner;
  gate_up.activation = block.activation;
  project(gate_up, path);
}

void Forward::project(Product product, ProductPath path) {
  if (lacks_norm_factor_ && path == ProductPath::tiled) {
    launch_add_and_normalize(queue_, {.stream = scratch_.stream, .norm = norm_}, step_.shape.tokens);
    lacks_norm_factor_ = false;
  }
  product.input = scratch_.stream.normed;
  product.stream = scratch_.stream;
  product.applies_norm = lacks_norm_factor_;
  product.norm = norm_;
  launch(product, path);
}

void Forward::add_at_once(Product product, const DeviceNorm& next) {
  product.ending = Ending::residual;
  product.scale = model_.residual_scale;
  product.stream = scratch_.stream;
  product.norm = next;
  launch_vector_product(queue_, product);
  norm_ = next;
  lacks_norm_factor_ = true;
}

void Forward::add_through_parts(Product product, ProductPath path, const DeviceNorm& next) {
  product.out = scratch_.parts;
  product.out_stride = scratch_.stream.stride;
  launch(product, path);
  launch_add_and_normalize(queue_,
                           {.stream = scratch_.stream,
                            .norm = next,
                            .parts = scratch_.parts,
                            .weights = product.routed.weights,
                            .parts_per_token = product.routing.top_k,
                            .scale = model_.residual_scale},
                           product.tokens);
  norm_ = next;
  lacks_norm_factor_ = false;
}

void Forward::add_dense(const Product& product, const DeviceNorm& next) {
  if (dense_path_ == ProductPath::vector) {
    add_at_once(product, next);
  } else {
    add_through_parts(product, dense_path_, next);
  }
}

void Forward::launch(const Product& product, ProductPath path) {
  if (path == ProductPath::vector) {
    launch_vector_product(queue_, product);
  } else {
    launch_tiled_product(queue_, product);
  }
}

}  // namespace moerun::gpu
