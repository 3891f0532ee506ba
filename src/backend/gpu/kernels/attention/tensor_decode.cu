// Norms, RoPE, the cache write and attention for one new token of a sequence. The first cached keys
// and values are loaded before the kernel waits.
#include "backend/gpu/kernels/attention/cache_reader.cuh"
#include "backend/gpu/kernels/common/sm90.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = kHeadsOfBlock;  // Each also prepares and finishes one query head.

template <class Layout, int kHeadSize = Layout::kHeadSize>
struct SharedMemory {
  // Padded against bank conflicts.
  typename Layout::KeyNumber queries[kHeadsOfBlock][kHeadSize + 32];
  StoredPartial<kHeadSize> partials[kWarps + 1][kHeadsOfBlock];  // The last is the new token's.
  float gates[kHeadsOfBlock][kHeadSize];
};

// Of the new token's q8 key, in the first block of its group.
template <class Layout, class Vector = Head<Layout::kHeadSize>>
__device__ Vector guide_of(const DecodeAttention& job, const SharedMemory<Layout>& shared) {
  static_assert(kGuidingQueries <= kHeadsOfBlock);
  Vector guide;
  if constexpr (Layout::kIsQuantized) {
#pragma unroll
    for (int head = 0; head < kGuidingQueries; ++head) {
      guide.add(head < job.group ? 1 : 0, Vector::load(shared.queries[head]));
    }
  }
  return guide;
}

// By one warp: the first pages of a block that starts later than this one.
template <class Layout>
__device__ void prefetch_later_piece(const DecodeAttention& job, int kv_head) {
  constexpr int kPages = 3;
  if (const unsigned later = blockIdx.z + job.pieces_ahead; later < gridDim.z) {
    const Piece piece = job.pieces[later];
    const int first = first_visible(job, piece.first_position) + lane_index() * kPageTokens;
    const int positions = min(piece.first_position - first, kPageTokens);
    if (lane_index() < kPages && piece.splits == 1 && positions > kPageTokens / 2) {
      prefetch_to_l2(Layout::keys(job, piece.slot, kv_head, first), 2 * Layout::kBytes);
    }
  }
}

template <class Layout, int kBlocksOnSm>
__global__ __launch_bounds__(kWarps* kWarpLanes, kBlocksOnSm) void decode_attention_kernel(
    const __grid_constant__ DecodeAttention job) {
  constexpr int kHeadSize = Layout::kHeadSize;
  using Reader = CacheReader<Layout>;
  using Vector = Head<kHeadSize>;
  constexpr int kRoundPositions = kWarps * Reader::kPositions;
  auto& shared = *dynamic_shared<SharedMemory<Layout>>();
  const Piece piece = job.pieces[blockIdx.z];
  const int warp = warp_index();
  const int kv_head = blockIdx.y;
  const OwnHead own(job, warp);
  const int head = own.index;
  const Vector query_gain = Vector::gain_of(job.query_norm);
  const Vector key_gain = Vector::gain_of(job.key_norm);
  const float sink = sink_of(job, head);
  if (piece.rows == 0) {
    return;
  }
  const int row = piece.first_row;
  const int position = piece.first_position;
  const auto page_at = [&](int wanted) {
    return Layout::page_of(job, piece.slot, min(wanted, position));
  };
  const auto keys_of = [&](int page) { return Layout::keys_of_page(job, page, kv_head); };

  // The splits take rounds in turns. Before the wait: the first round's keys and values, and some
  // more pages into L2.
  const int begin = first_visible(job, position);
  const int stride = piece.splits * kRoundPositions;
  const int first_round = (begin & -Reader::kPositions) + piece.split * kRoundPositions;
  Reader reader(begin, position);
  int first = first_round + warp * Reader::kPositions;
  // Lanes 0 and 1 find the pages of the first two rounds, and the others that of the new token.
  const int pages = page_at(lane_index() < 2 ? first + lane_index() * stride : position);
  const float scale = score_scale(job, position);
  const auto early = [](auto address) {
    constexpr bool kHasRegisters = kHeadSize * kBlocksOnSm < 256 && !Layout::kIsQuantized;
    return kHasRegisters ? computed_now(address) : address;
  };
  const float* projected = projected_head(job, row, 0);
  const float* own_query = early(projected + head * kHeadSize);
  const float* own_key = early(projected + (job.heads + kv_head) * kHeadSize);
  const Turn* turns = early(job.turns + row * job.turn_stride);
  const auto first_positions = reader.in_page(keys_of(from_lane(pages, 0)), first);
  reader.load_keys(first_positions);
  reader.load_values(first_positions);
  if (threadIdx.x < job.pages_ahead) {
    const int further = threadIdx.x * kPageTokens;
    const int ahead =
        first_round + (1 + further / kRoundPositions) * stride + further % kRoundPositions;
    if (ahead < position) {
      prefetch_to_l2(keys_of(page_at(ahead)), 2 * Layout::kBytes);
    }
  }
  if (job.pieces_ahead > 0 && warp == kWarps - 1) {
    prefetch_later_piece<Layout>(job, kv_head);
  }
  start_next_kernel();
  wait_for_inputs();

  // The new token's heads.
  Vector query = Vector::load(own_query);
  Vector key = Vector::load(own_key);
  Vector value = Vector::load(own_key + (job.first_value - job.heads) * kHeadSize);
  const auto rotation = Vector::rotation_of(job, turns);
  const int to_gate = job.first_gate * kHeadSize;
  const Vector gates = job.is_gated ? Vector::load(own_query + to_gate) : Vector{};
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
    std::uint8_t* new_keys = keys_of(from_lane(pages, 2));
    if (job.value_norm.gain != nullptr) {
      value.normalize(Vector::gain_of(job.value_norm), job.value_norm.epsilon);
    }
    value.template spread_groups_for<Layout>();
    // The last warps have the fewest positions to read.
    if (own.place_in_group == kWarps - 1) {
      key.template store_in<Layout>(new_keys, position % kPageTokens, /*is_key=*/true,
                                    guide_of<Layout>(job, shared));
    } else if (own.place_in_group == kWarps - 2) {
      value.template store_in<Layout>(new_keys + Layout::kBytes, position % kPageTokens,
                                      /*is_key=*/false);
    }
    newest = {value, query.dot(key) * scale, 1};
  }
  newest.store(shared.partials[kWarps][warp]);
  if (job.is_gated) {
    gates.store(shared.gates[warp]);
  }

  // The cached positions, which the warps take in turns.
  int next_page = from_lane(pages, 1);
#pragma unroll 1
  while (first < position) {
    reader.score(shared.queries[lane_index() / 4], scale, first);
    first += stride;
    // The last round loads nothing. With a quantized cache, this way out would spill registers.
    if (!Layout::kIsQuantized && first >= position) {
      reader.add_values();
      break;
    }
    const auto next = reader.in_page(keys_of(next_page), first);
    reader.load_keys(next);
    next_page = page_at(first + stride);
    reader.add_values();
    reader.load_values(next);
  }
  reader.store(shared.partials[warp]);
  Bf16* mixed = early(job.mixed + head_offset(job, row, head));
  __syncthreads();

  // Each warp ends one query head.
  const auto load_gates = [&] { return Vector::load(shared.gates[warp]); };
  own.end<Layout>(job, piece, Partial<kHeadSize>::merge(shared.partials, warp), sink, load_gates,
                  mixed);
}

}  // namespace

void launch_kernel(Queue& queue, const DecodeAttention& job, const LaunchShape& shape) {
  with_layout<kWidestWholeHead>(job, [&]<class Layout>(Layout) {
    LaunchShape sized = shape;
    sized.shared_bytes = sizeof(SharedMemory<Layout>);
    constexpr int kMost = Layout::kHeadSize <= 128 && !Layout::kIsQuantized ? 2 : 1;
    enqueue(queue,
            job.shares_sms ? decode_attention_kernel<Layout, kMost>
                           : decode_attention_kernel<Layout, 1>,
            sized, job);
  });
}

}  // namespace moerun::gpu
