// What the products that take a band of rows share: which rows a block has, and their endings.
#pragma once

#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/products/product.cuh"

namespace moerun::gpu {

// Some of one expert's rows.
struct Band {
  int expert = 0;
  int first = 0;
  int count = 0;  // Zero if the block has no band.
};

__device__ inline Band dense_band(const Product& job, int band_rows) {
  const int first = blockIdx.y * band_rows;
  return {0, first, min(band_rows, job.tokens - first)};
}

// Bands are numbered expert by expert, and blockIdx.y is this block's. Each warp finds it from the
// experts' counts. The last expert comes first: a shared one has the most rows, and would end late.
template <int kBandRows>
__device__ inline Band find_band(const Product& job) {
  if (!job.is_routed()) {
    return dense_band(job, kBandRows);
  }
  int band = blockIdx.y;
  constexpr int kOfLane = 9;  // One pass serves 256 experts and a shared one.
#pragma unroll 1
  for (int start = 0; start < job.routing.stack_experts(); start += kOfLane * kWarpLanes) {
    const int first = job.routing.stack_experts() - 1 - start - lane_index() * kOfLane;
    int rows[kOfLane];
    int bands = 0;
#pragma unroll
    for (int i = 0; i < kOfLane; ++i) {
      rows[i] = first - i >= 0 ? job.routing.counts[first - i] : 0;
      bands += ceil_div<unsigned>(rows[i], kBandRows);
    }
    const int end = sum_through_lane(bands);
    const int owner = count_lanes(end <= band);
    if (owner < kWarpLanes) {
      Band own;
      int row = (band - (end - bands)) * kBandRows;
#pragma unroll
      for (int i = 0; i < kOfLane; ++i) {
        own = row >= 0 ? Band{first - i, row, rows[i] - row} : own;
        row -= round_up<unsigned>(rows[i], kBandRows);
      }
      return {from_lane(own.expert, owner), from_lane(own.first, owner),
              min(kBandRows, from_lane(own.count, owner))};
    }
    band -= from_lane(end, kWarpLanes - 1);
  }
  return {};
}

// The row of the result that is a band's `place`-th.
__device__ inline int result_row(const Product& job, const Band& band, int place) {
  const int index = band.first + place;
  return !job.is_routed() ? index : job.routed.by_expert[band.expert * job.tokens + index];
}

__device__ inline int input_row_of(const Product& job, int row) {
  if (job.mode == ProductMode::picked) {
    return job.input_rows[row].index;
  }
  return job.reads_stream ? row / job.routing.token_rows : row;
}

// A band's rows, in shared memory.
template <int kBandRows>
struct alignas(8) BandRows {
  int results[kBandRows];
  float scales[kBandRows];  // On the sums, before the bias.

  // Those from an even place on: both lists move alike.
  __device__ const BandRows& from(int place) const {
    return *reinterpret_cast<const BandRows*>(results + place);
  }
};

__device__ inline float routed_input_scale(const Product& job, int row) {
  return job.scales_inputs() ? job.routed.input_scales[row] : 1;
}

// The rows of a product that takes a pending factor.
template <int kBandRows>
struct BatchRows : BandRows<kBandRows> {
  int inputs[kBandRows];

  // By the whole block. Eight lanes sum the squares of a row.
  __device__ void find_scales(const Product& job, const Band& band, int warp, float weight_factor) {
    constexpr int kBatch = 6;  // Loads that a lane has in flight.
    const PendingFactor& factor = job.factor;
#pragma unroll 1
    for (int first = 4 * warp; first < band.count; first += blockDim.x / 8) {
      const int place = min(first + lane_index() / 8, band.count - 1);
      float scale = weight_factor * routed_input_scale(job, this->results[place]);
      if (factor.is_pending()) {
        const float* squares = factor.squares + inputs[place] * factor.count;
        float4 sums = {};
#pragma unroll 1
        for (int start = lane_index() % 8 * 4; start < factor.count; start += 32 * kBatch) {
#pragma unroll
          for (int i = 0; i < 32 * kBatch; i += 32) {
            sums = sums + (start + i < factor.count ? load_four(squares + start + i) : float4{});
          }
        }
        scale *= rsqrtf(__fdividef(sum_lanes<1, 8>(sum_four(sums)), factor.width) + factor.epsilon);
      }
      if (lane_index() % 8 == 0) {
        this->scales[first + lane_index() / 8] = scale;
      }
    }
  }
};

// What a lane's residual ending reads, which it can do before its sums are known.
struct StreamPart {
  float2 gain;
  float2 values[2];
};

// Registers have no index, so a loop over them moves the next ones to the front.
template <int kOctets>
__device__ inline void drop_first(float (&octets)[kOctets][4]) {
#pragma unroll
  for (int i = 4; i < 4 * kOctets; ++i) {
    octets[i / 4 - 1][i % 4] = octets[i / 4][i % 4];
  }
}

// Of a lane's two rows of a strip.
struct RowConstants {
  RowConstants() = default;
  __device__ RowConstants(const PackedMatrix& weights, int expert, int strip,
                          bool adds_bias = true) {
    const int pair =
        weights.strip_index(expert, min(strip, weights.strips - 1)) * 8 + lane_index() / 4;
    if (weights.bias != nullptr && adds_bias) {
      bias = reinterpret_cast<const float2*>(weights.bias)[pair];
    }
    if (weights.row_scales != nullptr) {
      scales = reinterpret_cast<const float2*>(weights.row_scales)[pair];
    }
  }

  float2 bias = {};
  float2 scales = {1, 1};
};

// Ends the sums of one strip, eight rows of the band at a time. Lane 4g + t has the strip's rows 2g
// and 2g + 1 for the octet's rows 2t and 2t + 1.
template <int kBandRows>
class StripEnding {
 public:
  __device__ StripEnding(const Product& job, const Band& band, const BandRows<kBandRows>& rows,
                         int strip, const RowConstants& constants)
      : job_(job), rows_(rows), count_(band.count), strip_(strip), constants_(constants) {}

  __device__ StripEnding(const Product& job, const Band& band, const BandRows<kBandRows>& rows,
                         int strip)
      : StripEnding(job, band, rows, strip, {job.weights, band.expert, strip}) {}

  __device__ void store(int first, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 pair = biased(first, sums, i);
      store_if(place(first, i) < count_, in_result<float2>(job_.out, first, i),
               {pair.x * job_.scale, pair.y * job_.scale});
    }
  }

  __device__ void store_rounded(int first, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 pair = biased(first, sums, i);
      store_if(place(first, i) < count_, in_result<std::uint32_t>(job_.inner, first, i),
               pack_bf16(pair.x, pair.y));
    }
  }

  __device__ void gate(int first, const float* sums) const {
    const float2 even = biased(first, sums, 0);
    const float2 odd = biased(first, sums, 1);
    const std::uint32_t pair = transpose_matrix(pack_bf16(activate(job_.activation, even.x, even.y),
                                                          activate(job_.activation, odd.x, odd.y)));
    const int own = first + lane_index() / 4;
    Bf16* inner = job_.inner + strip_ * (kStripRows / 2) + 2 * (lane_index() % 4);
    store_if(own < count_,
             in_row<std::uint32_t>(inner, rows_.results[own], job_.weights.rows() / 2), pair);
  }

  __device__ void store_activated(int first, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 ups = biased(first, sums, i);
      const bool is_inside = place(first, i) < count_;
      const float2 gates =
          is_inside && job_.out != nullptr ? *in_result<float2>(job_.out, first, i) : float2{};
      store_if(
          is_inside, in_result<std::uint32_t>(job_.inner, first, i),
          pack_bf16(activate_apart(job_, gates.x, ups.x), activate_apart(job_, gates.y, ups.y)));
    }
  }

  // All the octets of a tiled product. It uses up `sums`.
  template <int kCount>
  __device__ void finish_band(float (&sums)[kCount]) const {
    const auto for_each_octet = [&](const auto& use) {
#pragma unroll
      for (int first = 0; first < 2 * kCount; first += 8) {
        if ((first == 16 || first % 32 == 0) && first >= count_) {
          break;
        }
        use(first, sums + first / 2);
      }
    };
    if (job_.ending == Ending::store) {
      for_each_octet([&](int first, const float* octet) { store(first, octet); });
    } else if (job_.ending == Ending::rounded) {
      for_each_octet([&](int first, const float* octet) { store_rounded(first, octet); });
    } else if (job_.ending == Ending::gated) {
      for_each_octet([&](int first, const float* octet) { gate(first, octet); });
    } else {
      // This one is as long as the others together, so it is a loop.
#pragma unroll 1
      for (int first = 0; first < count_; first += 16) {
        store_activated(first, sums);
        store_activated(first + 8, sums + 4);
#pragma unroll
        for (int i = 8; i < kCount; ++i) {
          sums[i - 8] = sums[i];
        }
      }
    }
  }

  // Loads nothing unless the ending is residual.
  __device__ StreamPart load_stream(int first) const {
    StreamPart part = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (job_.ending == Ending::residual && place(first, i) < count_) {
        part.gain = *reinterpret_cast<const float2*>(job_.next_gain + column());
        part.values[i] =
            *reinterpret_cast<const float2*>(job_.stream.values + stream_index(first, i));
      }
    }
    return part;
  }

  __device__ void finish(int first, const float (&sums)[4], const StreamPart& part) const {
    if (job_.ending == Ending::store) {
      store(first, sums);
    } else if (job_.ending == Ending::gated) {
      gate(first, sums);
    } else if (job_.ending == Ending::activated) {
      store_activated(first, sums);
    } else if (job_.ending == Ending::rounded) {
      store_rounded(first, sums);
    } else {
      add_to_stream(first, sums, part);
    }
  }

 private:
  // For a dense product.
  __device__ void add_to_stream(int first, const float* sums, const StreamPart& part) const {
    const ResidualStream& stream = job_.stream;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 pair = biased(first, sums, i);
      const float2 x = {part.values[i].x + job_.scale * pair.x,
                        part.values[i].y + job_.scale * pair.y};
      const float squares = sum_lanes<4>(x.x * x.x + x.y * x.y);
      if (place(first, i) < count_) {
        const int at = stream_index(first, i);
        *reinterpret_cast<float2*>(stream.values + at) = x;
        *reinterpret_cast<std::uint32_t*>(stream.normed + at) =
            pack_bf16(x.x * part.gain.x, x.y * part.gain.y);
        if (lane_index() < 4) {
          stream.squares[at / kStripRows] = squares;
        }
      }
    }
  }

  __device__ static int place(int first, int i) { return first + 2 * (lane_index() % 4) + i; }
  __device__ int column() const { return strip_ * kStripRows + lane_index() / 4 * 2; }

  // In one multiplication, since endings are a good part of a tiled product's instructions.
  template <class Pair, class T>
  __device__ static Pair* in_row(T* first_row, unsigned row, unsigned stride) {
    const unsigned stride_bytes = stride * sizeof(T);
    return reinterpret_cast<Pair*>(reinterpret_cast<char*>(first_row) +
                                   std::uint64_t{row} * stride_bytes);
  }

  template <class Pair, class T>
  __device__ Pair* in_result(T* results, int first, int i) const {
    return in_row<Pair>(results + column(), rows_.results[place(first, i)], job_.out_stride);
  }

  __device__ int stream_index(int first, int i) const {
    return rows_.results[place(first, i)] * job_.stream.stride + column();
  }

  __device__ float2 biased(int first, const float* sums, int i) const {
    const float scale = rows_.scales[place(first, i)];
    return {sums[i] * scale * constants_.scales.x + constants_.bias.x,
            sums[2 + i] * scale * constants_.scales.y + constants_.bias.y};
  }

  const Product& job_;
  const BandRows<kBandRows>& rows_;
  int count_;
  int strip_;
  RowConstants constants_;
};

// Ends a warp's strips of a tiled product. One copy of the endings serves them all, to spare the
// compiler and the instruction cache.
template <int kBandRows, int kStrips>
__device__ inline void finish_strips(const Product& job, const Band& band,
                                     const BandRows<kBandRows>& rows, int first_strip,
                                     float (&sums)[kStrips][kBandRows / 2],
                                     RowConstants (&constants)[kStrips]) {
  static_assert(kStrips <= 2);
#pragma unroll 1
  for (int strip = first_strip; strip < first_strip + kStrips; ++strip) {
    if (strip < job.weights.strips) {
      StripEnding<kBandRows>(job, band, rows, strip, constants[0]).finish_band(sums[0]);
    }
    constants[0] = constants[kStrips - 1];
#pragma unroll
    for (int i = 0; i < kBandRows / 2; ++i) {
      sums[0][i] = sums[kStrips - 1][i];
    }
  }
}

// Gives a narrow band's sums the shape that finish_strips takes.
template <int kStrips, int kNarrow, int kWide>
__device__ inline void widen_sums(const float (&sums)[kStrips][kNarrow],
                                  float (&wide)[kStrips][kWide]) {
#pragma unroll
  for (int i = 0; i < kStrips * kWide; ++i) {
    wide[i / kWide][i % kWide] = i % kWide < kNarrow ? sums[i / kWide][i % kWide] : 0;
  }
}

}  // namespace moerun::gpu
