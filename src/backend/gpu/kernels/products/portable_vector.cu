// The vector product in plain f32, straight from device memory.
#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/vector_product.cuh"

namespace moerun::gpu {
namespace {

template <class Decoder>
class PlainSlice {
 public:
  static constexpr int kBundle = Decoder::kLoadedTiles;  // Tiles that a warp has in flight.

  __device__ PlainSlice(const VectorProduct& job, int slice, int /*warp*/)
      : weights_(job.weights),
        first_tile_(slice * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)) {}

  __device__ void aim_at(const Bf16* row) {
    pairs_ =
        reinterpret_cast<const std::uint32_t*>(row + first_tile_ * kTileColumns) + lane_index() % 4;
  }

  __device__ void start_weights(const std::uint8_t* strip) { source_ = strip; }

  __device__ static void start_input() {}
  __device__ static void await_input() {}

  __device__ float multiply() const {
    float2 sums = {};
#pragma unroll 1
    for (int first = 0; first < tiles_; first += kBundle) {
      typename Decoder::Share shares[kBundle];
#pragma unroll
      for (int i = 0; i < kBundle; ++i) {
        shares[i] =
            Decoder::load_from(source_, first_tile_ + min(first + i, tiles_ - 1), weights_.format);
      }
#pragma unroll
      for (int i = 0; i < kBundle; ++i) {
        if (first + i < tiles_) {
          add_tile(shares[i], pairs_ + (first + i) * kTileColumns / 2, sums);
        }
      }
    }
    return sum_of_own_row(sums) * Decoder::kFactor;
  }

 private:
  __device__ void add_tile(const typename Decoder::Share& share, const std::uint32_t* pairs,
                           float2& sums) const {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const float4 input = widen_four(pairs[8 * step], pairs[8 * step + 4]);
      sums.x = add_products(sums.x, Decoder::widen(share, weights_.format, step, 0), input);
      sums.y = add_products(sums.y, Decoder::widen(share, weights_.format, step, 1), input);
    }
  }

  const PackedMatrix& weights_;
  int first_tile_;
  int tiles_;
  const std::uint8_t* source_ = nullptr;
  const std::uint32_t* pairs_ = nullptr;  // The lane's first of the input.
};

}  // namespace

void launch_kernel(Queue& queue, const PlainVectorProduct& job, const LaunchShape& shape) {
  with_decoder(job.weights.format, [&]<class Decoder>(Decoder) {
    launch_slices<PlainSlice<Decoder>>(queue, job, shape);
  });
}

}  // namespace moerun::gpu
