#include "backend/gpu/weight_placer.h"

#include <algorithm>

namespace moerun::gpu {

int shared_parts(const GatedMlp& routed, const GatedMlp& shared) {
  const auto joins = [&](Linear GatedMlp::* part) {
    return (shared.*part).bias.empty() && packed_format((shared.*part).weight->format()) ==
                                              packed_format((routed.*part).weight->format());
  };
  const bool cuts = routed.width() % kTileColumns == 0 && shared.width() % routed.width() == 0;
  const bool is_alike = joins(&GatedMlp::gate) && joins(&GatedMlp::up) && joins(&GatedMlp::down) &&
                        routed.activation == shared.activation;
  return cuts && is_alike ? shared.width() / routed.width() : 0;
}

const float* WeightPlacer::floats(std::span<const float> values) {
  if (values.empty()) {
    return nullptr;
  }
  auto* place = arena_.take<float>(round_up<std::int64_t>(std::ssize(values), kTileColumns));
  if (uploader_ != nullptr) {
    uploader_->upload(values, place);
  }
  return place;
}

DeviceNorm WeightPlacer::norm(const Norm& norm) {
  return {floats(norm.gain), norm.epsilon, floats(norm.bias)};
}

PackedMatrix WeightPlacer::matrix(const Linear& linear, int row_multiple) {
  const Section section{&linear, nullptr, row_multiple};
  return stack({&section, 1});
}

Projections WeightPlacer::projections(const std::vector<const Linear*>& linears) {
  Projections placed;
  std::vector<Section> sections;
  for (const Linear* linear : linears) {
    sections.push_back({linear});
    placed.columns.push_back(placed.stride);
    placed.stride += sections.back().strips() * kStripRows;
  }
  for (auto first = sections.begin(); first != sections.end();) {
    const auto differs = [&](const Section& other) { return other.format() != first->format(); };
    const auto end = std::find_if(first, sections.end(), differs);
    placed.matrices.push_back(stack({first, end}));
    first = end;
  }
  return placed;
}

PackedMlp WeightPlacer::mlp(const GatedMlp& mlp, const GatedMlp* shared) {
  const Section gate_up{&mlp.gate, &mlp.up, kTileColumns};
  const Section down{&mlp.down, nullptr, kTileColumns};
  if (shared == nullptr) {
    return {stack({&gate_up, 1}), stack({&down, 1}), mlp.activation};
  }
  const Section shared_gate_up{&shared->gate, &shared->up, kTileColumns};
  const Section shared_down{&shared->down, nullptr, kTileColumns};
  const int parts = shared_parts(mlp, *shared);
  return {stack({&gate_up, 1}, &shared_gate_up, parts), stack({&down, 1}, &shared_down, parts),
          mlp.activation};
}

PackedMatrix WeightPlacer::stack(std::span<const Section> sections, const Section* extra,
                                 int extra_experts) {
  const Matrix& first = *sections.front().first->weight;
  const int experts = first.experts() + extra_experts;
  PackedMatrix packed;
  packed.format = sections.front().format();
  packed.strip_tiles = ceil_div(first.columns(), kTileColumns);
  for (const Section& section : sections) {
    packed.strips += section.strips();
  }
  PackedPlace place;
  place.strip_tiles = packed.strip_tiles;
  place.strip_bytes = std::int64_t{packed.strip_tiles} * tile_bytes(packed.format);
  place.expert_stride = packed.strips * place.strip_bytes;
  place.tiles = arena_.take<std::uint8_t>(experts * place.expert_stride);
  packed.tiles = place.tiles;
  packed.bias = floats(packed_bias(sections, experts, packed.rows()));
  if (uploader_ == nullptr) {
    return packed;
  }
  if (extra != nullptr) {
    PackedPlace after = place;
    after.tiles += first.experts() * place.expert_stride;
    upload(*extra, after);
  }
  for (const Section& section : sections) {
    upload(section, place);
    place.tiles += section.strips() * place.strip_bytes;
  }
  return packed;
}

void WeightPlacer::upload(const Section& section, PackedPlace place) {
  place.strips = section.strips();
  const Matrix* second = section.second == nullptr ? nullptr : section.second->weight.get();
  uploader_->upload(*section.first->weight, second, place);
}

std::vector<float> WeightPlacer::packed_bias(std::span<const Section> sections, int experts,
                                             int rows) {
  std::vector<float> packed;
  int first_row = 0;
  for (const Section& section : sections) {
    for (int source = 0; source < section.sources(); ++source) {
      const Linear& linear = source == 0 ? *section.first : *section.second;
      if (!linear.bias.empty()) {
        packed.resize(std::int64_t{experts} * rows);
      }
      const std::size_t own_rows = linear.weight->rows();
      for (std::size_t i = 0; i < linear.bias.size(); ++i) {
        const std::size_t row = first_row + i % own_rows * section.sources() + source;
        packed[i / own_rows * rows + row] = linear.bias[i];
      }
    }
    first_row += section.strips() * kStripRows;
  }
  return packed;
}

}  // namespace moerun::gpu
