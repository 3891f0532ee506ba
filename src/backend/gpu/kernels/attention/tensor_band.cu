// Attention for a band with mma.sync. A block walks its positions a page at a time, and a page's
// keys and values take turns in a ring of buffers.
#include "backend/gpu/kernels/attention/band.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = BandAttention::kThreads;

// Brings parts into shared memory in 16 bits: for each page its keys, which are several parts in a
// wide head, and then the values that have the block's columns.
template <class Layout>
class PartRing {
  using Part = typename Layout::Part;
  using Widened = PageLayout<Part::kHeadSize, CacheType::bf16>;
  static constexpr int kBuffers = Part::kHeadSize == 256 ? 3 : 4;  // They stay within 99 KB.
  static constexpr int kWidenedBytes = Part::kIsQuantized ? Widened::kBytes : 0;
  static constexpr int kPageParts = Layout::kParts + 1;

 public:
  static constexpr int kSharedBytes = kWidenedBytes + kBuffers * Part::kBytes;

  __device__ PartRing(const AttentionBlock& block, int slot, PositionRange range, int first_column)
      : block_(block),
        slot_(slot),
        range_(range),
        value_part_(first_column / Part::kHeadSize),
        next_keys_(keys_of(0)) {}

  __device__ void start() {
    for (int part = 0; part < kBuffers - 1; ++part) {
      copy(part);
    }
  }

  // All threads call it, for each part in turn. The part before is then gone.
  template <class Number>
  __device__ std::uint32_t await(int part) {
    wait_for_copies<kBuffers - 2>();
    __syncthreads();
    copy(part + kBuffers - 1);
    if constexpr (Layout::kIsQuantized) {
      widen<Number>(part);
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

  template <class Number>
  __device__ void widen(int part) const {
    const std::uint8_t* codes = buffer(part);
#pragma unroll 4
    for (int first = 0; first < Widened::kBytes / 16; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const int place = i / kSheetVectors % kPageTokens;
      const int vector = i / (kSheetVectors * kPageTokens) * kSheetVectors + i % kSheetVectors;
      const std::uint32_t scale = *reinterpret_cast<const std::uint16_t*>(
          codes + Part::scale_offset(place, vector / (kCacheGroup / 8)));
      *reinterpret_cast<uint4*>(memory() + Widened::vector_offset(place, vector)) =
          widen_codes_to_pairs<Number>(reinterpret_cast<const uint2*>(codes)[i],
                                       place < positions_of(part) ? scale * 0x10001 : 0);
    }
  }

  const AttentionBlock& block_;
  int slot_;
  PositionRange range_;
  int value_part_;
  const std::uint8_t* next_keys_;  // Of the next part to be copied, looked up ahead.
};

// For a bf16 cache of which shared memory holds three pages, as they lie.
template <class Layout>
class PageRing {
  static constexpr int kPageBytes = 2 * Layout::kBytes;
  static constexpr int kPassBytes = kThreads * 16;

 public:
  static constexpr int kSharedBytes = 3 * kPageBytes;

  __device__ PageRing(const AttentionBlock& block, int slot, PositionRange range, int /*column*/)
      : block_(block),
        slot_(slot),
        end_(range.end),
        ahead_(range.begin),
        memory_(computed_now(shared_address(dynamic_shared<std::uint8_t, 1024>()))),
        page_ahead_(look_up()) {}

  __device__ void start() {
    copy_keys();
    copy_ahead();
  }

  // All threads call it, for each page in turn. The values of the page before stay.
  __device__ void await() {
    wait_for_copies<1>();
    meet_at(1, kThreads);
    copy_ahead();
  }

  // Of the first page's keys, and of the next page's. Values follow their keys.
  __device__ std::uint32_t first() const { return memory_; }
  __device__ std::uint32_t after(std::uint32_t keys) const {
    return keys == memory_ + 2 * kPageBytes ? memory_ : keys + kPageBytes;
  }

 private:
  // A round before its use, so that nothing waits for the table.
  __device__ int look_up() const { return Layout::page_of(block_, slot_, min(ahead_, end_ - 1)); }

  __device__ void copy_ahead() {
    copy(Layout::kBytes, ahead_ - kPageTokens);
    place_ = after(place_);
    copy_keys();
  }

  __device__ void copy_keys() {
    source_ =
        computed_now(Layout::keys_of_page(block_, page_ahead_, blockIdx.x) + threadIdx.x * 16);
    copy(0, ahead_);
    ahead_ += kPageTokens;
    page_ahead_ = look_up();
  }

  // Later positions of the page hold another sequence's leavings, which may not be finite.
  __device__ void copy(int offset, int first_position) const {
    const int left = end_ - first_position - static_cast<int>(threadIdx.x) / kSheetVectors;
    if (first_position < end_) {
#pragma unroll
      for (int at = 0; at < Layout::kBytes; at += kPassBytes) {
        copy_async(place_ + threadIdx.x * 16 + offset + at, source_ + offset + at,
                   at / kSheetRowBytes % kPageTokens < left);
      }
    }
    commit_copies();
  }

  const AttentionBlock& block_;
  int slot_;
  int end_;
  int ahead_;  // The first position of the next page whose keys are to be copied.
  std::uint32_t memory_;
  int page_ahead_;
  std::uint32_t place_ = memory_;         // Of the page before that one,
  const std::uint8_t* source_ = nullptr;  // and this thread's first vector of it in the cache.
};

template <class Layout>
using RingOf = std::conditional_t<!Layout::kIsQuantized && Layout::kHeadSize <= 128,
                                  PageRing<Layout>, PartRing<Layout>>;

// A warp's queries, which stay in registers.
template <class Layout>
class Queries : public RunningSoftmax<Layout::kHeadSize, kPageTokens> {
  using KeyNumber = typename Layout::KeyNumber;
  static constexpr int kHeadSize = Layout::kHeadSize;
  static constexpr int kSteps = kHeadSize / 16;
  static constexpr int kPartSize = std::min(kHeadSize, kWidestWholeHead);

 public:
  __device__ Queries(const AttentionBlock& block, const Piece& piece, int first_query)
      : RunningSoftmax<kHeadSize, kPageTokens>(block, piece, first_query) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const BandQuery own = this->query(block, piece, r);
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(own.values<Layout>(block, piece));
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
    const std::uint32_t own =
        computed_now(keys + sheets_offset<kPageTokens>(lane_index() % 8, lane_index() / 8));
    const auto* queries = queries_ + part * kPartSize / 16;
#pragma unroll
    for (int step = 0; step < kPartSize / 16; step += 2) {
#pragma unroll
      for (int first = 0; first < kPageTokens; first += 8) {
        std::uint32_t b[4];
        load_matrices(b, beside(own, first, 2 * step));
        mma<KeyNumber>(this->scores + first / 2, queries[step], b[0], b[1]);
        mma<KeyNumber>(this->scores + first / 2, queries[step + 1], b[2], b[3]);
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
    const std::uint32_t own =
        computed_now(values + sheets_offset<kPageTokens>(lane_index() % 16, lane_index() / 16));
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
      for (int vector = 0; vector < this->kColumns / 8; vector += 2) {
        std::uint32_t b[4];
        load_matrices_transposed(b, beside(own, 16 * step, vector));
        mma(this->weighted + 4 * vector, this->weights[step], b[0], b[1]);
        mma(this->weighted + 4 * vector + 4, this->weights[step], b[2], b[3]);
      }
    }
  }

 private:
  // So many rows and vectors on from an address, by a constant and one of a few exclusive ors. The
  // rows are a multiple of eight, and the vectors share no bit with the address's own.
  __device__ static std::uint32_t beside(std::uint32_t own, int rows, int vectors) {
    const int in_sheet = vectors % kSheetVectors;
    return (own ^ in_sheet * 16) + sheets_offset<kPageTokens>(rows, vectors - in_sheet);
  }

  std::uint32_t queries_[kSteps][4];
};

// Between two barriers, half of the warps take a page from its scores on, and the others from its
// softmax to the next page's scores. So one half multiplies while the other softens.
template <class Layout>
__device__ void walk(const AttentionBlock& block, PositionRange range, bool has_queries,
                     PageRing<Layout>& ring, Queries<Layout>& queries) {
  const bool lags = warp_index() >= kThreads / kWarpLanes / 2;
  std::uint32_t keys = ring.first();
  ring.await();
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += kPageTokens) {
    if (has_queries) {
      queries.score(keys, 0);
    }
    if (lags) {
      ring.await();
    }
    if (has_queries) {
      queries.weigh(block, first);
      queries.add_values(keys + Layout::kBytes);
    }
    if (!lags) {
      ring.await();
    }
    keys = ring.after(keys);
  }
}

template <class Layout>
__device__ void walk(const AttentionBlock& block, PositionRange range, bool has_queries,
                     PartRing<Layout>& ring, Queries<Layout>& queries) {
#pragma unroll 1
  for (int first = range.begin, part = 0; first < range.end;
       first += kPageTokens, part += Layout::kParts + 1) {
#pragma unroll
    for (int i = 0; i < Layout::kParts; ++i) {
      const std::uint32_t keys = ring.template await<typename Layout::KeyNumber>(part + i);
      if (has_queries) {
        queries.score(keys, i);
        if (i + 1 == Layout::kParts) {
          queries.weigh(block, first);
        }
      }
    }
    const std::uint32_t values = ring.template await<Bf16>(part + Layout::kParts);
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
  RingOf<Layout> ring(job, piece.slot, range, Queries<Layout>::first_column());
  wait_then_start_next();

  ring.start();
  Queries<Layout> queries(job, piece, first_query);
  walk(job, range, has_queries, ring, queries);
  if constexpr (Layout::kIsQuantized) {
    // A group of columns lies in four lanes. Bit 1 of an index chooses the query.
    spread<0b1101, 4>(queries.weighted);
  }
  queries.store(job, job.pieces[blockIdx.y]);
}

}  // namespace

void launch_kernel(Queue& queue, const BandAttention& job, const LaunchShape& shape) {
  with_layout<kWidestHead>(job, [&]<class Layout>(Layout) {
    enqueue(queue, band_attention_kernel<Layout>,
            {shape.blocks, shape.threads, RingOf<Layout>::kSharedBytes}, job);
  });
}

}  // namespace moerun::gpu
