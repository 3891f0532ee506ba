// Attention for many tokens of a sequence: a block takes one query head of a band of tokens, and
// walks the cache a page at a time with a running softmax. Scores are in units of log2.
#include "backend/gpu/kernels/attention/attention.cuh"
#include "backend/gpu/kernels/common/wgmma.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarpRows = PrefillAttention::kWarpRows;
constexpr int kThreads = PrefillAttention::kThreads;

// A page's keys or values in shared memory: [kHeadSize / 64, kPageTokens, 64], swizzled.
template <int kHeadSize>
struct SharedPage {
  static constexpr int kBlockBytes = kPageTokens * 128;
  static constexpr int kBytes = kHeadSize / 64 * kBlockBytes;
  std::uint32_t address;

  __device__ std::uint32_t at(int position, int vector) const {
    return address + vector / 8 * kBlockBytes + swizzled_offset(position, vector % 8);
  }

  // Positions from `valid` on hold another sequence's leavings, which may not be finite.
  __device__ void copy_from(const Bf16* rows, int valid) const {
    constexpr int kRowVectors = kHeadSize / 8;
#pragma unroll
    for (int first = 0; first < kPageTokens * kRowVectors; first += kThreads) {
      const int i = first + threadIdx.x;
      copy_async(at(i / kRowVectors, i % kRowVectors), rows + i * 8, i / kRowVectors < valid);
    }
  }
};

// A warp's 16 queries. Lane 4g + t keeps rows g and g + 8.
template <int kHeadSize, bool kWgmma>
class Queries {
  static constexpr int kSteps = kHeadSize / 16;
  using Page = SharedPage<kHeadSize>;

 public:
  __device__ Queries(const PrefillAttention& job, const RowRun& band, int head) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp_index() * kWarpRows + 8 * r + lane_index() / 4;
      const int real_row = min(row, band.rows - 1);
      const int offset = ((band.first_row + real_row) * job.heads + head) * kHeadSize;
      rows_[r] = row < band.rows ? band.first_row + row : -1;
      positions_[r] = band.first_position + real_row;
      scales_[r] = score_scale(job, positions_[r]);
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(job.queries + offset);
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        queries_[i / 2][2 * (i % 2) + r] = pairs[4 * i + lane_index() % 4];
      }
    }
  }

  __device__ void score(const Page& keys) {
#pragma unroll
    for (float& score : scores_) {
      score = 0;
    }
    if constexpr (kWgmma) {
      pin(scores_);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma<kPageTokens>(scores_, queries_[step], swizzled_operand(keys.at(0, 2 * step)));
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(scores_);
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
        for (int first = 0; first < kPageTokens; first += 8) {
          std::uint32_t b[4];
          load_matrices(b, keys.at(first + lane_index() % 8, 2 * step + lane_index() / 8));
          mma(scores_ + first / 2, queries_[step], b[0], b[1]);
          mma(scores_ + first / 2, queries_[step + 1], b[2], b[3]);
        }
      }
    }
  }

  __device__ void mask(const AttentionBlock& block, int first_position) {
    const int firsts[2] = {first_visible(block, positions_[0]),
                           first_visible(block, positions_[1])};
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) {
      const int key = first_position + i / 4 * 8 + 2 * (lane_index() % 4) + i % 2;
      scores_[i] =
          key >= firsts[i / 2 % 2] && key <= positions_[i / 2 % 2] ? scores_[i] : -INFINITY;
    }
  }

  __device__ void add_values(const Page& values) {
    std::uint32_t probabilities[kPageTokens / 16][4];
    soften(probabilities);
    if constexpr (kWgmma) {
#pragma unroll
      for (auto& operand : probabilities) {
        pin(operand);
      }
      pin(weighted_);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kPageTokens / 16; ++step) {
        wgmma<kHeadSize, true>(weighted_, probabilities[step],
                               swizzled_operand(values.at(16 * step, 0), Page::kBlockBytes));
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(weighted_);
    } else {
#pragma unroll
      for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
        for (int vector = 0; vector < kHeadSize / 8; vector += 2) {
          std::uint32_t b[4];
          load_matrices_transposed(
              b, values.at(16 * step + lane_index() % 16, vector + lane_index() / 16));
          mma(weighted_ + 4 * vector, probabilities[step], b[0], b[1]);
          mma(weighted_ + 4 * vector + 4, probabilities[step], b[2], b[3]);
        }
      }
    }
  }

  __device__ void store(const AttentionBlock& block, int head) const {
    const float sink = block.sinks == nullptr ? -INFINITY : block.sinks[head] * kLog2E;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = 1 / (sum_lanes<1, 4>(sums_[r]) + fast_exp2(sink - tops_[r]));
      if (rows_[r] >= 0) {
        auto* pairs = reinterpret_cast<std::uint32_t*>(block.mixed +
                                                       (rows_[r] * block.heads + head) * kHeadSize);
        const auto* gates = reinterpret_cast<const float2*>(
            projected_head<kHeadSize>(block, rows_[r], block.heads + 2 * block.kv_heads + head));
#pragma unroll
        for (int i = 2 * r; i < kHeadSize / 2; i += 4) {
          const int pair = i - 2 * r + lane_index() % 4;
          float2 factors = {factor, factor};
          if (block.is_gated) {
            const float2 gate = __ldcg(gates + pair);
            factors = {factor * sigmoid(gate.x), factor * sigmoid(gate.y)};
          }
          pairs[pair] = pack_bf16(weighted_[i] * factors.x, weighted_[i + 1] * factors.y);
        }
      }
    }
  }

 private:
  // The running softmax. The sums' layout is also that of the next product's A operand.
  __device__ void soften(std::uint32_t (&probabilities)[kPageTokens / 16][4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (int i = 2 * r; i < kPageTokens / 2; i += 4) {
        top = fmaxf(top, fmaxf(scores_[i], scores_[i + 1]));
      }
      top = fmaxf(tops_[r], max_lanes<1, 4>(top) * scales_[r]);
      const float factor = fast_exp2(tops_[r] - top);
      tops_[r] = top;
      sums_[r] *= factor;
#pragma unroll
      for (int i = 2 * r; i < kHeadSize / 2; i += 4) {
        weighted_[i] *= factor;
        weighted_[i + 1] *= factor;
      }
#pragma unroll
      for (int i = 2 * r; i < kPageTokens / 2; i += 4) {
        const float low = fast_exp2(scores_[i] * scales_[r] - top);
        const float high = fast_exp2(scores_[i + 1] * scales_[r] - top);
        sums_[r] += low + high;
        probabilities[i / 8][i / 2 % 4] = pack_bf16(low, high);
      }
    }
  }

  float scales_[2];
  int rows_[2];  // Of the step; negative past the band's end.
  int positions_[2];
  std::uint32_t queries_[kSteps][4];
  float scores_[kPageTokens / 2];
  float weighted_[kHeadSize / 2] = {};
  float tops_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};
};

// Keys and values take turns in a ring of buffers, which stays within 96 KB.
template <int kHeadSize>
constexpr int kBuffers = kHeadSize == 256 ? 3 : 4;

template <int kHeadSize, bool kWgmma>
__global__ __launch_bounds__(kThreads, kHeadSize == 64 ? 2 : 1) void prefill_attention_kernel(
    const __grid_constant__ PrefillAttention job) {
  if constexpr (kCompilesWgmma || !kWgmma) {
    using Page = SharedPage<kHeadSize>;
    const auto* buffers = dynamic_shared<std::uint8_t, kSwizzleBytes>();
    const int head = blockIdx.x;
    const RowRun band = job.runs[gridDim.y - 1 - blockIdx.y];  // The longest start first.
    const int end = band.first_position + band.rows;
    const int begin = first_visible(job, band.first_position) / kPageTokens * kPageTokens;
    // Part 2p is the keys of the p-th page, and part 2p + 1 its values.
    const auto buffer = [&](unsigned part) {
      return Page{shared_address(buffers) + part % kBuffers<kHeadSize> * Page::kBytes};
    };
    const int kv_head = head / job.group();
    const auto copy_part = [&](int part) {
      const int first = begin + part / 2 * kPageTokens;
      if (first < end) {
        const Bf16* keys = cached_key<kHeadSize>(job, band.slot, kv_head, first);
        buffer(part).copy_from(keys + part % 2 * kPageTokens * kHeadSize, end - first);
      }
      commit_copies();
    };
    const auto await_part = [&](int part) {
      wait_for_copies<kBuffers<kHeadSize> - 2>();
      if constexpr (kWgmma) {
        publish_to_wgmma();
      }
      __syncthreads();
      copy_part(part + kBuffers<kHeadSize> - 1);
    };

    wait_then_start_next();
    for (int part = 0; part < kBuffers<kHeadSize> - 1; ++part) {
      copy_part(part);
    }
    Queries<kHeadSize, kWgmma> queries(job, band, head);
    // Four warps skip a page together, as wgmma needs.
    const int lowest = band.first_position + warp_index() / 4 * 4 * kWarpRows;
    const int highest = lowest + 4 * kWarpRows - 1;
#pragma unroll 1
    for (int first = begin, part = 0; first < end; first += kPageTokens, part += 2) {
      const int last = first + kPageTokens - 1;
      const bool sees_any = lowest < end && first <= highest && last >= first_visible(job, lowest);
      await_part(part);
      if (sees_any) {
        queries.score(buffer(part));
        if (last > lowest || first < first_visible(job, highest)) {
          queries.mask(job, first);
        }
      }
      await_part(part + 1);
      if (sees_any) {
        queries.add_values(buffer(part + 1));
      }
    }
    queries.store(job, head);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const PrefillAttention& job, const LaunchShape& shape) {
  with_head_size(job.head_size, [&](auto size) {
    constexpr int kHeadSize = decltype(size)::value;
    const auto kernel = job.uses_wgmma ? prefill_attention_kernel<kHeadSize, kHeadSize <= 128>
                                       : prefill_attention_kernel<kHeadSize, false>;
    const int shared_bytes = kBuffers<kHeadSize> * SharedPage<kHeadSize>::kBytes;
    queue.launch(kernel, {shape.blocks, shape.threads, shared_bytes}, job);
  });
}

}  // namespace moerun::gpu
