// Dense feed-forwards and routed experts.
#include "backend/gpu/blocks/operation.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

// Runs gate and up on the rows, mode and path of `form`, and returns the product by down.
Product widen(Pass& pass, const PackedMlp& mlp, Product form) {
  const std::int64_t values = std::int64_t{form.routing.token_rows} * mlp.down.columns();
  Product up = form;
  up.out_stride = mlp.down.columns();
  if (mlp.gate) {
    up.weights = *mlp.gate;
    up.out = pass.scratch_rows<float>(values);
    pass.project(up);
    up.order = Order::alone;
  }
  up.ending = mlp.ending;
  up.weights = mlp.up;
  up.inner = pass.scratch_rows<Bf16>(values);
  up.activation = mlp.activation;
  pass.project(up);
  form.weights = mlp.down;
  form.input = up.inner;
  return form;
}

class DeviceMlp final : public DeviceOperation {
 public:
  DeviceMlp(const GatedMlp& source, Placer& placer) : mlp_(placer.mlp(source)) {}

  Product run(Pass& pass) const override { return widen(pass, mlp_, pass.product_by({})); }

 private:
  PackedMlp mlp_;
};

// The two products that latent experts run between.
class DeviceLatent {
 public:
  DeviceLatent(const Latent& source, Placer& placer)
      : in_(placer.matrix(source.in, kTileColumns)),
        out_(placer.matrix(source.out, kTileColumns)),
        ones_(placer.floats(std::vector<float>(in_.rows(), 1))) {
    if (in_.rows() > kMaxStreamWidth) {
      fail("the GPU runs a moe_latent_size of up to {}, but the model's is {}: use --device cpu",
           kMaxStreamWidth, source.in.weight->rows());
    }
  }

  // Returns the experts' input.
  const Bf16* enter(Pass& pass) const {
    Product in = pass.product_by(in_);
    in.ending = Ending::rounded;
    in.inner = pass.scratch_rows<Bf16>(in_.rows());
    in.out_stride = in_.rows();
    pass.project(in);
    return in.inner;
  }

  // Runs the experts' last product, and returns the one after it.
  Product leave(Pass& pass, Product down) const {
    down.next_gain = ones_;
    return pass.product_by(out_, pass.sum_routed(down));
  }

 private:
  PackedMatrix in_;
  PackedMatrix out_;
  const float* ones_;
};

// A shared expert is a part of the routed stack where it can be, and otherwise a second stack.
class DeviceExperts final : public DeviceOperation {
 public:
  DeviceExperts(const RoutedExperts& source, Placer& placer) : width_(source.experts.width()) {
    if (source.count() > kMaxExperts || source.top_k > kMaxTokenRows) {
      fail(
          "the GPU routes to at most {} of {} experts, but the model asks for {} of {}: use "
          "--device cpu",
          kMaxTokenRows, kMaxExperts, source.top_k, source.count());
    }
    const bool has_gate = source.shared && source.shared->gate;
    router_ = has_gate ? placer.projections({&source.router, &*source.shared->gate})
                       : placer.projections({&source.router});
    router_norm_ = placer.norm(source.router_norm);
    if (source.latent) {
      latent_.emplace(*source.latent, placer);
    }
    const int parts =
        source.shared && !latent_ ? shared_parts(source.experts, source.shared->mlp) : 0;
    const bool joins = parts > 0 && source.top_k + parts <= kMaxTokenRows;

    Routing routing;
    routing.stride = router_.stride;
    routing.experts = source.count();
    routing.top_k = source.top_k;
    routing.token_rows = source.top_k + (joins ? parts : 0);
    routing.rule = source.rule;
    routing.selection_bias = placer.floats(source.selection_bias);
    routing.expert_scales = placer.floats(source.expert_scales);
    routing.jitter = source.jitter;
    routing.weight_scale = source.weight_scale;
    routing.sum_epsilon = source.sum_epsilon;
    routing.shared_gate = has_gate ? router_.columns[1] : -1;
    routed_ = {routing, placer.take_counters(routing.stack_experts()), {}};
    const GatedMlp* joined = joins ? &source.shared->mlp : nullptr;
    if (const std::optional<int> berths = placer.next_berths()) {
      caches_ = &placer.expert_caches;
      cache_layer_ = placer.expert_caches.add(source.experts, joined, source.top_k, *berths, placer,
                                              routed_.mlp);
    } else {
      routed_.mlp = placer.mlp(source.experts, joined);
    }
    if (source.shared && !joins) {
      routing.experts = 0;
      routing.top_k = 0;
      routing.token_rows = 1;
      shared_ = {routing, placer.take_counters(1), placer.mlp(source.shared->mlp)};
    }
  }

  Product run(Pass& pass) const override {
    const MoePath path = choose_moe_path(pass.policy(), width_, pass.tokens()).path;
    pass.took_path(path);
    // A router is so small that reading it again for each token is quicker than gathering them.
    constexpr int kMostVectorScores = 6144;
    const bool is_small = pass.tokens() * router_.stride <= kMostVectorScores;
    const Bf16* latent_input = latent_ ? latent_->enter(pass) : nullptr;
    const Bf16* router_input = router_norm_.gain ? pass.normed_by(router_norm_) : nullptr;
    const float* scores = pass.project(router_, is_small ? ProductPath::vector : pass.dense_path(),
                                       Order::leads, router_input);
    pass.scratch<float>(kMaxExperts);  // As Routing::scores asks.
    // Fused, the shared expert's gate and up overlap the router, and its down the others' gate and
    // up.
    std::optional<Product> shared_down;
    if (shared_) {
      Product form = route(pass, *shared_, path, scores);
      form.order = path == MoePath::fused ? Order::follows : Order::alone;
      shared_down = widen(pass, shared_->mlp, form);
    }
    Product form = route(pass, routed_, path, scores);
    if (caches_ != nullptr) {
      caches_->fetch(pass, cache_layer_, form);
    }
    form.input = latent_input;
    Product down = widen(pass, routed_.mlp, form);
    if (latent_) {
      down = latent_->leave(pass, down);
    }
    if (shared_down) {
      pass.add_early(*shared_down);
    }
    return down;
  }

  void finish(Pass& pass) const override {
    if (caches_ != nullptr) {
      caches_->settle(pass, cache_layer_, routing_of(pass, routed_));
    }
  }

 private:
  struct Stack {
    Routing routing;
    int first_counter = 0;
    PackedMlp mlp;
  };

  static Routing routing_of(const Pass& pass, const Stack& stack) {
    Routing routing = stack.routing;
    routing.counts = pass.start().counters + stack.first_counter;
    routing.distinct_total = &pass.tables().traffic->distinct;
    return routing;
  }

  // Returns the form of the stack's products.
  static Product route(Pass& pass, const Stack& stack, MoePath path, const float* scores) {
    Product form = pass.product_by({});
    form.mode = path == MoePath::fused ? ProductMode::fused : ProductMode::routed;
    form.path = path == MoePath::grouped ? ProductPath::tiled : ProductPath::vector;
    form.routing = routing_of(pass, stack);
    form.routing.scores = scores;
    const int rows = stack.routing.token_rows;
    form.routed = {pass.scratch_rows<int>(rows), pass.scratch_rows<float>(rows),
                   pass.scratch_rows<float>(rows),
                   pass.scratch_rows<int>(stack.routing.stack_experts())};
    if (form.mode == ProductMode::routed) {
      const bool are_many = pass.tokens() >= Route::kWarpsOfMany / 2 * pass.card().multiprocessors;
      const int warps = are_many ? Route::kWarpsOfMany : Route::kWarps;
      pass.launch(Route{form.routing, form.routed, pass.tokens()},
                  {{ceil_div(pass.tokens(), warps)}, warps * kWarpLanes});
    }
    return form;
  }

  int width_;           // Of a routed expert.
  Projections router_;  // And the shared expert's gate.
  DeviceNorm router_norm_;
  std::optional<DeviceLatent> latent_;
  Stack routed_;
  std::optional<Stack> shared_;
  const ExpertCaches* caches_ = nullptr;  // If the routed experts live on the host.
  int cache_layer_ = 0;
};

}  // namespace

template <>
std::unique_ptr<DeviceOperation> place(const GatedMlp& source, Placer& placer) {
  return std::make_unique<DeviceMlp>(source, placer);
}

template <>
std::unique_ptr<DeviceOperation> place(const RoutedExperts& source, Placer& placer) {
  return std::make_unique<DeviceExperts>(source, placer);
}

}  // namespace moerun::gpu
