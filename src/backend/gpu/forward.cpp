#include "backend/gpu/forward.h"

namespace moerun::gpu {

Forward::Forward(Queue& queue, const DeviceState& state, const KernelPolicy& policy,
                 const StepLists& step)
    : queue_(queue),
      model_(state.model),
      caches_(state.caches),
      scratch_(state.scratch),
      policy_(policy),
      kernels_(kernels_of(policy.tier)),
      step_(step),
      dense_path_(choose_product_path(policy, step.shape.tokens)),
      expert_counts_(scratch_.expert_counts) {}

void Forward::run_layers() {
  embed();
  for (std::size_t layer = 0; layer < model_.layers.size(); ++layer) {
    const bool is_last = layer + 1 == model_.layers.size();
    mix(model_.layers[layer], caches_.layers[layer]);
    feed_forward(model_.layers[layer].feed_forward,
                 is_last ? model_.final_norm : model_.layers[layer + 1].mixer_norm);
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

void Forward::embed() {
  norm_ = model_.layers.front().mixer_norm;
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
                    .expert_counts_size = scratch_.expert_counts_size},
                   step_.shape.tokens);
}

void Forward::mix(const DeviceLayer& layer, const Caches::Layer& cache) {
  const DeviceMixer& mixer = layer.mixer;
  project(mixer.inputs, scratch_.projected, dense_path_);
  Product output;
  output.weights = mixer.output;
  output.tokens = step_.shape.tokens;
  output.input = scratch_.mixed;
  output.factor =
      std::visit([&](const auto& core) { return run_core(mixer, core, cache); }, mixer.core);
  add(output, dense_path_, &layer.feed_forward_norm);
}

PendingFactor Forward::run_core(const DeviceMixer& mixer, AttentionBlock block,
                                const Caches::Layer& cache) {
  block.layout = cache.layout;
  block.cache = cache.pages;
  block.page_tables = caches_.page_tables;
  block.table_stride = caches_.table_stride;
  block.rotations = mixer.is_rotary ? scratch_.rotations : nullptr;
  block.projected = scratch_.projected;
  block.queries = scratch_.queries;
  block.mixed = scratch_.mixed;
  if (step_.shape.single_rows > 0) {
    kernels_.decode_attention(queue_, {block, step_.single_rows, scratch_.attention_partials},
                              step_.shape.single_rows, step_.shape.is_deep);
  }
  if (step_.shape.query_tiles > 0) {
    kernels_.prefill_attention(queue_, {block, step_.query_tiles}, step_.shape.query_tiles);
  }
  return {};
}

PendingFactor Forward::run_core(const DeviceMixer& mixer, GatedConvolution job,
                                const Caches::Layer& cache) {
  bind(job, mixer, cache);
  job.mixed = scratch_.mixed;
  if (step_.shape.single_rows > 0) {
    job.runs = step_.single_rows;
    launch_gated_convolution(queue_, job, step_.shape.single_rows);
  }
  if (step_.shape.scan_chunks > 0) {
    job.runs = step_.scan_chunks;
    launch_gated_convolution(queue_, job, step_.shape.scan_chunks);
  }
  return {};
}

PendingFactor Forward::run_core(const DeviceMixer& mixer, Recurrence recurrence,
                                const Caches::Layer& cache) {
  bind(recurrence.convolution, mixer, cache);
  recurrence.states = cache.states;
  recurrence.raw = scratch_.raw;
  recurrence.mixed = scratch_.mixed;
  const StepShape& shape = step_.shape;
  Product output;
  output.weights = mixer.output;
  output.tokens = shape.tokens;
  const bool takes_factor = !is_tiled(output, dense_path_) && mixer.output.bias == nullptr;
  const bool step_finishes = shape.long_sequences == 0 && (recurrence.is_delta || takes_factor);
  if (shape.single_rows > 0) {
    launch_recurrent_step(queue_,
                          {recurrence, step_.single_rows, step_finishes, scratch_.mixed_squares},
                          shape.single_rows);
  }
  if (shape.long_sequences > 0) {
    const RecurrentScan scan{recurrence, step_.long_sequences, step_.scan_chunks,
                             scratch_.convolved, scratch_.chunk_weights};
    launch_scan_convolution(queue_, scan, shape.scan_chunks);
    kernels_.recurrent_scan(queue_, scan, shape.long_sequences, shape.scan_chunks);
  }
  if (!step_finishes) {
    launch_gate_and_norm(queue_, recurrence, shape.tokens);
  } else if (!recurrence.is_delta) {
    return {scratch_.mixed_squares, recurrence.width() / kRowsOfSquare, recurrence.width(),
            recurrence.norm.epsilon};
  }
  return {};
}

void Forward::bind(DeviceConvolution& convolution, const DeviceMixer& mixer,
                   const Caches::Layer& cache) const {
  convolution.history = cache.history;
  convolution.projected = scratch_.projected;
  convolution.stride = mixer.inputs.stride;
}

void Forward::feed_forward(const DeviceFeedForward& block, const DeviceNorm& next) {
  if (!block.is_routed()) {
    const Product down = widen(block.stacks.front().mlp, {}, dense_path_);
    add(down, dense_path_, &next);
    return;
  }
  const MoePath path = choose_moe_path(policy_, block.width, step_.shape.tokens).path;
  // A router is so small that reading it again for each token is quicker than gathering them.
  constexpr int kMostVectorScores = 6144;
  const bool is_small = step_.shape.tokens * block.router.stride <= kMostVectorScores;
  project(block.router, scratch_.scores, is_small ? ProductPath::vector : dense_path_);
  if (block.stacks.size() > 1 && path == MoePath::grouped) {
    complete_norm();  // The second stack may need it, once the first has changed the stream.
  }
  for (const ExpertStack& stack : block.stacks) {
    run_experts(stack, path, &stack == &block.stacks.back() ? &next : nullptr);
  }
}

void Forward::run_experts(const ExpertStack& stack, MoePath path, const DeviceNorm* next) {
  moe_path_ = path;
  Product routed;
  routed.routing = stack.routing;
  routed.routing.scores = scratch_.scores;
  routed.routing.counts = expert_counts_;
  routed.routing.distinct_total = scratch_.distinct_experts;
  expert_counts_ += stack.routing.stack_experts();
  if (path != MoePath::fused) {
    routed.routed = scratch_.routed;
    if (stack.routing.rule != RouterRule::sigmoid_on_input) {
      routed.routed.input_scales = nullptr;
    }
    launch_route(queue_, {routed.routing, routed.routed, step_.shape.tokens});
  }
  const ProductPath products = path == MoePath::grouped ? ProductPath::tiled : ProductPath::vector;
  add(widen(stack.mlp, routed, products), products, next);
}

Product Forward::widen(const PackedMlp& mlp, Product routed, ProductPath path) {
  routed.tokens = step_.shape.tokens;
  Product gate_up = routed;
  gate_up.weights = mlp.gate_up;
  gate_up.ending = Ending::gated;
  gate_up.inner = scratch_.inner;
  gate_up.activation = mlp.activation;
  project(gate_up, path);
  routed.weights = mlp.down;
  routed.input = scratch_.inner;
  return routed;
}

void Forward::project(const Projections& projections, float* out, ProductPath path) {
  Product product;
  product.tokens = step_.shape.tokens;
  product.out = out;
  product.out_stride = projections.stride;
  for (const PackedMatrix& weights : projections.matrices) {
    product.weights = weights;
    project(product, path);
    product.out += weights.rows();
  }
}

void Forward::project(Product product, ProductPath path) {
  const ResidualStream& stream = scratch_.stream;
  // A LayerNorm is more than a factor.
  if (is_tiled(product, path) || norm_.bias != nullptr) {
    complete_norm();
  }
  product.input = stream.normed;
  if (is_factor_pending_) {
    product.factor = {stream.squares, stream.stride / kStripRows, stream.width, norm_.epsilon};
  }
  launch(product, path);
}

void Forward::complete_norm() {
  if (is_factor_pending_) {
    launch_add_and_normalize(queue_, {.stream = scratch_.stream, .norm = norm_},
                             step_.shape.tokens);
    is_factor_pending_ = false;
  }
}

void Forward::add(Product product, ProductPath path, const DeviceNorm* next) {
  const bool at_once = product.routed.weights == nullptr && !is_tiled(product, path);
  const ResidualStream& stream = next == nullptr ? scratch_.unread_stream : scratch_.stream;
  if (next != nullptr) {
    norm_ = *next;
    is_factor_pending_ = at_once;
  }
  if (at_once) {
    product.ending = Ending::residual;
    product.scale = model_.residual_scale;
    product.stream = stream;
    product.next_gain = norm_.gain;
    launch(product, path);
    return;
  }
  product.out = scratch_.parts;
  product.out_stride = stream.stride;
  launch(product, path);
  launch_add_and_normalize(queue_,
                           {.stream = stream,
                            .norm = norm_,
                            .parts = scratch_.parts,
                            .weights = product.routed.weights,
                            .parts_per_token = product.routing.token_rows,
                            .scale = model_.residual_scale},
                           product.tokens);
}

bool Forward::is_tiled(const Product& product, ProductPath path) const {
  return path == ProductPath::tiled && kernels_.fills_tiles(queue_, product);
}

void Forward::launch(const Product& product, ProductPath path) {
  if (path == ProductPath::vector) {
    kernels_.vector_product(queue_, product);
  } else if (is_tiled(product, path)) {
    kernels_.tiled_product(queue_, product);
  } else {
    kernels_.batch_product(queue_, product);
  }
}

}  // namespace moerun::gpu
