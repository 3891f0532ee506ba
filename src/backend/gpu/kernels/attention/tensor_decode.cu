// Norms, RoPE, the cache write and attention for one new token of a sequence. The first cached keys
// and values are loaded before the kernel waits.
#include "backend/gpu/kernels/attention/cache_reader.cuh"
#include "backend/gpu/kernels/common/sm90.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = kHeadsOfBlock;  // Each also prepares and finishes one query head.

template <int kHeadSize>
struct SharedMemory {
  Bf16 queries[kHeadsOfBlock][kHeadSize + 32];                   // Padded against bank conflicts.
  StoredPartial<kHeadSize> partials[kWarps + 1][kHeadsOfBlock];  // The last is the new token's.
  float gates[kHeadsOfBlock][kHeadSize];
};

// By one warp: the first pages of a block that starts when this one ends.
template <class Layout>
__device__ void prefetch_later_piece(const DecodeAttention& job, int kv_head) {
  constexpr int kPages = 3;
  if (const unsigned later = blockIdx.y + job.pieces_ahead; later < gridDim.y) {
    const Piece piece = job.pieces[later];
    const int first = first_visible(job, piece.first_position) + lane_index() * kPageTokens;
    const int positions = min(piece.first_position - first, kPageTokens);
    if (lane_index() < kPages && piece.splits == 1 && positions > kPageTokens / 2) {
      prefetch_to_l2(Layout::keys(job, piece.slot, kv_head, first), 2 * Layout::kBytes);
    }
  }
}

template <class Layout>
__global__ __launch_bounds__(kWarps* kWarpLanes) void decode_attention_kernel(
    const __grid_constant__ DecodeAttention job) {
  constexpr int kHeadSize = Layout::kHeadSize;
  using Reader = CacheReader<Layout>;
  using Vector = Head<kHeadSize>;
  constexpr int kRoundPositions = kWarps * Reader::kPositions;
  auto& shared = *dynamic_shared<SharedMemory<kHeadSize>>();
  const Piece piece = job.pieces[blockIdx.y];
  if (piece.rows == 0) {
    return;
  }
  const int warp = warp_index();
  const int row = piece.first_row;
  const int position = piece.first_position;
  const int kv_head = blockIdx.x / job.blocks_of_group();
  const int place_in_group = blockIdx.x % job.blocks_of_group() * kHeadsOfBlock + warp;
  const int head = kv_head * job.group() + min(place_in_group, job.group() - 1);
  const auto keys_at = [&](int wanted) {
    return Layout::keys(job, piece.slot, kv_head, min(wanted, position));
  };

  // The splits take rounds in turns. Before the wait: the first round's keys and values, and some
  // more pages into L2.
  const int begin = first_visible(job, position);
  const int stride = piece.splits * kRoundPositions;
  const int first_round =
      begin / Reader::kPositions * Reader::kPositions + piece.split * kRoundPositions;
  Reader reader(begin, position);
  int first = first_round + warp * Reader::kPositions;
  const std::uint8_t* keys = keys_at(first);
  std::uint8_t* new_keys = keys_at(position);
  reader.load_keys(reader.in_page(keys, first));
  reader.load_values(reader.in_page(keys, first));
  keys = keys_at(first + stride);
  if (threadIdx.x < job.pages_ahead) {
    const int further = threadIdx.x * kPageTokens;
    const int ahead =
        first_round + (1 + further / kRoundPositions) * stride + further % kRoundPositions;
    if (ahead < position) {
      prefetch_to_l2(keys_at(ahead), 2 * Layout::kBytes);
    }
  }
  if (job.pieces_ahead > 0 && warp == kWarps - 1) {
    prefetch_later_piece<Layout>(job, kv_head);
  }
  const Vector query_gain = Vector::gain_of(job.query_norm);
  const Vector key_gain = Vector::gain_of(job.key_norm);
  const float sink = sink_of(job, head);
  const float scale = score_scale(job, position);
  const auto early = [](auto address) {
    constexpr bool kHasRegisters = kHeadSize < 256 && !Layout::kIsQuantized;
    return kHasRegisters ? computed_now(address) : address;
  };
  const float* projected = early(projected_head(job, row, 0));
  const Turn* turns = early(job.turns + row * job.turn_stride);
  const int query_at = early(head * kHeadSize);
  const int key_at = early((job.heads + kv_head) * kHeadSize);
  Bf16* mixed = early(job.mixed + head_offset(job, row, head));
  start_next_kernel();
  wait_for_inputs();

  // The new token's heads.
  Vector query = Vector::load(projected + query_at);
  Vector key = Vector::load(projected + key_at);
  Vector value = Vector::load(projected + key_at + (job.first_value - job.heads) * kHeadSize);
  const auto rotation = Vector::rotation_of(job, turns);
  const int to_gate = job.first_gate * kHeadSize;
  const Vector gates = job.is_gated ? Vector::load(projected + query_at + to_gate) : Vector{};
  if (job.query_norm.gain != nullptr) {
    query.normalize(query_gain, job.query_norm.epsilon);
    key.normalize(key_gain, job.key_norm.epsilon);
  }
  query.rotate(rotation);
  key.rotate(rotation);
  query.template spread_for<Layout>();
  key.template spread_for<Layout>();
  query.store(shared.queries[warp]);
  __syncthreads();

  // That token does not pass through the cache: it joins the first split's result.
  Partial<kHeadSize> newest;
  if (piece.split == 0) {
    if (job.value_norm.gain != nullptr) {
      value.normalize(Vector::gain_of(job.value_norm), job.value_norm.epsilon);
    }
    // The last warps have the fewest positions to read.
    if (place_in_group == kWarps - 1) {
      key.template store_in<Layout>(new_keys, position % kPageTokens);
    } else if (place_in_group == kWarps - 2) {
      value.template store_in<Layout>(new_keys + Layout::kBytes, position % kPageTokens);
    }
    newest = {value, query.dot(key) * scale, 1};
  }
  newest.store(shared.partials[kWarps][warp]);
  if (job.is_gated) {
    gates.store(shared.gates[warp]);
  }

  // The cached positions, which the warps take in turns.
#pragma unroll 1
  for (; first < position; first += stride) {
    const std::uint8_t* keys_after_next = keys_at(first + 2 * stride);
    reader.score(shared.queries[lane_index() / 4], scale, first);
    reader.load_keys(reader.in_page(keys, first + stride));
    reader.add_values();
    reader.load_values(reader.in_page(keys, first + stride));
    keys = keys_after_next;
  }
  reader.store(shared.partials[warp]);
  __syncthreads();

  // Each warp ends one query head.
  Partial<kHeadSize> result = Partial<kHeadSize>::merge(shared.partials, warp);
  if (place_in_group >= job.group()) {
    return;
  }
  if (piece.splits > 1) {
    result.store(partial_of<kHeadSize>(job, piece, 0, head));
    return;
  }
  end_head(job, result, sink, [&] { return Vector::load(shared.gates[warp]); }, mixed);
}

}  // namespace

void launch_kernel(Queue& queue, const DecodeAttention& job, const LaunchShape& shape) {
  with_layout<kWidestWholeHead>(job, [&]<class Layout>(Layout) {
    LaunchShape sized = shape;
    sized.shared_bytes = sizeof(SharedMemory<Layout::kHeadSize>);
    enqueue(queue, decode_attention_kernel<Layout>, sized, job);
  });
}

}  // namespace moerun::gpu
