#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/formats/repack.h"

namespace moerun::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSynthesisBlocks = 1024;

__device__ RowBuffers stored_row(const Repack& job, int expert, int packed_row) {
  const bool alternates = job.second.codes != nullptr;
  const int row = alternates ? packed_row / 2 : packed_row;
  if (row >= job.rows) {
    return {};
  }
  const RowBuffers all = alternates && packed_row % 2 == 1 ? job.second : job.first;
  return job.format.skip_rows(all, static_cast<std::int64_t>(expert) * job.rows + row, job.columns);
}

// A block packs a strip.
template <class Decoder>
__global__ void repack_kernel(Repack job) {
  wait_for_inputs();
  const PackedPlace& place = job.place;
  const int row = blockIdx.x * kStripRows + lane_index() / 4 * 2;
  const int strip = (place.first_strip + blockIdx.x) % place.expert_strips;
  const int first_expert = blockIdx.y + (place.first_strip + blockIdx.x) / place.expert_strips;
  TileSource source{job.format,
                    {stored_row(job, blockIdx.y, row), stored_row(job, blockIdx.y, row + 1)},
                    0,
                    job.columns};
  for (int tile = warp_index(); tile < ceil_div(job.columns, kTileColumns);
       tile += kThreads / kWarpLanes) {
    const std::int64_t expert = first_expert + tile / place.strip_tiles;
    const int own = tile % place.strip_tiles;
    source.first_column = tile * kTileColumns;
    Decoder::pack(source, place.format,
                  place.tiles + (expert - place.first_expert) * place.expert_stride +
                      std::int64_t{strip} * place.format.bytes_of(place.strip_tiles),
                  own);
    if (own == 0 && place.format.has_row_scales && lane_index() % 4 < 2) {
      const RowBuffers& stored = source.rows[lane_index() % 2];
      place.row_scales[(expert * place.expert_strips + strip) * kStripRows + row % kStripRows +
                       lane_index() % 2] =
          stored.codes == nullptr ? 0 : read_float(FloatType::f32, stored.row_scales, 0);
    }
  }
}

__global__ void synthesis_kernel(Synthesis job) {
  wait_for_inputs();
  const std::int64_t first = blockIdx.x * kThreads + threadIdx.x;
  const std::int64_t stride = gridDim.x * kThreads;
  const std::int64_t row_words = job.format.code_bytes(job.columns) / 8;
  for (std::int64_t i = first; i < job.rows * row_words; i += stride) {
    reinterpret_cast<std::uint64_t*>(job.out.codes)[i] =
        synthetic_codes(job.recipe, job.format, job.first_row * row_words + i);
  }
  for (std::int64_t row = first; row < job.rows; row += stride) {
    write_synthetic_factors(job.recipe, job.format, job.columns, job.first_row + row,
                            job.format.skip_rows(job.out, row, job.columns));
  }
}

}  // namespace

void launch_repack(Queue& queue, const Repack& repack) {
  with_decoder(repack.place.format, [&]<class Decoder>(Decoder) {
    enqueue(queue, repack_kernel<Decoder>, {{repack.place.strips, repack.experts}, kThreads},
            repack);
  });
}

void launch_synthesis(Queue& queue, const Synthesis& synthesis) {
  enqueue(queue, synthesis_kernel, {{kSynthesisBlocks}, kThreads}, synthesis);
}

}  // namespace moerun::gpu
