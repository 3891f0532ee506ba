// Attention for a prepared row over the groups of positions that its indexer chose.
#include "backend/gpu/kernels/attention/cache_reader.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = kHeadsOfBlock;  // Each also loads and finishes one query head.

template <class Layout, int kHeadSize = Layout::kHeadSize>
struct SharedMemory {
  // Padded against bank conflicts.
  typename Layout::KeyNumber queries[kHeadsOfBlock][kHeadSize + 32];
  StoredPartial<kHeadSize> partials[kWarps][kHeadsOfBlock];
  int starts[kMaxChosenGroups + 1];
};

template <class Layout>
__global__ __launch_bounds__(kWarps* kWarpLanes, 1) void sparse_attention_kernel(
    const __grid_constant__ SparseAttention job) {
  constexpr int kHeadSize = Layout::kHeadSize;
  using Reader = CacheReader<Layout>;
  constexpr int kRoundPositions = kWarps * Reader::kPositions;
  auto& shared = *dynamic_shared<SharedMemory<Layout>>();
  const Piece piece = job.pieces[blockIdx.z];
  if (piece.rows == 0) {
    return;
  }
  const int warp = warp_index();
  const int row = piece.first_row;
  const int kv_head = blockIdx.y;
  const OwnHead own(job, warp);
  const int head = own.index;
  const PositionRange range = sparse_range_of<Reader::kPositions>(job.chosen, piece);
  const float scale = score_scale(job, piece.first_position);
  wait_then_start_next();

  // The row's queries and choices.
  if (lane_index() < kHeadSize / 8) {
    reinterpret_cast<uint4*>(shared.queries[warp])[lane_index()] =
        reinterpret_cast<const uint4*>(query_of<Layout>(job, row, head))[lane_index()];
  }
#pragma unroll 4
  for (int i = threadIdx.x; i <= job.chosen.budget; i += kWarps * kWarpLanes) {
    shared.starts[i] = job.chosen.starts_of(row)[i];
  }
  __syncthreads();

  // The chosen positions, which the warps take in turns.
  const auto from = [&](int first) {
    return [&, first](int octets, int place) {
      return chosen_place<Layout>(job, shared.starts, kv_head, first + 8 * octets + place,
                                  max(range.end, 1));
    };
  };
  Reader reader(0, range.end);
  int first = range.begin + warp * Reader::kPositions;
  reader.load_keys(from(first));
  reader.load_values(from(first));
#pragma unroll 1
  for (; first < range.end; first += kRoundPositions) {
    reader.score(shared.queries[lane_index() / 4], scale, first);
    reader.load_keys(from(first + kRoundPositions));
    reader.add_values();
    reader.load_values(from(first + kRoundPositions));
  }
  reader.store(shared.partials[warp]);
  __syncthreads();

  // Each warp ends one query head.
  const auto load_gates = [&] { return Head<kHeadSize>::load(gates_of(job, row, head)); };
  own.end<Layout>(job, piece, Partial<kHeadSize>::merge(shared.partials, warp), sink_of(job, head),
                  load_gates, job.mixed + head_offset(job, row, head));
}

}  // namespace

void launch_kernel(Queue& queue, const SparseAttention& job, const LaunchShape& shape) {
  with_layout<kWidestWholeHead>(job, [&]<class Layout>(Layout) {
    enqueue(queue, sparse_attention_kernel<Layout>,
            {shape.blocks, shape.threads, sizeof(SharedMemory<Layout>)}, job);
  });
}

}  // namespace moerun::gpu
