// What comes before attention. The decode kernel prepares the heads of its own rows.
#include "backend/gpu/kernels/attention/head.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = PrepareHeads::kWarps;
constexpr int kWarpHeads = PrepareHeads::kWarpHeads;

// Of a row's q8 key. A job without queries gives zeros, which guide nothing.
template <class Layout, class Vector = Head<Layout::kHeadSize>>
__device__ Vector guide_of(const PrepareHeads& job, int row, int kv_head,
                           const typename Vector::Rotation& rotation) {
  Vector guide;
  if constexpr (Layout::kIsQuantized) {
    const int queries = job.heads == 0 ? 0 : min(job.group, kGuidingQueries);
#pragma unroll(Layout::kHeadSize <= kWidestWholeHead ? 2 : 1)
    for (int i = 0; i < queries; ++i) {
      guide.add(1, Vector::normed_query(job, row, kv_head * job.group + i));
    }
    guide.rotate(rotation);
    guide.template spread_for<Layout>();
  }
  return guide;
}

template <class Layout>
__global__ __launch_bounds__(kWarps* kWarpLanes) void prepare_heads_kernel(
    const __grid_constant__ PrepareHeads job) {
  using Vector = Head<Layout::kHeadSize>;
  const int row = blockIdx.x;
  const StepRow token = job.rows[row];
  const int heads = job.heads + 2 * job.kv_heads;
  const int first = (blockIdx.y * kWarps + warp_index()) * kWarpHeads;
  std::uint8_t* keys = Layout::keys(job, token.slot, 0, token.position);
  if (job.heads == 0) {
    start_next_kernel();  // It only fills the cache, which nothing in this step reads.
  }
  wait_then_start_next();
  if (first >= heads) {
    return;
  }
  const auto rotation = Vector::rotation_of(job, job.turns + row * job.turn_stride);
  Vector batch[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int index = min(first + i, heads - 1);
    const int value = index - job.heads - job.kv_heads;
    batch[i] = Vector::of_row(job, row, value < 0 ? index : job.first_value + value);
  }
#pragma unroll
  for (int i = 0; i < kWarpHeads && first + i < heads; ++i) {
    const int index = first + i;
    const bool is_query = index < job.heads;
    const bool is_value = index >= job.heads + job.kv_heads;
    const DeviceNorm& norm = is_query ? job.query_norm : is_value ? job.value_norm : job.key_norm;
    if (norm.gain != nullptr) {
      batch[i].normalize(Vector::gain_of(norm), norm.epsilon);
    }
    if (!is_value) {
      batch[i].rotate(rotation);
      batch[i].template spread_for<Layout>();
    } else {
      batch[i].template spread_groups_for<Layout>();
    }
    if (is_query) {
      batch[i].store(query_of<Layout>(job, row, index));
    } else {
      const int kv_head = index - job.heads - (is_value ? job.kv_heads : 0);
      const Vector guide = is_value ? Vector{} : guide_of<Layout>(job, row, kv_head, rotation);
      batch[i].template store_in<Layout>(keys + (2 * kv_head + is_value) * Layout::kBytes,
                                         token.position % kPageTokens, !is_value, guide);
    }
  }
}

__global__ __launch_bounds__(NormAcrossHeads::kThreads) void norm_across_heads_kernel(
    const __grid_constant__ NormAcrossHeads job) {
  constexpr int kStep = 4 * NormAcrossHeads::kThreads;
  const bool is_key = blockIdx.y == 1;
  const DeviceNorm& norm = is_key ? job.key_norm : job.query_norm;
  const int width = (is_key ? job.kv_heads : job.heads) * job.head_size;
  float* const values = job.values + static_cast<std::int64_t>(blockIdx.x) * job.projected_stride +
                        (is_key ? job.heads * job.head_size : 0);
  wait_then_start_next();
  float squares = 0;
#pragma unroll 4
  for (int at = 4 * threadIdx.x; at < width; at += kStep) {
    const float4 x = load_four(values + at);
    squares += sum_four(x * x);
  }
  const float factor = rsqrtf(sum_block(squares) / width + norm.epsilon);
  for (int at = 4 * threadIdx.x; at < width; at += kStep) {
    store_four(values + at, load_four(values + at) * load_four(norm.gain + at) * factor);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const NormAcrossHeads& job, const LaunchShape& shape) {
  enqueue(queue, norm_across_heads_kernel, shape, job);
}

void launch_kernel(Queue& queue, const PrepareHeads& job, const LaunchShape& shape) {
  with_layout<kWidestHead>(
      job, [&]<class Layout>(Layout) { enqueue(queue, prepare_heads_kernel<Layout>, shape, job); });
}

}  // namespace moerun::gpu
