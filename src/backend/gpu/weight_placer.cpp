#include "backend/gpu/weight_placer.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace moerun::gpu {
namespace {

bool interleaves(const GatedMlp& mlp) {
  return mlp.has_gate() && mlp.gate.weight->format() == mlp.up.weight->format() &&
         DeviceActivation::is_gate_times_sigmoid(mlp.activation.curve);
}

}  // namespace

int shared_parts(const GatedMlp& routed, const GatedMlp& shared) {
  const auto joins = [&](Linear GatedMlp::* part) {
    return (shared.*part).bias.empty() && tile_format((shared.*part).weight->format()) ==
                                              tile_format((routed.*part).weight->format());
  };
  const bool cuts = routed.width() % kTileColumns == 0 && shared.width() % routed.width() == 0;
  const bool gates_join =
      routed.has_gate() == shared.has_gate() && (!routed.has_gate() || joins(&GatedMlp::gate));
  const bool is_alike = gates_join && joins(&GatedMlp::up) && joins(&GatedMlp::down) &&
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
    sink_->copy(place, values.data(), values.size_bytes());
  }
  return place;
}

DeviceNorm WeightPlacer::norm(const Norm& norm) {
  return {floats(norm.gain), norm.epsilon, floats(norm.bias)};
}

PackedMatrix WeightPlacer::matrix(const Linear& linear, int row_multiple) {
  const Section section{&linear, nullptr, row_multiple};
  Outline placed = outline({&section, 1});
  fill(placed, {&section, 1});
  return placed.matrix;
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
    Outline joined = outline({first, end});
    fill(joined, {first, end});
    placed.matrices.push_back(joined.matrix);
    first = end;
  }
  return placed;
}

std::optional<PackedMix> WeightPlacer::mix(const std::optional<StreamMix>& mix) {
  if (!mix) {
    return std::nullopt;
  }
  std::vector<Section> sections{{&mix->down, nullptr, kTileColumns}};
  const int down_strips = sections.front().strips();
  PackedMix placed;
  if (mix->inject.weight) {
    placed.inject = matrix(mix->inject);
    placed.down_precedes_inject = placed.inject->format == sections.front().format();
  }
  if (placed.down_precedes_inject) {
    sections.push_back({&mix->inject});
  }
  Outline down = outline(sections);
  fill(down, sections);
  placed.down = down.matrix;
  placed.down.strips = down_strips;
  placed.up = matrix(mix->up);
  return placed;
}

PackedMlp WeightPlacer::mlp(const GatedMlp& mlp, const GatedMlp* shared) {
  const int parts = shared == nullptr ? 0 : shared_parts(mlp, *shared);
  std::vector<Outline> outlines;
  for (const Section& section : sections_of(mlp)) {
    const std::size_t index = outlines.size();
    Outline& own = outlines.emplace_back(outline({&section, 1}, parts));
    fill(own, {&section, 1}, parts);
    if (shared != nullptr) {
      upload(sections_of(*shared)[index], own.place, mlp.up.weight->experts() * own.matrix.strips);
    }
  }
  return mlp_from(outlines, mlp);
}

HostedMlp WeightPlacer::hosted_mlp(const GatedMlp& mlp, const GatedMlp* shared, int berths) {
  const int experts = mlp.up.weight->experts();
  const int parts = shared == nullptr ? 0 : shared_parts(mlp, *shared);
  const std::vector<Section> sections = sections_of(mlp);
  HostedMlp hosted;
  hosted.places = zeros<const std::uint8_t*>(experts + parts);
  std::vector<Outline> outlines;
  std::int64_t bytes = 0;
  for (const Section& section : sections) {
    PackedMatrix& matrix = outlines.emplace_back(outline({&section, 1}, parts)).matrix;
    matrix.places = hosted.places;
    matrix.place_offset = static_cast<int>(std::exchange(bytes, bytes + matrix.expert_bytes()));
  }
  bytes = round_up(bytes, Arena::kAlignment);
  if (!std::in_range<int>(bytes)) {
    fail("an expert of {} is too large to keep on the host", mlp.up.weight->name());
  }
  hosted.mlp = mlp_from(outlines, mlp);
  hosted.expert_bytes = static_cast<int>(bytes);
  hosted.berths = zeros<std::uint8_t>(berths * bytes);
  auto* const shared_memory = zeros<std::uint8_t>(parts * bytes);
  if (sink_ == nullptr) {
    return hosted;
  }

  const auto place_at = [&](std::size_t index, std::uint8_t* memory, int first_expert) {
    PackedPlace place = outlines[index].place;
    place.tiles = memory + outlines[index].matrix.place_offset;
    place.first_expert = first_expert;
    place.expert_stride = bytes;
    return place;
  };
  hosted.home = sink_->make_home(experts, bytes);
  const std::span<std::uint8_t> bench = sink_->workbench();
  const int at_once = static_cast<int>(std::min<std::int64_t>(std::ssize(bench) / bytes, experts));
  for (int first = 0; first < experts; first += at_once) {
    const ExpertRange range{first, std::min(first + at_once, experts)};
    for (std::size_t index = 0; index < sections.size(); ++index) {
      upload(sections[index], place_at(index, bench.data(), first), 0, range);
    }
    sink_->copy(hosted.home.memory + first * bytes, bench.data(), (range.end - first) * bytes);
  }
  sink_->copy(hosted.berths, hosted.home.memory, berths * bytes);
  for (std::size_t index = 0; shared != nullptr && index < sections.size(); ++index) {
    upload(sections_of(*shared)[index], place_at(index, shared_memory, experts),
           experts * outlines[index].matrix.strips);
  }
  for (int part = 0; part < parts; ++part) {
    const std::uint8_t* place = shared_memory + part * bytes;
    sink_->copy(static_cast<void*>(hosted.places + experts + part),
                static_cast<const void*>(&place), sizeof place);
  }
  return hosted;
}

std::vector<WeightPlacer::Section> WeightPlacer::sections_of(const GatedMlp& mlp) {
  const Section down{&mlp.down, nullptr, kTileColumns};
  if (interleaves(mlp)) {
    return {{&mlp.gate, &mlp.up, kTileColumns}, down};
  }
  const Section up{&mlp.up, nullptr, kTileColumns};
  if (!mlp.has_gate()) {
    return {up, down};
  }
  return {{&mlp.gate, nullptr, kTileColumns}, up, down};
}

PackedMlp WeightPlacer::mlp_from(std::span<const Outline> outlines, const GatedMlp& source) {
  return {outlines.size() > 2 ? std::optional(outlines.front().matrix) : std::nullopt,
          outlines[outlines.size() - 2].matrix, outlines.back().matrix,
          interleaves(source) ? Ending::gated : Ending::activated,
          DeviceActivation(source.activation)};
}

WeightPlacer::Outline WeightPlacer::outline(std::span<const Section> sections, int extra_experts) {
  const Matrix& first = *sections.front().first->weight;
  const int experts = first.experts() + extra_experts;
  PackedMatrix packed;
  packed.format = sections.front().format();
  packed.strip_tiles = ceil_div(first.columns(), kTileColumns);
  packed.strip_bytes = packed.format.bytes_of(packed.strip_tiles);
  for (const Section& section : sections) {
    packed.strips += section.strips();
  }
  PackedPlace place;
  place.format = packed.format;
  place.strip_tiles = packed.strip_tiles;
  place.expert_strips = packed.strips;
  place.expert_stride = packed.expert_bytes();
  if (packed.format.has_row_scales) {
    place.row_scales = zeros<float>(std::int64_t{experts} * packed.rows());
  }
  packed.row_scales = place.row_scales;
  packed.bias = bias(sections, experts, packed.rows());
  return {packed, place};
}

void WeightPlacer::fill(Outline& outline, std::span<const Section> sections, int extra_experts) {
  const int experts = sections.front().first->weight->experts() + extra_experts;
  outline.place.tiles = zeros<std::uint8_t>(experts * outline.place.expert_stride);
  outline.matrix.tiles = outline.place.tiles;
  int first_strip = 0;
  for (const Section& section : sections) {
    upload(section, outline.place, first_strip);
    first_strip += section.strips();
  }
}

void WeightPlacer::upload(const Section& section, PackedPlace place, int first_strip,
                          std::optional<ExpertRange> experts) {
  if (sink_ == nullptr) {
    return;
  }
  place.first_strip = first_strip;
  place.strips = section.strips();
  const Matrix& first = *section.first->weight;
  const Matrix* second = section.second == nullptr ? nullptr : section.second->weight.get();
  sink_->upload(first, second, experts.value_or(ExpertRange{0, first.experts()}), place);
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
  sink_->copy(place, packed.data(), std::span(packed).size_bytes());
  return place;
}

}  // namespace moerun::gpu
