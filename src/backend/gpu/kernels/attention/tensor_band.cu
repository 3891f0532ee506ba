// Attention for a band with mma.sync. A block walks its positions a page at a time, and a page's
// keys and values take turns in a ring of buffers.
#include "backend/gpu/kernels/attention/band.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = BandAttention::kThreads;

// Brings parts into shared memory as bf16: for each page its keys, which are several parts in a
// wide head, and then the values that have the block's columns.
template <class Layout>
class PageRing {
  using Part = typename Layout::Part;
  using Widened = PageLayout<Part::kHeadSize, CacheType::bf16>;
  static constexpr int kWidenedBytes = Part::kIsQuantized ? Widened::kBytes : 0;
  static constexpr int kPageParts = Layout::kParts + 1;

 public:
  static constexpr bool kHoldsWholePages = !Layout::kIsQuantized && Layout::kHeadSize <= 128;
  // They stay within 99 KB.
  static constexpr int kBuffers = kHoldsWholePages ? 6 : Part::kHeadSize == 256 ? 3 : 4;
  static constexpr int kSharedBytes = kWidenedBytes + kBuffers * Part::kBytes;

  __device__ PageRing(const AttentionBlock& block, int slot, PositionRange range, int first_column)
      : block_(block),
        slot_(slot),
        range_(range),
        value_part_(first_column / Part::kHeadSize),
        next_keys_(keys_of(0)) {}

  __device__ void start() {
    for (int part = 0; part < (kHoldsWholePages ? kBuffers - 3 : kBuffers - 1); ++part) {
      copy(part);
    }
  }

  // If it holds whole pages, all threads call this, with the part of each page's
  // keys. The values of the page before stay.
  __device__ void await_page(int part) {
    wait_for_copies<kBuffers - 5>();
    meet_at(1, kThreads);
    copy(part + kBuffers - 3);
    copy(part + kBuffers - 2);
  }

  __device__ static std::uint32_t address_of(int part) { return shared_address(buffer(part)); }

  // Otherwise all threads call this, for each part in turn. The part before is then gone.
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
    return memory() + kWidenedBytes + part % kBuffers * Part::kBytes;
  }

  // Later positions of the part's page hold another sequence's leavings, which may not be finite.
  __device__ int positions_of(int part) const {
    return range_.end - range_.begin - part / kPageParts * kPageTokens;
  }

  __device__ const std::uint8_t* keys_of(int part) const {
    const int first = min(range_.begin + part / kPageParts * kPageTokens, range_.end - 1);
    return Layout::keys(block_, slot_, blockIdx.x, first);
  }

  __device__ void copy(int part) {
    constexpr int kVectors = Part::kBytes / 16;
    const int positions = positions_of(part);
    const bool is_values = part % kPageParts == Layout::kParts;
    const std::uint8_t* from =
        next_keys_ + (part % kPageParts + (is_values ? value_part_ : 0)) * Part::kBytes;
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
    if (is_values) {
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
          codes + Part::scale_offset(place, vector / (kCacheGroup / 8)));
      *reinterpret_cast<uint4*>(memory() + Widened::vector_offset(place, vector)) =
          widen_codes_to_pairs(reinterpret_cast<const uint2*>(codes)[i],
                               place < positions_of(part) ? scale * 0x10001 : 0);
    }
  }

  const AttentionBlock& block_;
  int slot_;
  PositionRange range_;
  int value_part_;
  const std::uint8_t* next_keys_;  // Of the next part to be copied, looked up ahead.
};

// A warp's queries, which stay in registers.
template <int kHeadSize>
class Queries : public RunningSoftmax<kHeadSize, kPageTokens> {
  static constexpr int kSteps = kHeadSize / 16;
  static constexpr int kPartSize = std::min(kHeadSize, kWidestWholeHead);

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

  // Takes the parts of the keys in order.
  __device__ void score(std::uint32_t keys, int part) {
#pragma unroll
    for (float& score : this->scores) {
      score = part == 0 ? 0 : score;
    }
    const auto* queries = queries_ + part * kPartSize / 16;
#pragma unroll
    for (int step = 0; step < kPartSize / 16; step += 2) {
#pragma unroll
      for (int first = 0; first < kPageTokens; first += 8) {
        std::uint32_t b[4];
        load_matrices(b, keys + sheets_offset<kPageTokens>(first + lane_index() % 8,
                                                           2 * step + lane_index() / 8));
        mma(this->scores + first / 2, queries[step], b[0], b[1]);
        mma(this->scores + first / 2, queries[step + 1], b[2], b[3]);
      }
    }
  }

  __device__ void weigh(const AttentionBlock& block, int first) {
    this->soften(block, first);
    this->rescale();
    this->round_weights();
  }

  __device__ void add_values(std::uint32_t values) {
    values += sheets_offset<kPageTokens>(0, this->first_column() % kPartSize / 8);
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
      for (int vector = 0; vector < this->kColumns / 8; vector += 2) {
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

// Between two barriers, half of the warps take a page from its scores on, and the others from its
// softmax to the next page's scores. So one half multiplies while the other softens.
template <class Layout>
__device__ void walk_pages(const AttentionBlock& block, PositionRange range, bool has_queries,
                           PageRing<Layout>& ring, Queries<Layout::kHeadSize>& queries) {
  const bool lags = warp_index() >= kThreads / kWarpLanes / 2;
  ring.await_page(0);
#pragma unroll 1
  for (int first = range.begin, part = 0; first < range.end; first += kPageTokens, part += 2) {
    if (has_queries) {
      queries.score(ring.address_of(part), 0);
    }
    if (lags) {
      ring.await_page(part + 2);
    }
    if (has_queries) {
      queries.weigh(block, first);
      queries.add_values(ring.address_of(part + 1));
    }
    if (!lags) {
      ring.await_page(part + 2);
    }
  }
}

template <class Layout>
__device__ void walk_parts(const AttentionBlock& block, PositionRange range, bool has_queries,
                           PageRing<Layout>& ring, Queries<Layout::kHeadSize>& queries) {
#pragma unroll 1
  for (int first = range.begin, part = 0; first < range.end;
       first += kPageTokens, part += Layout::kParts + 1) {
#pragma unroll
    for (int i = 0; i < Layout::kParts; ++i) {
      const std::uint32_t keys = ring.await(part + i);
      if (has_queries) {
        queries.score(keys, i);
        if (i + 1 == Layout::kParts) {
          queries.weigh(block, first);
        }
      }
    }
    const std::uint32_t values = ring.await(part + Layout::kParts);
    if (has_queries) {
      queries.add_values(values);
    }
  }
}

template <class Layout>
__global__ __launch_bounds__(kThreads, Layout::kHeadSize == 64 ? 2 : 1) void band_attention_kernel(
    const __grid_constant__ BandAttention job) {
  const Piece piece = job.pieces[blockIdx.y];
  if (piece.rows == 0) {
    return;
  }
  const PositionRange range = range_of<kPageTokens>(job, piece, piece.first_position + piece.rows);
  const int first_query = warp_index() * kWarpQueries;
  const bool has_queries = first_query < piece.rows * job.group;
  PageRing<Layout> ring(job, piece.slot, range, Queries<Layout::kHeadSize>::first_column());
  wait_then_start_next();

  ring.start();
  Queries<Layout::kHeadSize> queries(job, piece, first_query);
  if constexpr (PageRing<Layout>::kHoldsWholePages) {
    walk_pages(job, range, has_queries, ring, queries);
  } else {
    walk_parts(job, range, has_queries, ring, queries);
  }
  queries.store(job, job.pieces[blockIdx.y]);
}

}  // namespace

void launch_kernel(Queue& queue, const BandAttention& job, const LaunchShape& shape) {
  with_layout<kWidestHead>(job, [&]<class Layout>(Layout) {
    enqueue(queue, band_attention_kernel<Layout>,
            {shape.blocks, shape.threads, PageRing<Layout>::kSharedBytes}, job);
  });
}

}  // namespace moerun::gpu
