#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/gpu/arena.h"
#include "backend/gpu/kernels/stream/residual.h"
#include "model/description.h"

namespace moerun::gpu {

// Where the strips of some stored matrix lie within a packed stack.
struct PackedPlace {
  std::uint8_t* tiles = nullptr;  // Of the first expert.
  std::int64_t expert_stride = 0;
  std::int64_t strip_bytes = 0;
  int strip_tiles = 0;  // Further columns, like further strips, continue in the next expert.
  int strips = 0;
};

// What brings weights to the device.
class WeightSink {
 public:
  WeightSink() = default;
  virtual ~WeightSink() = default;
  WeightSink(const WeightSink&) = delete;
  WeightSink& operator=(const WeightSink&) = delete;

  // With `second`, of the same shape and format, the rows of the two alternate.
  virtual void upload(const Matrix& first, const Matrix* second, const PackedPlace& place) = 0;

  virtual void upload(std::span<const float> values, float* to) = 0;
};

// Linear layers that read the same input. Their results lie side by side in a row, each padded to
// whole strips, and neighbours in the same format are one matrix and so one kernel.
struct Projections {
  std::vector<PackedMatrix> matrices;
  std::vector<int> columns;  // Where each layer's results begin.
  int stride = 0;
};

struct PackedMlp {
  std::optional<PackedMatrix> gate;  // Only if its format differs from up's.
  PackedMatrix up;                   // Otherwise, with the rows of gate and up in turn.
  PackedMatrix down;
  Activation activation;
};

// How many more experts of the routed stack the shared expert is when cut along its width, or 0 if
// its format, width or activation does not allow that.
int shared_parts(const GatedMlp& routed, const GatedMlp& shared);

// Gives weights their places in an arena of zeros, and fills them if there is a sink.
class WeightPlacer {
 public:
  WeightPlacer(Arena& arena, WeightSink* sink) : arena_(arena), sink_(sink) {}

  // Padded to whole tiles; null if there are none.
  const float* floats(std::span<const float> values);

  DeviceNorm norm(const Norm& norm);
  DeviceNorm norm(const std::optional<Norm>& given) { return given ? norm(*given) : DeviceNorm{}; }

  // The rows are padded to a multiple of `row_multiple`.
  PackedMatrix matrix(const Linear& linear, int row_multiple = kStripRows);

  Projections projections(const std::vector<const Linear*>& linears);

  // With `shared`, its shared_parts follow the routed experts.
  PackedMlp mlp(const GatedMlp& mlp, const GatedMlp* shared = nullptr);

 private:
  // Rows of a packed matrix: those of one linear layer, or of two in turn.
  struct Section {
    const Linear* first = nullptr;
    const Linear* second = nullptr;
    int row_multiple = kStripRows;  // Each layer's rows are padded to this.

    [[nodiscard]] int sources() const { return second == nullptr ? 1 : 2; }
    [[nodiscard]] int strips() const {
      return sources() * round_up(first->weight->rows(), row_multiple) / kStripRows;
    }
    [[nodiscard]] Format format() const { return packed_format(first->weight->format()); }
  };

  // The sections, which share a format and their columns, one below another. `extra` fills
  // `extra_experts` further experts, with no bias.
  PackedMatrix stack(std::span<const Section> sections, const Section* extra = nullptr,
                     int extra_experts = 0);

  void upload(const Section& section, PackedPlace place);

  // Null if no section has a bias.
  const float* bias(std::span<const Section> sections, int experts, int rows);

  Arena& arena_;
  WeightSink* sink_;
};

}  // namespace moerun::gpu
