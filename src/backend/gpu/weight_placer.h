#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/gpu/arena.h"
#include "backend/gpu/kernels/memory/transfers.h"
#include "backend/gpu/kernels/products/product.h"
#include "model/description.h"

namespace moerun::gpu {

// Where the host keeps a layer's experts. The rest is as in ExpertCache.
struct ExpertHome {
  std::uint8_t* memory = nullptr;
  const std::uint8_t* source = nullptr;
  int* wanted = nullptr;
  HostCall bring{};
};

struct PackedMlp {
  std::optional<PackedMatrix> gate;  // Only if it cannot alternate with up.
  PackedMatrix up;                   // With Ending::gated, the rows of gate and up in turn.
  PackedMatrix down;
  Ending ending = Ending::gated;  // Of the product by up.
  DeviceActivation activation;
};

struct PackedMix {
  PackedMatrix down;
  PackedMatrix up;
  std::optional<PackedMatrix> inject;
  bool down_precedes_inject = false;  // Whether one more strip of `down` is a copy of it.
};

// A stack whose routed experts live on the host. Each expert's matrices lie together.
struct HostedMlp {
  PackedMlp mlp;
  int expert_bytes = 0;
  ExpertHome home;
  std::uint8_t* berths = nullptr;  // On the card, with the first few experts.
  const std::uint8_t** places = nullptr;
};

struct ExpertRange {
  int first = 0;
  int end = 0;
};

// What brings weights to the device.
class WeightSink {
 public:
  WeightSink() = default;
  virtual ~WeightSink() = default;
  WeightSink(const WeightSink&) = delete;
  WeightSink& operator=(const WeightSink&) = delete;

  // With `second`, of the same shape and format, the rows of the two alternate.
  virtual void upload(const Matrix& first, const Matrix* second, ExpertRange experts,
                      const PackedPlace& place) = 0;

  // Between any two kinds of memory, after all that came before.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;

  virtual ExpertHome make_home(int experts, std::int64_t expert_bytes) = 0;

  virtual std::shared_ptr<std::uint8_t> pinned(std::int64_t bytes) = 0;

  // Device memory that is idle while weights load, with room for an expert that has a home.
  virtual std::span<std::uint8_t> workbench() = 0;
};

// Linear layers that read the same input. Their results lie side by side in a row, each padded to
// whole strips, and neighbours in the same format are one matrix and so one kernel.
struct Projections {
  std::vector<PackedMatrix> matrices;
  std::vector<int> columns;  // Where each layer's results begin.
  int stride = 0;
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

  template <class T>
  T* zeros(std::int64_t count) {
    return arena_.take<T>(count);
  }

  template <class T>
  const T* copy_of(std::span<const T> values) {
    T* const place = zeros<T>(std::ssize(values));
    if (sink_ != nullptr) {
      sink_->copy(place, values.data(), values.size_bytes());
    }
    return place;
  }

  DeviceNorm norm(const Norm& norm);
  DeviceNorm norm(const std::optional<Norm>& given) { return given ? norm(*given) : DeviceNorm{}; }

  // The rows are padded to a multiple of `row_multiple`.
  PackedMatrix matrix(const Linear& linear, int row_multiple = kStripRows);

  Projections projections(const std::vector<const Linear*>& linears);

  std::optional<PackedMix> mix(const std::optional<StreamMix>& mix);

  // Host memory that kernels can address; null if there is no sink.
  std::shared_ptr<std::uint8_t> pinned(std::int64_t bytes) {
    return sink_ == nullptr ? nullptr : sink_->pinned(bytes);
  }

  // With `shared`, its shared_parts follow the routed experts.
  PackedMlp mlp(const GatedMlp& mlp, const GatedMlp* shared = nullptr);

  // Likewise, with the routed experts on the host, and a copy of the first few on the card.
  HostedMlp hosted_mlp(const GatedMlp& mlp, const GatedMlp* shared, int berths);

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
    [[nodiscard]] TileFormat format() const { return tile_format(first->weight->format()); }
  };

  // A matrix that has its shape, biases and room for row scales, but no tiles yet.
  struct Outline {
    PackedMatrix matrix;
    PackedPlace place;
  };

  // Gate if it is apart, up, and down.
  static std::vector<Section> sections_of(const GatedMlp& mlp);
  static PackedMlp mlp_from(std::span<const Outline> outlines, const GatedMlp& source);

  // The sections, which share a format and their columns, one below another, and room for further
  // experts with no bias.
  Outline outline(std::span<const Section> sections, int extra_experts = 0);

  // Gives it tiles on the card, and fills in the sections.
  void fill(Outline& outline, std::span<const Section> sections, int extra_experts = 0);

  // `first_strip` counts through the stack.
  void upload(const Section& section, PackedPlace place, int first_strip,
              std::optional<ExpertRange> experts = std::nullopt);

  // Null if no section has a bias.
  const float* bias(std::span<const Section> sections, int experts, int rows);

  Arena& arena_;
  WeightSink* sink_;
};

}  // namespace moerun::gpu
