// Many blocks share each row of logits, and the last to finish concludes a phase. Top-k and top-p
// never sort. A small top-k compares its few contenders with one another. Otherwise each finds
// the smallest logit that it keeps, 11 bits at a time, from histograms.
// Their weights are integers, so the order of the atomics does not matter.
#include "backend/backend.h"
#include "backend/gpu/kernels/sampling/ranks.cuh"
#include "backend/gpu/kernels/sampling/sampler.h"

namespace moerun::gpu {
namespace {

constexpr int kThreads = Sampler::kThreads;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kThreadLogits = Sampler::kThreadLogits;
constexpr int kBlockLogits = kThreads * kThreadLogits;
constexpr int kThreadBins = kSamplerBins / kThreads;
constexpr int kDigitBits = 11;
constexpr int kDigits = 3;
static_assert(kThreads == kSamplerGroups, "a thread's logits are of one group");

struct Filter : Sampler {
  bool by_mass = false;  // Top-p, and not top-k.
  int digit = 0;
};

__device__ TokenId token_of(int i) {
  return blockIdx.x * kBlockLogits + i * kThreads + threadIdx.x;
}

__device__ void load_logits(const Sampler& job, const float* all, float (&logits)[kThreadLogits]) {
  const float* row = all + static_cast<std::int64_t>(blockIdx.y) * job.stride;
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    logits[i] = row[min(token_of(i), job.vocab_size - 1)];
  }
}

// Masked tokens are most of a vocabulary, and their atomics would all meet at one address.
__device__ bool is_candidate(const Sampler& job, int i, float logit) {
  return token_of(i) < job.vocab_size && logit > -INFINITY;
}

__device__ Wide weight_of(float logit, float top, const SamplingRule& rule) {
  return static_cast<Wide>(expf((logit - top) / rule.temperature) * 0x1p40F);
}

// The weight that top-p needs of a total.
__device__ Wide share_of(Wide total, const SamplingRule& rule) {
  return max(static_cast<Wide>(ceil(static_cast<double>(total) * rule.top_p)), Wide{1});
}

// A kept token's candidate in the draw, or 1 if min-p drops it.
__device__ Wide drawn(float logit, TokenId token, float noise, float top,
                      const SamplingRule& rule) {
  const float tempered = (logit - top) / rule.temperature;
  return expf(tempered) >= rule.min_p ? candidate(tempered + noise, token) : 1;
}

// Returns the row's best candidate in thread 0 of the last block, and zero everywhere else.
__device__ Wide best_of_row(SamplerState& state, Wide own) {
  const Wide of_warp = best_of_lanes(own);
  if (lane_index() == 0) {
    atomicMax(&state.best, of_warp);
  }
  return is_last_block(&state.arrivals, gridDim.x) && threadIdx.x == 0 ? atomicExch(&state.best, 0)
                                                                       : 0;
}

__device__ TokenUse& use_of(const Sampler& job, int slot, TokenId token) {
  return job.uses[static_cast<std::int64_t>(slot) * job.vocab_size + token];
}

__device__ void count_use(const Sampler& job, int slot, const SamplingRule& rule, TokenId token) {
  if (rule.penalizes() && token >= 0) {
    use_of(job, slot, token) += kUsedInReply;
  }
}

// With the last token that a sequence gains in the step.
__device__ void conclude(const Sampler& job, int slot, const SamplingRule& rule, TokenId token) {
  job.last_sampled[slot] = max(token, 0);  // A step that is already queued needs a valid id.
  count_use(job, slot, rule, token);
}

__device__ void deliver(const Sampler& job, int slot, const SamplingRule& rule, TokenId token) {
  const Draw draw = job.draws[blockIdx.y];
  job.delivered[blockIdx.y] = token;
  job.drawn[blockIdx.y] = token;
  if (draw.drafts_before + draw.drafts_after == 0) {
    conclude(job, slot, rule, token);
  }
}

// What biases and the mask add to each of the thread's logits.
__device__ void find_additions(const Sampler& job, const StepRow& row, const Draw& draw,
                               float (&additions)[kThreadLogits]) {
  __shared__ float biases[kBlockLogits];
  __shared__ MaskWord mask[kBlockLogits / kMaskWordBits];
  const TokenId first = blockIdx.x * kBlockLogits;
  const int word = first / kMaskWordBits + threadIdx.x;
  const int words = mask_words(job.vocab_size);
  if (threadIdx.x < kBlockLogits / kMaskWordBits) {
    mask[threadIdx.x] = draw.mask >= 0 && word < words ? job.masks[draw.mask * words + word] : ~0U;
  }
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    biases[token_of(i) - first] = 0;
  }
  __syncthreads();
  const SlotRule& own = job.rules[row.slot];
  for (int i = threadIdx.x; i < own.bias_count; i += kThreads) {
    const TokenBias bias = own.biases[i];
    if (bias.token / kBlockLogits == blockIdx.x && row.position < bias.end_position) {
      atomicAdd(&biases[bias.token - first], bias.bias);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    additions[i] = allows(mask, token_of(i) - first) ? biases[token_of(i) - first] : -INFINITY;
  }
}

// A row's penalties count the drafts up to its own.
__device__ TokenUse use_at_row(const Sampler& job, int slot, const Draw& draw, TokenId token) {
  TokenUse use = use_of(job, slot, token);
  for (int back = 0; back < draw.drafts_before; ++back) {
    use += job.rows[blockIdx.y - back].token == token ? kUsedInReply : 0;
  }
  return use;
}

// Adjusts the logits and finds the largest, which ends a greedy row.
__global__ __launch_bounds__(kThreads) void find_top_kernel(Sampler job) {
  const StepRow row = job.rows[blockIdx.y];
  const Draw draw = job.draws[blockIdx.y];
  const int slot = row.slot;
  const SamplingRule rule = job.rules[slot].rule;
  SamplerState& state = job.states[blockIdx.y];
  const bool has_additions = draw.mask >= 0 || job.rules[slot].bias_count > 0;
  float additions[kThreadLogits] = {};
  if (has_additions) {
    find_additions(job, row, draw, additions);
  }
  wait_then_start_next();
  float logits[kThreadLogits];
  load_logits(job, job.logits, logits);
  Wide best = 1;
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    const TokenId token = token_of(i);
    if (token < job.vocab_size) {
      if (!isfinite(logits[i])) {
        state.not_finite = 1;
      }
      if (rule.penalizes()) {
        logits[i] = penalized(logits[i], use_at_row(job, slot, draw, token), rule);
      }
      logits[i] += additions[i];
      if (rule.penalizes() || has_additions || job.adjusted != job.logits) {
        job.adjusted[static_cast<std::int64_t>(blockIdx.y) * job.stride + token] = logits[i];
      }
      best = max(best, candidate(logits[i], token));
    }
  }
  if (keeps_few(rule)) {
    atomicMax(&state.group_tops[threadIdx.x], static_cast<unsigned>(best >> 32));
  }
  best = best_of_row(state, best);
  if (best == 0) {
    return;
  }
  const float top = score_of(best);
  const bool is_finite = atomicExch(&state.not_finite, 0) == 0 && isfinite(top);
  const bool is_done = !is_finite || rule.temperature == 0;
  state.top = top;
  state.floor = 0;
  state.is_done = is_done;
  if (is_done) {
    deliver(job, slot, rule, is_finite ? winner_of(best) : kNotFinite);
  }
}

// The order key that at least k groups reach, or zero if the vocabulary has fewer.
__device__ unsigned bound_of_groups(const SamplerState& state, int k) {
  __shared__ uint4 tops[kSamplerGroups / 4];
  __shared__ unsigned bound;
  const unsigned own = state.group_tops[threadIdx.x];
  reinterpret_cast<unsigned*>(tops)[threadIdx.x] = own;
  if (threadIdx.x == 0) {
    bound = ~0U;
  }
  __syncthreads();
  int above = 0;
#pragma unroll 8
  for (const uint4& four : tops) {
    above += (four.x > own) + (four.y > own) + (four.z > own) + (four.w > own);
  }
  const unsigned least = least_of_lanes(above < k ? own : ~0U);
  if (lane_index() == 0) {
    atomicMin(&bound, least);
  }
  __syncthreads();
  return bound;
}

// In the last block: applies the rule to the contenders. The one past their end stands for the
// `ties` tokens at the bound, which are kept or dropped together.
__device__ Wide draw_among(const Contender* contenders, int count, const Contender& tie, int ties,
                           const SamplingRule& rule, int position, float top) {
  __shared__ Wide total;
  __shared__ Wide best;
  if (threadIdx.x == 0) {
    total = 0;
    best = 1;
  }
  __syncthreads();
  // Calls `use` for each that top-k keeps, with its tokens and the weight of those above it.
  const auto for_each_kept = [&](const auto& use) {
    for (int i = threadIdx.x; i < count + min(ties, 1); i += kThreads) {
      const Contender own = i < count ? contenders[i] : tie;
      int above = 0;
      Wide weight_above = 0;
#pragma unroll 4
      for (int j = 0; j < count; ++j) {
        const Contender other = contenders[j];
        above += other.logit > own.logit;
        weight_above += other.logit > own.logit ? other.weight : 0;
      }
      if (above < rule.top_k) {
        use(own, i < count ? 1 : ties, weight_above);
      }
    }
  };
  for_each_kept([&](const Contender& own, int tokens, Wide /*above*/) {
    atomicAdd(&total, own.weight * tokens);
  });
  __syncthreads();
  const Wide needed = share_of(total, rule);
  for_each_kept([&](const Contender& own, int /*tokens*/, Wide above) {
    if (rule.top_p >= 1 || above < needed) {
      atomicMax(&best, drawn(own.logit, own.token, gumbel_noise(rule.seed, position, own.token),
                             top, rule));
    }
  });
  __syncthreads();
  return best;
}

// Ends a row whose rule keeps few tokens.
__global__ __launch_bounds__(kThreads) void draw_among_few_kernel(Sampler job) {
  const StepRow row = job.rows[blockIdx.y];
  const SamplingRule rule = job.rules[row.slot].rule;
  SamplerState& state = job.states[blockIdx.y];
  Contender* contenders =
      job.contenders + static_cast<std::int64_t>(blockIdx.y) * most_contenders(job.vocab_size);
  wait_then_start_next();
  if (!keeps_few(rule)) {
    return;
  }
  float logits[kThreadLogits];
  load_logits(job, job.adjusted, logits);
  const float top = state.top;
  const bool is_done = state.is_done;
  const unsigned bound = bound_of_groups(state, rule.top_k);
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    const TokenId token = token_of(i);
    const unsigned key = order_key(logits[i]);
    const bool counts = !is_done && is_candidate(job, i, logits[i]);
    if (counts && key > bound) {
      contenders[atomicAdd(&state.contenders, 1)] = {logits[i], token,
                                                     weight_of(logits[i], top, rule)};
    } else if (counts && key == bound) {
      atomicAdd(&state.ties, 1);
      atomicMax(&state.best, candidate(gumbel_noise(rule.seed, row.position, token), token));
    }
  }
  if (!is_last_block(&state.arrivals, gridDim.x)) {
    return;
  }
  const float tied_logit = value_of_key(bound);
  const Contender tie{tied_logit, winner_of(state.best), weight_of(tied_logit, top, rule)};
  const Wide best =
      draw_among(contenders, state.contenders, tie, state.ties, rule, row.position, top);
  state.group_tops[threadIdx.x] = 0;
  if (threadIdx.x == 0 && !is_done) {
    state.contenders = 0;
    state.ties = 0;
    state.best = 0;
    state.is_done = true;
    deliver(job, row.slot, rule, winner_of(best));
  }
}

// In the last block: finds the bin, from the top down, in which the needed weight is reached.
__device__ void choose_bin(const Filter& job, const SamplingRule& rule, SamplerState& state,
                           int shift) {
  __shared__ Wide warp_totals[kWarps];
  const int top_bin = kSamplerBins - 1 - threadIdx.x * kThreadBins;
  const unsigned prefix = job.digit == 0 ? 0 : state.prefix;
  Wide needed = state.needed;
  Wide bins[kThreadBins];
  Wide own = 0;
#pragma unroll
  for (int i = 0; i < kThreadBins; ++i) {
    bins[i] = state.bins[top_bin - i];
    own += bins[i];
  }
  const Wide through = sum_through_lane(own);
  if (lane_index() == kWarpLanes - 1) {
    warp_totals[threadIdx.x / kWarpLanes] = through;
  }
  __syncthreads();
  Wide above = through - own;
  Wide total = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    above += warp < threadIdx.x / kWarpLanes ? warp_totals[warp] : 0;
    total += warp_totals[warp];
  }
  if (job.digit == 0) {
    needed = job.by_mass ? share_of(total, rule) : rule.top_k;
    needed = min(needed, total);
  }
#pragma unroll
  for (int i = 0; i < kThreadBins; ++i) {
    if (above < needed && above + bins[i] >= needed) {
      const unsigned key = prefix | static_cast<unsigned>(top_bin - i) << shift;
      (job.digit + 1 == kDigits ? state.floor : state.prefix) = key;
      state.needed = needed - above;
    }
    above += bins[i];
    state.bins[top_bin - i] = 0;
  }
}

// Finds one digit of the floor.
__global__ __launch_bounds__(kThreads) void filter_kernel(Filter job) {
  // A weight has 40 bits. In two halves of 20, a block's sums fit the fast 32-bit atomics.
  constexpr int kHalfBits = 20;
  __shared__ unsigned halves[2][kSamplerBins];
  const SamplingRule rule = job.rules[job.rows[blockIdx.y].slot].rule;
  SamplerState& state = job.states[blockIdx.y];
  for (int bin = threadIdx.x; bin < kSamplerBins; bin += kThreads) {
    halves[0][bin] = 0;
    halves[1][bin] = 0;
  }
  __syncthreads();
  wait_then_start_next();
  float logits[kThreadLogits];
  load_logits(job, job.adjusted, logits);
  const float top = state.top;
  const unsigned floor = state.floor;
  const unsigned prefix = state.prefix;
  if (state.is_done || (job.by_mass ? rule.top_p >= 1 : rule.top_k <= 0)) {
    return;
  }
  const int unknown_bits = 32 - kDigitBits * job.digit;
  const int shift = max(unknown_bits - kDigitBits, 0);
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    const unsigned key = order_key(logits[i]);
    const bool matches = job.digit == 0 || (key ^ prefix) >> unknown_bits == 0;
    if (is_candidate(job, i, logits[i]) && key >= floor && matches) {
      const int bin = (key >> shift) % kSamplerBins;
      const Wide weight = job.by_mass ? weight_of(logits[i], top, rule) : 1;
      atomicAdd(&halves[0][bin], static_cast<unsigned>(weight % (1 << kHalfBits)));
      if (weight >> kHalfBits != 0) {
        atomicAdd(&halves[1][bin], static_cast<unsigned>(weight >> kHalfBits));
      }
    }
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kSamplerBins; bin += kThreads) {
    const Wide weight = (static_cast<Wide>(halves[1][bin]) << kHalfBits) + halves[0][bin];
    if (weight != 0) {
      atomicAdd(&state.bins[bin], weight);
    }
  }
  if (is_last_block(&state.arrivals, gridDim.x)) {
    choose_bin(job, rule, state, shift);
  }
}

__global__ __launch_bounds__(kThreads) void draw_kernel(Sampler job) {
  const StepRow row = job.rows[blockIdx.y];
  const SamplingRule rule = job.rules[row.slot].rule;
  SamplerState& state = job.states[blockIdx.y];
  float noise[kThreadLogits];
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    noise[i] = gumbel_noise(rule.seed, row.position, token_of(i));
  }
  wait_then_start_next();
  float logits[kThreadLogits];
  load_logits(job, job.adjusted, logits);
  const float top = state.top;
  const unsigned floor = state.floor;
  if (state.is_done) {
    return;
  }
  Wide best = 1;
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    if (token_of(i) < job.vocab_size && order_key(logits[i]) >= floor) {
      best = max(best, drawn(logits[i], token_of(i), noise[i], top, rule));
    }
  }
  best = best_of_row(state, best);
  if (best != 0) {
    deliver(job, row.slot, rule, winner_of(best));
  }
}

// One thread, for each sequence that has drafts.
__global__ void judge_drafts_kernel(Sampler job) {
  const Draw draw = job.draws[blockIdx.y];
  const StepRow* rows = job.rows + blockIdx.y;
  const TokenId* drawn = job.drawn + blockIdx.y;
  const SamplingRule rule = job.rules[rows->slot].rule;
  wait_then_start_next();
  if (threadIdx.x > 0 || draw.drafts_before > 0 || draw.drafts_after == 0) {
    return;
  }
  int kept = 0;
  while (kept < draw.drafts_after &&
         (draw.simulated_kept >= 0 ? kept < draw.simulated_kept
                                   : drawn[kept] == rows[kept + 1].token)) {
    ++kept;
    count_use(job, rows->slot, rule, rows[kept].token);
  }
  conclude(job, rows->slot, rule, drawn[kept]);
}

}  // namespace

void launch_kernel(Queue& queue, const Sampler& job, const LaunchShape& shape) {
  const SamplerPhases& phases = job.phases;
  enqueue(queue, find_top_kernel, shape, job);
  if (phases.few) {
    enqueue(queue, draw_among_few_kernel, shape, job);
  }
  for (int digit = 0; phases.top_k && digit < kDigits; ++digit) {
    enqueue(queue, filter_kernel, shape, Filter{job, false, digit});
  }
  for (int digit = 0; phases.top_p && digit < kDigits; ++digit) {
    enqueue(queue, filter_kernel, shape, Filter{job, true, digit});
  }
  if (phases.draw) {
    enqueue(queue, draw_kernel, shape, job);
  }
  if (phases.drafts) {
    enqueue(queue, judge_drafts_kernel, {{1, shape.blocks.y}, kWarpLanes}, job);
  }
}

}  // namespace moerun::gpu
