#include "backend/gpu/device_model.h"

#include <algorithm>

#include "base/fail.h"

namespace moerun::gpu {
namespace {

// Rows of a packed matrix: those of one linear layer, or of two in turn.
struct Section {
  const Linear* first = nullptr;
  const Linear* second = nullptr;
  int row_multiple = kStripRows;  // Each layer's rows are padded to this.

  [[nodiscard]] int sources() const { return second == nullptr ? 1 : 2; }
  [[nodiscard]] int packed_rows() const {
    return sources() * round_up(first->weight->rows(), row_multiple);
  }
  [[nodiscard]] Format format() const { return packed_format(first->weight->format()); }
};

// Copies a layer's biases to rows first_row, first_row + step and so on of each packed expert.
void scatter_bias(const Linear& linear, int first_row, int step, std::vector<float>& packed) {
  const std::size_t rows = linear.weight->rows();
  const std::size_t packed_rows = packed.size() / linear.weight->experts();
  for (std::size_t i = 0; i < linear.bias.size(); ++i) {
    packed[i / rows * packed_rows + first_row + i % rows * step] = linear.bias[i];
  }
}

class Placer {
 public:
  Placer(Arena& arena, Uploader* uploader) : arena_(arena), uploader_(uploader) {}

  const float* floats(std::span<const float> values) {
    if (values.empty()) {
      return nullptr;
    }
    auto* place = arena_.take<float>(round_up<std::int64_t>(std::ssize(values), kTileColumns));
    if (uploader_ != nullptr) {
      uploader_->upload(values, place);
    }
    return place;
  }

  DeviceNorm norm(const Norm& norm) { return {floats(norm.gain), norm.epsilon}; }

  PackedMatrix matrix(const Section& section) { return matrix(std::span(&section, 1)); }

  DeviceAttention attention(const Attention& attention) {
    if (attention.head_size != 64 && attention.head_size != 128 && attention.head_size != 256) {
      fail("the GPU runs attention heads of 64, 128 or 256, but head_dim is {}: use --device cpu",
           attention.head_size);
    }
    DeviceAttention placed;
    AttentionBlock& block = placed.block;
    block.heads = attention.heads;
    block.kv_heads = attention.kv_heads;
    block.head_size = attention.head_size;
    block.scale = attention.scale;
    block.window = attention.window;
    block.sinks = floats(attention.sinks);
    if (attention.query_norm && attention.key_norm) {
      block.query_norm = norm(*attention.query_norm);
      block.key_norm = norm(*attention.key_norm);
    }
    const std::vector<Section> parts = {{&attention.query}, {&attention.key}, {&attention.value}};
    for (auto first = parts.begin(); first != parts.end();) {
      const auto end = std::find_if(
          first, parts.end(), [&](const Section& part) { return part.format() != first->format(); });
      placed.projections.push_back(matrix(std::span(first, end)));
      first = end;
    }
    placed.output = matrix({&attention.output, nullptr, kTileColumns});
    return placed;
  }

  DeviceFeedForward feed_forward(const GatedMlp& mlp) {
    DeviceFeedForward placed;
    placed.gate_up = matrix({&mlp.gate, &mlp.up, kTileColumns});
    placed.down = matrix({&mlp.down, nullptr, kTileColumns});
    placed.activation = mlp.activation;
    placed.width = mlp.width();
    return placed;
  }

  DeviceFeedForward feed_forward(const RoutedExperts& routed) {
    if (routed.count() > kMaxExperts || routed.top_k > kMaxTopK) {
      fail("the GPU routes to at most {} of {} experts, but the model asks for {} of {}: use --device cpu",
           kMaxTopK, kMaxExperts, routed.top_k, routed.count());
    }
    DeviceFeedForward placed = feed_forward(routed.experts);
    placed.router = matrix({&routed.router});
    placed.routing.stride = placed.router->rows();
    placed.routing.experts = routed.count();
    placed.routing.top_k = routed.top_k;
    placed.routing.rule = routed.rule;
    return placed;
  }

 private:
  // The sections, which share a format and their columns, one below another.
  PackedMatrix matrix(std::span<const Section> sections) {
    const Matrix& first = *sections.front().first->weight;
    PackedMatrix packed;
    packed.format = sections.front().format();
    packed.strip_tiles = ceil_div(first.columns(), kTileColumns);
    for (const Section& section : sections) {
      packed.strips += section.packed_rows() / kStripRows;
    }
    PackedPlace place;
    place.strip_bytes = std::int64_t{packed.strip_tiles} * tile_bytes(packed.format);
    place.expert_stride = packed.strips * place.strip_bytes;
    place.tiles = arena_.take<std::uint8_t>(first.experts() * place.expert_stride);
    packed.tiles = place.tiles;
    packed.bias = floats(packed_bias(sections, std::int64_t{first.experts()} * packed.rows()));
    if (uploader_ != nullptr) {
      for (const Section& section : sections) {
        place.strips = section.packed_rows() / kStripRows;
        const Matrix* second = section.second == nullptr ? nullptr : section.second->weight.get();
        uploader_->upload(*section.first->weight, second, place);
        place.tiles += place.strips * place.strip_bytes;
      }
    }
    return packed;
  }

  // Empty if no section has a bias.
  static std::vector<float> packed_bias(std::span<const Section> sections, std::int64_t size) {
    std::vector<float> packed;
    int first_row = 0;
    for (const Section& section : sections) {
      for (int source = 0; source < section.sources(); ++source) {
        const Linear& linear = source == 0 ? *section.first : *section.second;
        if (!linear.bias.empty()) {
          packed.resize(size);
          scatter_bias(linear, first_row + source, section.sources(), packed);
        }
      }
      first_row += section.packed_rows();
    }
    return packed;
  }

  Arena& arena_;
  Uploader* uploader_;
};

}  // namespace

DeviceModel place_model(const ModelDescription& model, Arena& arena, Uploader* uploader) {
  Placer placer(arena, uploader);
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
    const auto place_block = [&](const auto& block) { return placer.feed_forward(block); };
    placed.layers.push_back(
        {placer.norm(layer.mixer_norm), placer.attention(std::get<Attention>(layer.mixer)),
         placer.norm(layer.feed_forward_norm), std::visit(place_block, layer.feed_forward)});
  }
  placed.final_norm = placer.norm(model.final_norm);
  placed.head = placer.matrix({&model.head});
  const Linear table{model.embedding, {}};
  placed.embedding = model.embedding == model.head.weight ? placed.head : placer.matrix({&table});
  return placed;
}

}  // namespace moerun::gpu
