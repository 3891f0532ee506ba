#pragma once

#include <span>
#include <vector>

#include "backend/gpu/kernels/residual.h"
#include "backend/gpu/uploader.h"
#include "model/description.h"

namespace moerun::gpu {

// Linear layers that read the same input. Their results lie side by side in a row, each padded to
// whole strips, and neighbours in the same format are one matrix and so one kernel.
struct Projections {
  std::vector<PackedMatrix> matrices;
  std::vector<int> columns;  // Where each layer's results begin.
  int stride = 0;
};

struct PackedMlp {
  PackedMatrix gate_up;  // Gate and up rows alternate.
  PackedMatrix down;
  Activation activation;
};

// How many more experts of the routed stack the shared expert is when cut along its width, or 0 if
// its format, width or activation does not allow that.
int shared_parts(const GatedMlp& routed, const GatedMlp& shared);

// Gives weights their places in an arena of zeros, and fills them if there is an uploader.
class WeightPlacer {
 public:
  WeightPlacer(Arena& arena, Uploader* uploader) : arena_(arena), uploader_(uploader) {}

  // Padded to whole tiles; null if there are none.
  const float* floats(std::span<const float> values);

  DeviceNorm norm(const Norm& norm);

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

  // Empty if no section has a bias.
  static std::vector<float> packed_bias(std::span<const Section> sections, int experts, int rows);

  Arena& arena_;
  Uploader* uploader_;
};

}  // namespace moerun::gpu
