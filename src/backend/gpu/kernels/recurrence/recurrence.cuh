// What the recurrent mixers' kernels share.
#pragma once

#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/recurrence/recurrence.h"

namespace moerun::gpu {

__device__ inline const float* projected_row(const DeviceConvolution& convolution, int row) {
  return convolution.projected + static_cast<std::int64_t>(row) * convolution.stride;
}

__device__ inline int history_row(int slot, unsigned position) {
  return slot * kHistoryRows + position % kHistoryRows;
}

// Where a slot keeps four channels of a position's input.
__device__ inline float4* history_of(const DeviceConvolution& job, int slot, int position,
                                     int channel) {
  return reinterpret_cast<float4*>(job.history + history_row(slot, position) * job.channels +
                                   channel);
}

// All of a position's convolution but its own input.
struct StartedConvolution {
  float4 sum;
  float4 last_tap;

  __device__ float4 finish(float4 input) const { return sum + last_tap * input; }
};

// Four channels of a convolution, moving along a sequence.
class SlidingConvolution {
 public:
  SlidingConvolution() = default;
  __device__ SlidingConvolution(const DeviceConvolution& job, int channel) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      taps_[i] = load_four(job.taps + i * job.channels + channel);
    }
    bias_ = job.bias == nullptr ? float4{} : load_four(job.bias + channel);
  }

  // Takes the inputs before a position from the slot.
  __device__ void recall(const DeviceConvolution& job, int slot, int position, int channel) {
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      const int earlier = position - (kTaps - 1) + i;
      inputs_[i] = earlier < 0 ? float4{} : *history_of(job, slot, earlier, channel);
    }
  }

  __device__ StartedConvolution start() const {
    float4 sum = bias_;
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      sum = sum + taps_[i] * inputs_[i];
    }
    return {sum, taps_[kTaps - 1]};
  }

  __device__ float4 push(float4 input) {
    const float4 sum = start().finish(input);
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      inputs_[i] = i + 2 < kTaps ? inputs_[i + 1] : input;
    }
    return sum;
  }

 private:
  float4 taps_[kTaps];
  float4 bias_;
  float4 inputs_[kTaps - 1] = {};
};

// SiLU, and for the delta rule's queries and keys their norm. A warp holds kStateSize channels.
__device__ inline float4 after_convolution(const Recurrence& job, int channel, float4 sum) {
  const float4 x = silu(sum);
  if (!job.is_delta || channel >= job.value_channel) {
    return x;
  }
  const float scale = channel < job.key_channel ? rsqrtf(kStateSize) : 1;
  return x * (scale * rsqrtf(sum_lanes(sum_four(x * x)) + 1e-6F));
}

// A head's constants, which turn a token's projections into its step and decay.
struct HeadDecay {
  float bias;
  float rate;

  __device__ HeadDecay(const Recurrence& job, int head)
      : bias(job.step_bias[head]), rate(job.rate[head]) {}

  // The softplus.
  __device__ float step(float projection) const {
    const float x = projection + bias;
    return fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
  }
};

// What one token brings to one row of a head's state.
struct RowInput {
  float value;
  float step;
  float decay;
  float beta;  // For the delta rule.
};

// `column` counts rows of the state through all heads.
__device__ inline float4* state_of(const Recurrence& job, const RowRun& run, int column) {
  const std::int64_t row = static_cast<std::int64_t>(run.slot) * job.width() + column;
  return reinterpret_cast<float4*>(job.states) + row * (kStateSize / 4);
}

// A row of a state, in the registers of kRowLanes lanes.
class StateRow {
 public:
  __device__ StateRow(const Recurrence& job, const RowRun& run, int column)
      : stored_(state_of(job, run, column) + place(0)) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      state_[i] = run.first_position == 0 ? float4{} : load_once(stored_ + i * kRowLanes);
    }
  }

  // Takes one token, and returns the row's y without Mamba's skip.
  __device__ float advance(const Recurrence& job, const float4* query, const float4* key,
                           const RowInput& input) {
    float added = input.step * input.value;
    if (job.is_delta) {
      float4 recalled = {};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        recalled = recalled + state_[i] * key[place(i)];
      }
      added =
          input.beta * (input.value - input.decay * sum_lanes<1, kRowLanes>(sum_four(recalled)));
    }
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      state_[i] = state_[i] * input.decay + key[place(i)] * added;
      sums = sums + state_[i] * query[place(i)];
    }
    return sum_lanes<1, kRowLanes>(sum_four(sums));
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      store_once(stored_ + i * kRowLanes, state_[i]);
    }
  }

 private:
  static constexpr int kVectors = kStateSize / 4 / kRowLanes;

  __device__ static int place(int i) { return i * kRowLanes + threadIdx.x % kRowLanes; }

  float4* stored_;
  float4 state_[kVectors];
};

}  // namespace moerun::gpu
