// The running softmax of a band, which both kinds of tensor core keep alike.
#pragma once

#include "backend/gpu/kernels/attention/attention.cuh"
#include "backend/gpu/kernels/common/ptx.cuh"

namespace moerun::gpu {

constexpr int kWarpQueries = 16;

// A band's queries are [its rows, the heads of its KV head]. Those past its end repeat its last
// row.
struct BandQuery {
  __device__ BandQuery(const AttentionBlock& block, const Piece& piece, int index)
      : exists(index < piece.rows * block.group),
        place(min(index / block.group, piece.rows - 1)),
        head(blockIdx.x * block.group + index % block.group) {}

  template <class Layout>
  __device__ const auto* values(const AttentionBlock& block, const Piece& piece) const {
    return query_of<Layout>(block, piece.first_row + place, head);
  }

  bool exists;
  int place;  // Among the piece's rows.
  int head;
};

// Sixteen queries of a warp, which meet kPositions keys at a time. Lane 4g + t keeps queries g and
// g + 8. A round is: fill `scores`, soften, rescale, round_weights, and add to `weighted`.
template <int kHeadSize, int kPositions>
class RunningSoftmax {
 public:
  static constexpr int kColumns = columns_of_block(kHeadSize);

  __device__ static int first_column() { return kColumns < kHeadSize ? blockIdx.z * kColumns : 0; }

  __device__ RunningSoftmax(const AttentionBlock& block, const Piece& piece, int first_query)
      : first_query_(first_query),
        all_see_{first_visible(block, piece.first_position + piece.rows - 1),
                 piece.first_position + 1} {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      positions_[r] = piece.first_position + query(block, piece, r).place;
      scales_[r] = score_scale(block, positions_[r]);
    }
  }

  __device__ BandQuery query(const AttentionBlock& block, const Piece& piece, int r) const {
    return {block, piece, first_query_ + 8 * r + lane_index() / 4};
  }

  // Turns the scores of the keys from position `first` on into weights. It does not touch
  // `weighted`, so a product may be adding to that meanwhile.
  __device__ void soften(const AttentionBlock& block, int first) {
    if (first < all_see_.begin || first + kPositions > all_see_.end) {
      mask(block, first);
    }
    raise_tops();
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int r = i / 2 % 2;
      scores[i] = fast_exp2(scores[i] * scales_[r] - tops_[r]);
      sums_[r] += scores[i];
    }
  }

  __device__ void rescale() {
    if (is_raised_) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        weighted[i] *= factors_[i / 2 % 2];
      }
    }
  }

  // The layout of one product's sums is that of the next one's A operand.
  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      weights[i / 8][i / 2 % 4] = pack_bf16(scores[i], scores[i + 1]);
    }
  }

  __device__ void store(const AttentionBlock& block, const Piece& piece) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const BandQuery own = query(block, piece, r);
      const float sum = sum_lanes<1, 4>(sums_[r]);
      if (own.exists && piece.splits > 1) {
        store_partial(partial_of<kHeadSize>(block, piece, own.place, own.head), r, sum);
      } else if (own.exists) {
        store_result(block, piece.first_row + own.place, own.head, r, sum);
      }
    }
  }

  static constexpr int kScores = kPositions / 2;
  float scores[kScores];
  std::uint32_t weights[kPositions / 16][4];
  float weighted[kColumns / 2] = {};

 private:
  // A top need not be the largest score, so long as no weight overflows. Letting it lag by this
  // much spares nearly every round the rescaling, and costs no precision in floating point.
  static constexpr float kLag = 8;

  __device__ void mask(const AttentionBlock& block, int first) {
    const int own_first = first + 2 * (lane_index() % 4);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int lowest = first_visible(block, positions_[r]) - own_first;
      const int highest = positions_[r] - own_first;
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        const int key = i / 2 * 8 + i % 2;
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = key >= lowest && key <= highest ? score : -INFINITY;
      }
    }
  }

  __device__ void raise_tops() {
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) {
      largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    }
    const float own[2] = {fmaxf(largest[0], largest[1]) * scales_[0],
                          fmaxf(largest[2], largest[3]) * scales_[1]};
    is_raised_ = any_lane(own[0] > tops_[0] + kLag || own[1] > tops_[1] + kLag);
    if (is_raised_) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = fmaxf(tops_[r], max_lanes<1, 4>(own[r]));
        factors_[r] = fast_exp2(tops_[r] - top);
        sums_[r] *= factors_[r];
        tops_[r] = top;
      }
    }
  }

  __device__ void store_partial(StoredPartial<kHeadSize>& out, int r, float sum) const {
    auto* pairs = reinterpret_cast<float2*>(out.weighted + first_column()) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 4) {
      pairs[i] = {weighted[i + 2 * r], weighted[i + 2 * r + 1]};
    }
    if (lane_index() % 4 == 0) {
      out.top = tops_[r];
      out.sum = sum;
    }
  }

  __device__ void store_result(const AttentionBlock& block, int row, int head, int r,
                               float sum) const {
    const float factor = __fdividef(1, sum + fast_exp2(sink_of(block, head) - tops_[r]));
    const int quarter = lane_index() % 4;
    auto* pairs = reinterpret_cast<std::uint32_t*>(block.mixed + head_offset(block, row, head) +
                                                   first_column());
    const auto store_each = [&](const auto& factors_of) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
        const float2 factors = factors_of(i);
        pairs[i + quarter] =
            pack_bf16(weighted[i + 2 * r] * factors.x, weighted[i + 2 * r + 1] * factors.y);
      }
    };
    if (!block.is_gated) {
      store_each([&](int /*i*/) { return float2{factor, factor}; });
      return;
    }
    // All loads come first: the compiler would not move one past a store.
    float2 gates[kColumns / 8];
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      gates[i] = reinterpret_cast<const float2*>(gates_of(block, row, head) +
                                                 first_column())[4 * i + quarter];
    }
    store_each([&](int i) {
      return float2{factor * sigmoid(gates[i / 4].x), factor * sigmoid(gates[i / 4].y)};
    });
  }

  int first_query_;
  PositionRange all_see_;  // The positions that no query of the band masks.
  int positions_[2];
  float scales_[2];
  float tops_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};
  float factors_[2] = {};
  bool is_raised_ = false;
};

// Where a vector lies in shared memory, among bf16 sheets of kRows rows each.
template <int kRows>
__device__ inline int sheets_offset(int row, int vector) {
  return vector / kSheetVectors * kRows * kSheetRowBytes +
         swizzled_offset(row, vector % kSheetVectors);
}

}  // namespace moerun::gpu
