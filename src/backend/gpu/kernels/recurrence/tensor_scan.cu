// Mamba-2 and the delta rule over many tokens. Within a leg of 32 tokens, with g the running sum
// of the log decays, and the tokens as columns:
//
//   U = V for Mamba-2, and (V - exp(g) S K) solve^T for the delta rule
//   Y = exp(g) S Q + U mix^T
//   S = exp(g_last) S + (U to_end) K^T
//
// One kernel makes `mix` and `solve` for all legs at once. A second walks a sequence's legs, a
// warp to each 16 rows of S, which stays in f32 sums and is rounded only as an operand.
#include "backend/gpu/kernels/common/ptx.cuh"
#include "backend/gpu/kernels/recurrence/recurrence.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = RecurrentScan::kWarps;
static_assert(kWarps == WeighLegs::kWarps);
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kLeg = kLegRows;
constexpr int kOctets = kLeg / 8;
constexpr int kBlockRows = RecurrentScan::kBlockRows;
constexpr int kBuffers = 3;

// A [token, earlier token] matrix as the sums of products: [half of the tokens, octet of earlier
// ones, 4]. Lane 4g + t has tokens g and g + 8 of the half, and earlier tokens 2t and 2t + 1.
using Square = float[2][kOctets][4];

__device__ int token_of(int half, int i) {
  return 16 * half + 8 * (i / 2) + lane_index() / 4;
}

__device__ int earlier_token_of(int octet, int i) {
  return 8 * octet + 2 * (lane_index() % 4) + i % 2;
}

__device__ int key_channel_of(const Recurrence& job, int head) {
  return job.key_head_of(head) * kStateSize;
}

// The dot products of two sets of a leg's vectors, on and below the diagonal's blocks.
__device__ void multiply_pairs(const LongRuns& job, const RowRun& leg, int left_channel,
                               int right_channel, Square& out) {
  const auto load = [&](int channel, int octet, int vector) {
    const int row = leg.first_row + min(8 * octet + lane_index() / 4, leg.rows - 1);
    const Bf16* from = job.convolved + row * job.convolution.channels + channel;
    return reinterpret_cast<const uint4*>(from)[vector + lane_index() % 4];
  };
#pragma unroll
  for (int vector = 0; vector < kStateSize / 8; vector += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = load(left_channel, 2 * half, vector);
      const uint4 lower = load(left_channel, 2 * half + 1, vector);
#pragma unroll
      for (int octet = 0; octet < 2 * half + 2; ++octet) {
        const uint4 right = load(right_channel, octet, vector);
        mma(out[half][octet], {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
        mma(out[half][octet], {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
      }
    }
  }
}

// Replaces each element by change(element, token, earlier token).
template <class Change>
__device__ void change_all(Square& square, const Change& change) {
#pragma unroll
  for (int i = 0; i < 2 * kOctets * 4; ++i) {
    float& element = square[i / (4 * kOctets)][i / 4 % kOctets][i % 4];
    element = change(element, token_of(i / (4 * kOctets), i % 4),
                     earlier_token_of(i / 4 % kOctets, i % 4));
  }
}

__device__ void store_operands(const Square& square, std::uint32_t (&out)[kOctets][kWarpLanes][4]) {
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto pair = [&](int earlier) {
      const float* sums = square[octet / 2][earlier] + 2 * (octet % 2);
      return pack_bf16(sums[0], sums[1]);
    };
    *reinterpret_cast<uint4*>(out[octet][lane_index()]) = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// Turns a strictly lower triangle L into (I + L)^-1 diag(beta). A lane solves for one column.
__device__ void invert(Square& square, float beta, float (&shared)[kLeg][kLeg + 4]) {
  change_all(square, [&](float element, int token, int earlier) {
    return shared[token][earlier] = element;
  });
  __syncwarp();
  float column[kLeg];
#pragma unroll
  for (int token = 0; token < kLeg; ++token) {
    column[token] = token == lane_index() ? beta : 0;
#pragma unroll
    for (int earlier = 0; earlier < token; ++earlier) {
      column[token] -= shared[token][earlier] * column[earlier];
    }
  }
  __syncwarp();
#pragma unroll
  for (int token = 0; token < kLeg; ++token) {
    shared[token][lane_index()] = column[token];
  }
  __syncwarp();
  change_all(square,
             [&](float /*element*/, int token, int earlier) { return shared[token][earlier]; });
}

// Tokens past a leg's end neither add nor decay.
template <bool kDelta>
__global__ __launch_bounds__(kThreads) void leg_weights_kernel(
    const __grid_constant__ WeighLegs job) {
  const int warp = warp_index();
  const int head = blockIdx.x * kWarps + warp;
  const RowRun leg = job.legs[blockIdx.y];
  wait_then_start_next();
  if (head >= job.heads) {
    return;
  }

  // The decays, with a lane for each token.
  const int lane = lane_index();
  const float* projected = projected_row(job.convolution, leg.first_row + min(lane, leg.rows - 1));
  const HeadDecay head_decay(job, head);
  const float step = lane < leg.rows ? head_decay.step(projected[job.step_column + head]) : 0;
  const float log_decay = sum_through_lane(-kLog2E * head_decay.rate * step);
  const float strength = kDelta ? 1 : step;
  const auto decay_between = [&](int token, int earlier) {
    return fast_exp2(from_lane(log_decay, token) - from_lane(log_decay, earlier));
  };
  LegWeights& out = job.weights[blockIdx.y * job.heads + head];
  out.from_start[lane] = fast_exp2(log_decay);
  out.to_end[lane] = decay_between(kLeg - 1, lane) * strength;

  // `mix`, from the queries and the keys.
  const int keys = job.key_channel + key_channel_of(job, head);
  const float skip = kDelta ? 0 : job.skip[head];
  Square mix = {};
  multiply_pairs(job, leg, job.query_channel + key_channel_of(job, head), keys, mix);
  change_all(mix, [&](float dot, int token, int earlier) {
    const float weight = dot * decay_between(token, earlier) * from_lane(strength, earlier);
    return earlier > token ? 0 : earlier == token ? weight + skip : weight;
  });
  store_operands(mix, out.mix);

  // `solve`, from the keys alone.
  if constexpr (kDelta) {
    alignas(16) __shared__ float triangles[kWarps][kLeg][kLeg + 4];
    const float beta = lane < leg.rows ? sigmoid(projected[job.beta_column + head]) : 0;
    Square solve = {};
    multiply_pairs(job, leg, keys, keys, solve);
    change_all(solve, [&](float dot, int token, int earlier) {
      const float weight = dot * decay_between(token, earlier) * from_lane(beta, token);
      return earlier < token ? weight : 0;
    });
    invert(solve, beta, triangles[warp]);
    store_operands(solve, out.solve);
  }
}

// One leg in shared memory. Each block is [kLeg, 64], swizzled.
struct Buffer {
  using Block = std::uint8_t[kLeg * 128];
  Block queries[kStateSize / 64];
  Block keys[kStateSize / 64];
  Block values;
  LegWeights weights;
};

__device__ std::uint32_t address_in(const Buffer::Block* blocks, int token, int vector) {
  return shared_address(blocks[vector / 8]) + swizzled_offset(token, vector % 8);
}

// A warp's 16 rows of a head's state. Of each eight columns of any of its matrices, lane 4g + t has
// rows g and g + 8, and columns 2t and 2t + 1.
template <bool kDelta>
class StateRows {
 public:
  __device__ StateRows(float* stored, bool is_new)
      : stored_(stored + lane_index() / 4 * kStateSize + 2 * (lane_index() % 4)) {
#pragma unroll
    for (int i = 0; i < kStateSize / 2; i += 2) {
      const float2 pair = is_new ? float2{} : *place_of(i);
      state_[i] = pair.x;
      state_[i + 1] = pair.y;
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kStateSize / 2; i += 2) {
      *place_of(i) = {state_[i], state_[i + 1]};
    }
  }

  // Leaves the leg's Y in `y`. `first_vector` is where this warp's values begin in their block.
  __device__ void advance(const Buffer& buffer, int first_vector, float (&y)[kLeg / 2]) {
    // S Q and S K.
    const int lane = lane_index();
    float recalled[kLeg / 2] = {};
    read_out(buffer, y, recalled);
    float from_start[kLeg / 2];
    spread(buffer.weights.from_start, from_start);

    // U.
    std::uint32_t added[2][4];
    float sums[kLeg / 2] = {};
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int token = 16 * step + lane / 16 * 8 + lane % 8;
      load_matrices_transposed(added[step],
                               address_in(&buffer.values, token, first_vector + lane / 8 % 2));
    }
    const auto value = [&](int i) {
      return (i % 2 == 0 ? low_half : high_half)(added[i / 8][i / 2 % 4]);
    };
    if constexpr (kDelta) {
      round_operands(added, [&](int i) { return value(i) - from_start[i] * recalled[i]; });
      multiply_square(added, buffer.weights.solve, sums);
      round_operands(added, [&](int i) { return sums[i]; });
    }

    // Y.
#pragma unroll
    for (int i = 0; i < kLeg / 2; ++i) {
      y[i] *= from_start[i];
    }
    multiply_square(added, buffer.weights.mix, y);

    // The new S.
    float to_end[kLeg / 2];
    spread(buffer.weights.to_end, to_end);
    round_operands(added, [&](int i) { return (kDelta ? sums[i] : value(i)) * to_end[i]; });
    const float decay = buffer.weights.from_start[kLeg - 1];
#pragma unroll
    for (float& element : state_) {
      element *= decay;
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int vector = 0; vector < kStateSize / 8; vector += 2) {
        std::uint32_t b[4];
        load_matrices_transposed(
            b, address_in(buffer.keys, 16 * step + lane % 16, vector + lane / 16));
        mma(state_ + 4 * vector, added[step], b[0], b[1]);
        mma(state_ + 4 * vector + 4, added[step], b[2], b[3]);
      }
    }
  }

 private:
  __device__ float2* place_of(int i) const {
    return reinterpret_cast<float2*>(stored_ + i / 2 % 2 * 8 * kStateSize + i / 4 * 8);
  }

  // Gives each of the sums the factor of its token.
  __device__ static void spread(const float* by_token, float (&out)[kLeg / 2]) {
#pragma unroll
    for (int i = 0; i < kLeg / 2; ++i) {
      out[i] = by_token[earlier_token_of(i / 4, i)];
    }
  }

  // Sums are laid out as the A operands of two steps.
  template <class Sum>
  __device__ static void round_operands(std::uint32_t (&out)[2][4], const Sum& sum) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out[i / 4][i % 4] = pack_bf16(sum(2 * i), sum(2 * i + 1));
    }
  }

  __device__ static void multiply_square(const std::uint32_t (&a)[2][4],
                                         const std::uint32_t (&square)[kOctets][kWarpLanes][4],
                                         float (&sums)[kLeg / 2]) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint4 b = *reinterpret_cast<const uint4*>(square[octet][lane_index()]);
      mma(sums + 4 * octet, a[0], b.x, b.y);
      if (octet >= 2) {
        mma(sums + 4 * octet, a[1], b.z, b.w);
      }
    }
  }

  // S Q and, for the delta rule, S K.
  __device__ void read_out(const Buffer& buffer, float (&by_queries)[kLeg / 2],
                           float (&by_keys)[kLeg / 2]) const {
#pragma unroll
    for (int vector = 0; vector < kStateSize / 8; vector += 4) {
      std::uint32_t a[2][4];
      round_operands(a, [&](int i) { return state_[4 * vector + i]; });
      const auto multiply = [&](const Buffer::Block* blocks, float* sums) {
#pragma unroll
        for (int token = 0; token < kLeg; token += 8) {
          std::uint32_t b[4];
          load_matrices(b, address_in(blocks, token + lane_index() % 8, vector + lane_index() / 8));
          mma(sums + token / 2, a[0], b[0], b[1]);
          mma(sums + token / 2, a[1], b[2], b[3]);
        }
      };
      if constexpr (kDelta) {
        multiply(buffer.keys, by_keys);
      }
      multiply(buffer.queries, by_queries);
    }
  }

  float* stored_;
  float state_[kStateSize / 2];
};

template <bool kDelta>
__global__ __launch_bounds__(kThreads) void scan_kernel(const __grid_constant__ RecurrentScan job) {
  auto* buffers = dynamic_shared<Buffer>();
  const int warp = warp_index();
  const int head = blockIdx.y;
  const RowRun sequence = job.sequences[blockIdx.z];
  const int first_column = head * job.head_rows + blockIdx.x * kBlockRows;
  const int block_rows = min(kBlockRows, job.head_rows - static_cast<int>(blockIdx.x) * kBlockRows);
  const bool has_rows = 16 * warp < block_rows;
  const int column = first_column + (has_rows ? 16 * warp : 0);
  const int key_channel = key_channel_of(job, head);

  // A leg's way into shared memory.
  const auto copy_leg = [&](int leg) {
    Buffer& buffer = buffers[leg % kBuffers];
    const int rows = sequence.rows - leg * kLeg;
    if (rows > 0) {
      const int vector = threadIdx.x % 8;
#pragma unroll
      for (int pass = 0; pass < kLeg; pass += kThreads / 8) {
        const int token = pass + threadIdx.x / 8;
        const int row = sequence.first_row + leg * kLeg + token;
        const Bf16* from = job.convolved + row * job.convolution.channels + 8 * vector;
#pragma unroll
        for (int block = 0; block < kStateSize / 64; ++block) {
          const Bf16* keys = from + key_channel + 64 * block;
          copy_async(address_in(buffer.queries + block, token, vector), keys + job.query_channel,
                     token < rows);
          copy_async(address_in(buffer.keys + block, token, vector), keys + job.key_channel,
                     token < rows);
        }
        copy_async(address_in(&buffer.values, token, vector),
                   from + job.value_channel + first_column,
                   token < rows && 8 * vector < block_rows);
      }
      const auto* weights = reinterpret_cast<const uint4*>(
          job.weights + (sequence.first_leg + leg) * job.heads + head);
#pragma unroll
      for (int first = 0; first < sizeof(LegWeights) / 16; first += kThreads) {
        const int i = first + threadIdx.x;
        if (i < sizeof(LegWeights) / 16) {
          copy_async(shared_address(&buffer.weights) + 16 * i, weights + i);
        }
      }
    }
    commit_copies();
  };

  // The walk, with copies some legs ahead.
  const std::int64_t first_state = static_cast<std::int64_t>(sequence.slot) * job.width() + column;
  StateRows<kDelta> state(job.states + first_state * kStateSize, sequence.first_position == 0);
  wait_then_start_next();
  for (int leg = 0; leg < kBuffers - 1; ++leg) {
    copy_leg(leg);
  }
#pragma unroll 1
  for (int leg = 0; leg * kLeg < sequence.rows; ++leg) {
    wait_for_copies<kBuffers - 2>();
    __syncthreads();
    copy_leg(leg + kBuffers - 1);
    float y[kLeg / 2] = {};
    state.advance(buffers[leg % kBuffers], 2 * warp, y);
    float* raw =
        job.raw + (sequence.first_row + leg * kLeg) * job.width() + column + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kLeg / 2; ++i) {
      const int token = earlier_token_of(i / 4, i);
      if (has_rows && leg * kLeg + token < sequence.rows) {
        raw[token * job.width() + i / 2 % 2 * 8] = y[i];
      }
    }
  }
  if (has_rows) {
    state.store();
  }
}

}  // namespace

void launch_kernel(Queue& queue, const WeighLegs& job, const LaunchShape& shape) {
  enqueue(queue, job.is_delta ? leg_weights_kernel<true> : leg_weights_kernel<false>, shape, job);
}

void launch_kernel(Queue& queue, const RecurrentScan& job, const LaunchShape& shape) {
  enqueue(queue, job.is_delta ? scan_kernel<true> : scan_kernel<false>,
          {shape.blocks, shape.threads, kBuffers * sizeof(Buffer)}, job);
}

}  // namespace moerun::gpu
