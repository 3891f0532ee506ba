#include "backend/gpu/device_model.h"

#include "base/fail.h"

namespace moerun::gpu {
namespace {

DeviceMixer place(WeightPlacer& placer, const Attention& attention) {
  if (attention.head_size != 64 && attention.head_size != 128 && attention.head_size != 256) {
    fail("the GPU runs attention heads of 64, 128 or 256, but head_dim is {}: use --device cpu",
         attention.head_size);
  }
  AttentionBlock block;
  block.heads = attention.heads;
  block.kv_heads = attention.kv_heads;
  block.head_size = attention.head_size;
  block.scale = attention.scale;
  block.window = attention.window;
  block.chunk = attention.chunk;
  block.temperature = attention.temperature;
  block.temperature_period = attention.temperature_period;
  block.is_gated = attention.gate.has_value();
  block.sinks = placer.floats(attention.sinks);
  if (attention.query_norm && attention.key_norm) {
    block.query_norm = placer.norm(*attention.query_norm);
    block.key_norm = placer.norm(*attention.key_norm);
  }
  std::vector<const Linear*> inputs = {&attention.query, &attention.key, &attention.value};
  if (attention.gate) {
    inputs.push_back(&*attention.gate);
  }
  return {placer.projections(inputs), block, attention.rotary,
          placer.matrix(attention.output, kTileColumns)};
}

DeviceConvolution place(WeightPlacer& placer, const Convolution& convolution) {
  const int channels = convolution.channels();
  if (convolution.width > kTaps || channels % 32 != 0) {
    fail(
        "the GPU runs convolutions of up to {} taps on a multiple of 32 channels, but the model "
        "has {} on {}: use --device cpu",
        kTaps, convolution.width, channels);
  }
  std::vector<float> taps(std::int64_t{kTaps} * channels);
  for (int channel = 0; channel < channels; ++channel) {
    for (int i = 0; i < convolution.width; ++i) {
      taps[(kTaps - convolution.width + i) * channels + channel] =
          convolution.taps[channel * convolution.width + i];
    }
  }
  return {
      .channels = channels, .taps = placer.floats(taps), .bias = placer.floats(convolution.bias)};
}

// Mixers write rows of `mixed` with no padding.
PackedMatrix place_output(WeightPlacer& placer, const Linear& output) {
  if (output.weight->columns() % kTileColumns != 0) {
    fail("the GPU needs {} to have a multiple of {} inputs, but it has {}: use --device cpu",
         output.weight->name(), kTileColumns, output.weight->columns());
  }
  return placer.matrix(output, kTileColumns);
}

DeviceMixer place(WeightPlacer& placer, const ShortConvolution& block) {
  return {placer.projections({&block.input}), GatedConvolution{place(placer, block.convolution)},
          false, place_output(placer, block.output)};
}

// `block` is a Mamba2 or a DeltaRule.
template <class Block>
Recurrence place_recurrence(WeightPlacer& placer, const Block& block, int head_rows,
                            int state_size) {
  if (state_size != kStateSize || head_rows % 32 != 0 || head_rows > kMaxHeadRows) {
    fail(
        "the GPU runs recurrent heads of 32, 64, 96 or 128 with a state of {}, but the model has "
        "heads of {} with a state of {}: use --device cpu",
        kStateSize, head_rows, state_size);
  }
  Recurrence recurrence;
  recurrence.heads = block.heads;
  recurrence.head_rows = head_rows;
  recurrence.convolution = place(placer, block.convolution);
  recurrence.step_bias = placer.floats(block.decay.bias);
  recurrence.rate = placer.floats(block.decay.rate);
  recurrence.norm = placer.norm(block.norm);
  return recurrence;
}

DeviceMixer place(WeightPlacer& placer, const Mamba2& block) {
  Recurrence core = place_recurrence(placer, block, block.head_size, block.state_size);
  core.key_heads = block.groups;
  core.convolved_column = core.width();
  core.step_column = core.width() + core.convolution.channels;
  core.key_channel = core.width();
  core.query_channel = core.width() + block.groups * kStateSize;
  core.skip = placer.floats(block.skip);
  return {placer.projections({&block.input}), core, false, place_output(placer, block.output)};
}

DeviceMixer place(WeightPlacer& placer, const DeltaRule& block) {
  Recurrence core = place_recurrence(placer, block, block.value_size, block.key_size);
  const Projections inputs = placer.projections({&block.qkv, &block.z, &block.a, &block.b});
  core.is_delta = true;
  core.key_heads = block.key_heads;
  core.gate_column = inputs.columns[1];
  core.step_column = inputs.columns[2];
  core.beta_column = inputs.columns[3];
  core.key_channel = block.key_heads * kStateSize;
  core.value_channel = 2 * core.key_channel;
  return {inputs, core, false, place_output(placer, block.output)};
}

DeviceFeedForward place(WeightPlacer& placer, const GatedMlp& mlp) {
  return {{}, {{{}, placer.mlp(mlp)}}, mlp.width()};
}

DeviceFeedForward place(WeightPlacer& placer, const RoutedExperts& routed) {
  if (routed.count() > kMaxExperts || routed.top_k > kMaxTokenRows) {
    fail(
        "the GPU routes to at most {} of {} experts, but the model asks for {} of {}: use --device "
        "cpu",
        kMaxTokenRows, kMaxExperts, routed.top_k, routed.count());
  }
  const bool has_gate = routed.shared && routed.shared->gate;
  DeviceFeedForward placed;
  placed.width = routed.experts.width();
  placed.router = has_gate ? placer.projections({&routed.router, &*routed.shared->gate})
                           : placer.projections({&routed.router});
  const int parts = routed.shared ? shared_parts(routed.experts, routed.shared->mlp) : 0;
  const bool joins = parts > 0 && routed.top_k + parts <= kMaxTokenRows;

  Routing routing;
  routing.stride = placed.router.stride;
  routing.experts = routed.count();
  routing.top_k = routed.top_k;
  routing.token_rows = routed.top_k + (joins ? parts : 0);
  routing.rule = routed.rule;
  routing.selection_bias = placer.floats(routed.selection_bias);
  routing.jitter = routed.jitter;
  routing.weight_scale = routed.weight_scale;
  routing.shared_gate = has_gate ? placed.router.columns[1] : -1;
  placed.stacks.push_back(
      {routing, placer.mlp(routed.experts, joins ? &routed.shared->mlp : nullptr)});
  if (routed.shared && !joins) {
    routing.experts = 0;
    routing.top_k = 0;
    routing.token_rows = 1;
    placed.stacks.push_back({routing, placer.mlp(routed.shared->mlp)});
  }
  return placed;
}

}  // namespace

DeviceModel place_model(const ModelDescription& model, Arena& arena, Uploader* uploader) {
  if (model.hidden_size > kMaxStreamWidth) {
    fail("the GPU runs a hidden_size of up to {}, but the model's is {}: use --device cpu",
         kMaxStreamWidth, model.hidden_size);
  }
  WeightPlacer placer(arena, uploader);
  DeviceModel placed;
  placed.hidden_size = model.hidden_size;
  placed.vocab_size = model.vocab_size;
  placed.embedding_scale = model.embedding_scale;
  placed.residual_scale = model.residual_scale;
  placed.logit_scale = model.logit_scale;
  placed.frequencies = placer.floats(model.rope.frequencies);
  placed.rope_pairs = static_cast<int>(model.rope.frequencies.size());
  placed.rope_amplitude = model.rope.amplitude;
  for (const Layer& layer : model.layers) {
    const auto place_block = [&](const auto& block) { return place(placer, block); };
    placed.layers.push_back({placer.norm(layer.mixer_norm), std::visit(place_block, layer.mixer),
                             placer.norm(layer.feed_forward_norm),
                             std::visit(place_block, layer.feed_forward)});
  }
  placed.final_norm = placer.norm(model.final_norm);
  placed.head = placer.matrix(model.head);
  const Linear table{model.embedding, {}};
  placed.embedding = model.embedding == model.head.weight ? placed.head : placer.matrix(table);
  return placed;
}

}  // namespace moerun::gpu
