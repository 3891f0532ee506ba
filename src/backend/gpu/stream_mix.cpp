#include "backend/gpu/stream_mix.h"

namespace moerun::gpu {

void mix_streams(Pass& pass, const PackedMix& mix) {
  const Streams& streams = pass.streams();
  const auto activated = [&](const PackedMatrix& weights, const Bf16* input, Curve curve) {
    Product product = pass.product_by(weights, input);
    product.ending = Ending::activated;
    product.activation = DeviceActivation({.curve = curve});
    product.inner = pass.scratch_rows<Bf16>(weights.rows());
    product.out_stride = weights.rows();
    return product;
  };
  Product down = activated(mix.down, streams.normed, Curve::swish);
  if (mix.inject && mix.down_precedes_inject && down.path == ProductPath::vector) {
    ++down.weights.strips;
    down.last_strip_out = streams.injections;
  } else if (mix.inject) {
    Product inject = pass.product_by(*mix.inject, streams.normed);
    inject.out = streams.injections;
    inject.out_stride = kMaxStreams;
    inject.order = Order::leads;
    pass.multiply(inject);
    down.order = Order::follows;
  }
  pass.multiply(down);
  const Product up = activated(mix.up, down.inner, Curve::sigmoid);
  pass.multiply(up);
  pass.launch(MixStreams{pass.start().stream, streams, up.inner}, pass.stream_shape());
}

}  // namespace moerun::gpu
