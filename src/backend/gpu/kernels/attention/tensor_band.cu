// Attention for a band with mma.sync. A block walks its positions a page at a time, and a page's
// keys and values take turns in a ring of buffers.
#include "backend/gpu/kernels/attention/band.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = BandAttention::kThreads;

// Brings parts into shared memory as bf16. Part 2p is the keys of the p-th page, and 2p + 1 its
// values.
template <class Layout>
class PageRing {
  using Widened = PageLayout<Layout::kHeadSize, CacheType::bf16>;
  static constexpr int kBuffers = Layout::kHeadSize == 256 ? 3 : 4;  // They stay within 99 KB.
  static constexpr int kWidenedBytes = Layout::kIsQuantized ? Widened::kBytes : 0;

 public:
  static constexpr int kSharedBytes = kWidenedBytes + kBuffers * Layout::kBytes;

  __device__ PageRing(const AttentionBlock& block, int slot, PositionRange range)
      : block_(block), slot_(slot), range_(range), next_keys_(keys_of(0)) {}

  __device__ void start() {
    for (int part = 0; part < kBuffers - 1; ++part) {
      copy(part);
    }
  }

  // All threads call it, for each part in turn. The part before is then gone.
  __device__ std::uint32_t await(int part) {
    wait_for_copies<kBuffers - 2>();
    __syncthreads();
    copy(part + kBuffers - 1);
    if constexpr (Layout::kIsQuantized) {
      widen(part);
      __syncthreads();
      return shared_address(memory());
    } else {
      return shared_address(buffer(part));
    }
  }

 private:
  __device__ static std::uint8_t* memory() { return dynamic_shared<std::uint8_t, 1024>(); }

  __device__ static std::uint8_t* buffer(unsigned part) {
    return memory() + kWidenedBytes + part % kBuffers * Layout::kBytes;
  }

  // Later positions of the part's page hold another sequence's leavings, which may not be finite.
  __device__ int positions_of(int part) const {
    return range_.end - range_.begin - part / 2 * kPageTokens;
  }

  __device__ const std::uint8_t* keys_of(int part) const {
    const int first = min(range_.begin + part / 2 * kPageTokens, range_.end - 1);
    return Layout::keys(block_, slot_, blockIdx.x, first);
  }

  __device__ void copy(int part) {
    constexpr int kVectors = Layout::kBytes / 16;
    const int positions = positions_of(part);
    const std::uint8_t* from = next_keys_ + part % 2 * Layout::kBytes;
    const std::uint32_t to = shared_address(buffer(part));
#pragma unroll
    for (int first = 0; first < kVectors; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const int place = i / kSheetVectors % kPageTokens;
      if (positions > 0 && (first + kThreads <= kVectors || i < kVectors)) {
        copy_async(to + 16 * i, from + 16 * i, Layout::kIsQuantized || place < positions);
      }
    }
    commit_copies();
    if (part % 2 == 1) {
      next_keys_ = keys_of(part + 1);
    }
  }

  __device__ void widen(int part) const {
    const std::uint8_t* codes = buffer(part);
#pragma unroll 4
    for (int first = 0; first < Widened::kBytes / 16; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const int place = i / kSheetVectors % kPageTokens;
      const int vector = i / (kSheetVectors * kPageTokens) * kSheetVectors + i % kSheetVectors;
      const std::uint32_t scale = *reinterpret_cast<const Bf16*>(
          codes + Layout::scale_offset(place, vector / (kCacheGroup / 8)));
      *reinterpret_cast<uint4*>(memory() + Widened::vector_offset(place, vector)) =
          widen_codes_to_pairs(reinterpret_cast<const uint2*>(codes)[i],
                               place < positions_of(part) ? scale * 0x10001 : 0);
    }
  }

  const AttentionBlock& block_;
  int slot_;
  PositionRange range_;
  const std::uint8_t* next_keys_;  // Of the next part to be copied, looked up ahead.
};

// A warp's queries, which stay in registers.
template <int kHeadSize>
class Queries : public RunningSoftmax<kHeadSize, kPageTokens> {
  static constexpr int kSteps = kHeadSize / 16;

 public:
  __device__ Queries(const AttentionBlock& block, const Piece& piece, int first_query)
      : RunningSoftmax<kHeadSize, kPageTokens>(block, piece, first_query) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto* pairs =
          reinterpret_cast<const std::uint32_t*>(this->query(block, piece, r).values(block, piece));
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        queries_[i / 2][2 * (i % 2) + r] = pairs[4 * i + lane_index() % 4];
      }
    }
  }

  __device__ void score(std::uint32_t keys) {
#pragma unroll
    for (float& score : this->scores) {
      score = 0;
    }
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int first = 0; first < kPageTokens; first += 8) {
        std::uint32_t b[4];
        load_matrices(b, keys + sheets_offset<kPageTokens>(first + lane_index() % 8,
                                                           2 * step + lane_index() / 8));
        mma(this->scores + first / 2, queries_[step], b[0], b[1]);
        mma(this->scores + first / 2, queries_[step + 1], b[2], b[3]);
      }
    }
  }

  __device__ void add_values(std::uint32_t values) {
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
      for (int vector = 0; vector < kHeadSize / 8; vector += 2) {
        std::uint32_t b[4];
        load_matrices_transposed(b,
                                 values + sheets_offset<kPageTokens>(16 * step + lane_index() % 16,
                                                                     vector + lane_index() / 16));
        mma(this->weighted + 4 * vector, this->weights[step], b[0], b[1]);
        mma(this->weighted + 4 * vector + 4, this->weights[step], b[2], b[3]);
      }
    }
  }

 private:
  std::uint32_t queries_[kSteps][4];
};

template <class Layout>
__global__ __launch_bounds__(kThreads, Layout::kHeadSize == 64 ? 2 : 1) void band_attention_kernel(
    const __grid_constant__ BandAttention job) {
  const Piece piece = job.pieces[blockIdx.y];
  if (piece.rows == 0) {
    return;
  }
  const PositionRange range = range_of<kPageTokens>(job, piece, piece.first_position + piece.rows);
  const int first_query = warp_index() * kWarpQueries;
  const bool has_queries = first_query < piece.rows * job.group();
  PageRing<Layout> ring(job, piece.slot, range);
  wait_then_start_next();

  ring.start();
  Queries<Layout::kHeadSize> queries(job, piece, first_query);
#pragma unroll 1
  for (int first = range.begin, part = 0; first < range.end; first += kPageTokens, part += 2) {
    const std::uint32_t keys = ring.await(part);
    if (has_queries) {
      queries.score(keys);
      queries.soften(job, first);
      queries.rescale();
      queries.round_weights();
    }
    const std::uint32_t values = ring.await(part + 1);
    if (has_queries) {
      queries.add_values(values);
    }
  }
  queries.store(job, job.pieces[blockIdx.y]);
}

}  // namespace

void launch_kernel(Queue& queue, const BandAttention& job, const LaunchShape& shape) {
  with_layout(job, [&]<class Layout>(Layout) {
    queue.launch(band_attention_kernel<Layout>,
                 {shape.blocks, shape.threads, PageRing<Layout>::kSharedBytes}, job);
  });
}

}  // namespace moerun::gpu
