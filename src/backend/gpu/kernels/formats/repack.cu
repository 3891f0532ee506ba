#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/formats/repack.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSynthesisBlocks = 1024;

// A lane's two rows within one tile. Outside the stored matrix every part reads as zero.
struct TileSource {
  Format format;
  RowBuffers rows[2];
  int first_column;
  int columns;

  __device__ bool holds(int row, int column) const {
    return rows[row].codes != nullptr && first_column + column < columns;
  }
  __device__ int group(int column) const { return (first_column + column) / format.group; }

  // Floats are given as the bits of a bf16.
  __device__ __attribute__((noinline)) std::uint32_t code(int row, int column) const {
    if (!holds(row, column)) {
      return 0;
    }
    if (format.encoding == Encoding::floats) {
      return to_bf16(read_float(format.type, rows[row].codes, first_column + column));
    }
    const int bit = (first_column + column) * format.bits;
    const std::uint8_t* codes = rows[row].codes;
    const int window = codes[bit / 8] | codes[(bit + format.bits - 1) / 8] << 8;
    return window >> (bit % 8) & ((1 << format.bits) - 1);
  }
  __device__ float scale(int row, int column) const {
    return holds(row, column) ? read_float(format.type, rows[row].scales, group(column)) : 0;
  }
  __device__ float bias(int row, int column) const {
    return holds(row, column) ? read_float(format.type, rows[row].biases, group(column)) : 0;
  }
  __device__ int scale_byte(int row, int column) const {
    return holds(row, column) ? rows[row].scales[group(column)] : 0;
  }
};

__device__ RowBuffers stored_row(const Repack& job, int expert, int packed_row) {
  const bool alternates = job.second.codes != nullptr;
  const int row = alternates ? packed_row / 2 : packed_row;
  if (row >= job.rows) {
    return {};
  }
  const RowBuffers all = alternates && packed_row % 2 == 1 ? job.second : job.first;
  const std::int64_t index = static_cast<std::int64_t>(expert) * job.rows + row;
  return {all.codes + index * job.format.code_bytes(job.columns),
          all.scales + index * job.format.scale_bytes(job.columns),
          all.biases + index * job.format.bias_bytes(job.columns)};
}

// A block packs a strip.
template <class Decoder>
__global__ void repack_kernel(Repack job) {
  wait_for_inputs();
  const int strip = blockIdx.x;
  const int expert = blockIdx.y;
  const int row = strip * kStripRows + lane_index() / 4 * 2;
  const int source_tiles = ceil_div(job.columns, kTileColumns);
  const std::int64_t bytes = Decoder::bytes(job.format);
  std::uint8_t* tiles = job.tiles + expert * job.expert_stride + bytes * strip * job.strip_tiles;
  TileSource source{
      job.format, {stored_row(job, expert, row), stored_row(job, expert, row + 1)}, 0, job.columns};
  for (int tile = warp_index(); tile < source_tiles; tile += kThreads / kWarpLanes) {
    source.first_column = tile * kTileColumns;
    const std::int64_t place =
        tile / job.strip_tiles * job.expert_stride + tile % job.strip_tiles * bytes;
    Decoder::pack(source, job.format, tiles + place);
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
  with_decoder(repack.format, [&]<class Decoder>(Decoder) {
    queue.launch(repack_kernel<Decoder>, {{repack.strips, repack.experts}, kThreads}, repack);
  });
}

void launch_synthesis(Queue& queue, const Synthesis& synthesis) {
  queue.launch(synthesis_kernel, {{kSynthesisBlocks}, kThreads}, synthesis);
}

}  // namespace moerun::gpu
