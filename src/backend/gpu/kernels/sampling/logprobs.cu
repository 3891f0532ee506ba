// The log-softmax of a row at one token and at its likeliest, in one pass over the row and a look
// back. Each thread has every kThreads-th four of logits. The best kTop tokens all belong to the
// kTop threads with the best maxima, so only those threads' logits are read again.
#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/sampling/ranks.cuh"
#include "backend/gpu/kernels/sampling/sampler.h"

namespace moerun::gpu {
namespace {

constexpr int kThreads = FindLogprobs::kThreads;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kTop = kMaxTopLogprobs;
constexpr int kRoundLogits = 4 * kThreads;
static_assert(kTop <= kWarps, "a warp reads one thread's logits again");

struct Summary {
  Wide best = 0;
  float mass = 0;  // Relative to the best. It is NaN if a logit is not finite.
};

__device__ Summary summarize(const float* logits, int vocab_size) {
  constexpr int kBatch = 4;
  float top = -3e38F;
  TokenId best = -1;
  float mass = 0;
#pragma unroll 1
  for (TokenId first = 4 * threadIdx.x; first < vocab_size; first += kBatch * kRoundLogits) {
    float4 fours[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const TokenId token = first + i * kRoundLogits;
      fours[i] = token < vocab_size ? load_four(logits + token) : float4{};
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const TokenId token = first + i / 4 * kRoundLogits + i % 4;
      const float logit = (&fours[i / 4].x)[i % 4];
      if (token < vocab_size) {
        const float ratio = fast_exp2(-fabsf(logit - top) * kLog2E);
        // The last term is zero unless the logit is not finite.
        mass = (logit > top ? mass * ratio + 1 : mass + ratio) + logit * 0;
        best = logit > top ? token : best;
        top = fmaxf(top, logit);
      }
    }
  }
  return {best < 0 ? 0 : candidate(top, best), mass};
}

// Writes the best kTop of `count` distinct entries to `best` in order. Zeros are no entries.
__device__ void rank(const Wide* entries, int count, Wide* best) {
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const Wide own = entries[i];
    int above = 0;
    for (int other = 0; other < count && above < kTop; ++other) {
      above += entries[other] > own;
    }
    if (own != 0 && above < kTop) {
      best[above] = own;
    }
  }
  __syncthreads();
}

// By a warp: the best of one thread's logits that is below `limit`, or zero.
__device__ Wide best_below(const float* logits, int vocab_size, int thread, Wide limit) {
  Wide best = 0;
  const TokenId first = lane_index() / 4 * kRoundLogits + 4 * thread + lane_index() % 4;
#pragma unroll 4
  for (TokenId token = first; token < vocab_size; token += kWarpLanes / 4 * kRoundLogits) {
    const Wide own = candidate(logits[token], token);
    best = own < limit ? max(best, own) : best;
  }
  return best_of_lanes(best);
}

__global__ __launch_bounds__(kThreads) void logprobs_kernel(FindLogprobs job) {
  __shared__ Wide entries[kThreads];
  __shared__ Wide best[kTop];
  __shared__ int count;
  const float* logits = job.logits + static_cast<std::int64_t>(blockIdx.x) * job.stride;
  const auto begin_list = [&] {
    __syncthreads();
    if (threadIdx.x < kTop) {
      best[threadIdx.x] = 0;
    } else if (threadIdx.x == kTop) {
      count = 0;
    }
    __syncthreads();
  };
  const auto add_entry = [&](Wide entry) { entries[atomicAdd(&count, 1)] = entry; };
  const auto rank_list = [&] {
    __syncthreads();
    rank(entries, count, best);
  };
  begin_list();
  wait_then_start_next();

  // The best warps bound the best threads.
  const Summary own = summarize(logits, job.vocab_size);
  const Wide of_warp = best_of_lanes(own.best);
  if (lane_index() == 0) {
    add_entry(of_warp);
  }
  rank_list();
  const float top = score_of(best[0]);
  const float share = own.best == 0 ? 0 : fast_exp2((score_of(own.best) - top) * kLog2E);
  const float log_total = top + logf(sum_block(own.mass * share));
  Wide bound = best[kTop - 1];
  begin_list();
  if (own.best >= bound) {
    add_entry(own.best);
  }
  rank_list();

  // And the best threads bound the best tokens.
  bound = max(best[kTop - 1], Wide{1});
  Wide entry = warp_index() < kTop ? best[threadIdx.x / kWarpLanes] : 0;
  const int thread = winner_of(entry) % kRoundLogits / 4;
  begin_list();
  for (int taken = 0; taken < kTop && entry >= bound; ++taken) {
    if (lane_index() == 0) {
      add_entry(entry);
    }
    entry = best_below(logits, job.vocab_size, thread, entry);
  }
  rank_list();

  RowLogprobs& out = job.delivered[blockIdx.x];
  if (threadIdx.x < kTop) {
    out.top[threadIdx.x] = {winner_of(best[threadIdx.x]), score_of(best[threadIdx.x]) - log_total};
  } else if (threadIdx.x == kTop) {
    const TokenId chosen = job.chosen[blockIdx.x];
    out.chosen = chosen < 0 ? NAN : logits[chosen] - log_total;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const FindLogprobs& job, const LaunchShape& shape) {
  enqueue(queue, logprobs_kernel, shape, job);
}

}  // namespace moerun::gpu
