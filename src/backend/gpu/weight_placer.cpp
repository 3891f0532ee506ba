#include "backend/gpu/weight_placer.h"

#include <algorithm>

namespace moerun::gpu {
namespace {

bool interleaves(const GatedMlp& mlp) {
  return mlp.gate.weight->format() == mlp.up.weight->format();
}

}  // namespace

int shared_parts(const GatedMlp& routed, const GatedMlp& shared) {
  const auto joins = [&](Linear GatedMlp::* part) {
    return (shared.*part).bias.empty() && packed_format((shared.*part).weight->format()) ==
                                              packed_format((routed.*part).weight->format());
  };
  const bool cuts = routed.width() % kTileColumns == 0 && shared.width() % routed.width() == 0;
  const bool is_alike = joins(&GatedMlp::gate) && joins(&GatedMlp::up) && joins(&GatedMlp::down) &&
                        routed.activation == shared.activation &&
                        interleaves(routed) == interleaves(shared);
  return cuts && is_alike ? shared.width() / routed.width() : 0;
}

const float* WeightPlacer::floats(std::span<const float> values) {
  if (values.empty()) {
    return nullptr;
  }
  auto* place = arena_.take<float>(round_up<std::int64_t>(std::ssize(values), kTileColumns));
  if (sink_ != nullptr) {
    sink_->upload(values, place);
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
  const auto place = [&](Linear GatedMlp::* first, Linear GatedMlp::* second) {
    const auto section_of = [&](const GatedMlp& source) {
      return Section{&(source.*first), second == nullptr ? nullptr : &(source.*second),
                     kTileColumns};
    };
    const Section own = section_of(mlp);
    if (shared == nullptr) {
      return stack({&own, 1});
    }
    const Section extra = section_of(*shared);
    return stack({&own, 1}, &extra, shared_parts(mlp, *shared));
  };
  PackedMlp packed;
  if (interleaves(mlp)) {
    packed.up = place(&GatedMlp::gate, &GatedMlp::up);
  } else {
    packed.gate = place(&GatedMlp::gate, nullptr);
    packed.up = place(&GatedMlp::up, nullptr);
  }
  packed.down = place(&GatedMlp::down, nullptr);
  packed.activation = mlp.activation;
  return packed;
}

PackedMatrix WeightPlacer::stack(std::span<const Section> sections, const Section* extra,
                                 int extra_experts) {
  const Matrix& first = *sections.front().first->weight;
  const int experts = first.experts() + extra_experts;
  PackedMatrix packed;
  packed.format = sections.front().format();
  decoder_for(packed.format);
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
  packed.bias = bias(sections, experts, packed.rows());
  if (sink_ == nullptr) {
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
  sink_->upload(*section.first->weight, second, place);
}

const float* WeightPlacer::bias(std::span<const Section> sections, int experts, int rows) {
  const auto is_biased = [](const Section& section) {
    return !section.first->bias.empty() ||
           (section.second != nullptr && !section.second->bias.empty());
  };
  if (std::ranges::none_of(sections, is_biased)) {
    return nullptr;
  }
  const std::int64_t count = std::int64_t{experts} * rows;
  auto* const place = arena_.take<float>(count);
  if (sink_ == nullptr) {
    return place;
  }
  std::vector<float> packed(count);
  int first_row = 0;
  for (const Section& section : sections) {
    for (int source = 0; source < section.sources(); ++source) {
      const Linear& linear = source == 0 ? *section.first : *section.second;
      const std::size_t own_rows = linear.weight->rows();
      for (std::size_t i = 0; i < linear.bias.size(); ++i) {
        const std::size_t row = first_row + i % own_rows * section.sources() + source;
        packed[i / own_rows * rows + row] = linear.bias[i];
      }
    }
    first_row += section.strips() * kStripRows;
  }
  sink_->upload(packed, place);
  return place;
}

}  // namespace moerun::gpu
