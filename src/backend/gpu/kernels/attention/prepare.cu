// What comes before attention, for all rows but those that the decode kernel takes.
#include "backend/gpu/kernels/attention/head.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = PrepareHeads::kWarps;
constexpr int kWarpHeads = PrepareHeads::kWarpHeads;

template <class Layout>
__global__ __launch_bounds__(kWarps* kWarpLanes) void prepare_heads_kernel(
    const __grid_constant__ PrepareHeads job) {
  using Vector = Head<Layout::kHeadSize>;
  const int row = blockIdx.x;
  const StepRow token = job.rows[row];
  const int heads = job.heads + 2 * job.kv_heads;
  const int first = (blockIdx.y * kWarps + warp_index()) * kWarpHeads;
  std::uint8_t* keys = Layout::keys(job, token.slot, 0, token.position);
  wait_then_start_next();
  if (first >= heads) {
    return;
  }
  const auto rotation = Vector::rotation_of(job, job.turns + row * job.turn_stride);
  Vector batch[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    batch[i] = Vector::of_row(job, row, min(first + i, heads - 1));
  }
#pragma unroll
  for (int i = 0; i < kWarpHeads && first + i < heads; ++i) {
    const int index = first + i;
    const bool is_query = index < job.heads;
    const bool is_value = index >= job.heads + job.kv_heads;
    const DeviceNorm& norm = is_query ? job.query_norm : job.key_norm;
    if (!is_value) {
      if (norm.gain != nullptr) {
        batch[i].normalize(Vector::gain_of(norm), norm.epsilon);
      }
      batch[i].rotate(rotation);
      batch[i].template spread_for<Layout>();
    }
    if (is_query) {
      batch[i].store(job.queries + head_offset(job, row, index));
    } else {
      const int kv_head = index - job.heads - (is_value ? job.kv_heads : 0);
      batch[i].template store_in<Layout>(keys + (2 * kv_head + is_value) * Layout::kBytes,
                                         token.position % kPageTokens);
    }
  }
}

}  // namespace

void launch_kernel(Queue& queue, const PrepareHeads& job, const LaunchShape& shape) {
  with_layout(
      job, [&]<class Layout>(Layout) { queue.launch(prepare_heads_kernel<Layout>, shape, job); });
}

}  // namespace moerun::gpu
