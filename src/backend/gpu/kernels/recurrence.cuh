// What the recurrent mixers' kernels share.
#pragma once

#include "backend/gpu/kernels/fours.cuh"
#include "backend/gpu/kernels/recurrence.h"

namespace moerun::gpu {

__device__ inline const float* projected_row(const DeviceConvolution& convolution, int row) {
  return convolution.projected + static_cast<std::int64_t>(row) * convolution.stride;
}

// Where a slot keeps four channels of a position's input.
__device__ inline float4* history_of(const DeviceConvolution& job, int slot, int position,
                                     int channel) {
  return reinterpret_cast<float4*>(job.history + (slot * kTaps + position % kTaps) * job.channels +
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
  __device__ SlidingConvolution(const DeviceConvolution& job, int channel) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      taps_[i] = load_four(job.taps + i * job.channels + channel);
    }
    bias_ = job.bias == nullptr ? float4{} : load_four(job.bias + channel);
  }

  // Takes the inputs before a run from its slot.
  __device__ void recall(const DeviceConvolution& job, const RowRun& run, int channel) {
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      const int earlier = run.first_position - (kTaps - 1) + i;
      inputs_[i] = earlier < 0 ? float4{} : *history_of(job, run.slot, earlier, channel);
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

}  // namespace moerun::gpu
