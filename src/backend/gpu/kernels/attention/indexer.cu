#include "backend/gpu/kernels/attention/indexer.h"
#include "backend/gpu/kernels/common/fours.cuh"

namespace moerun::gpu {
namespace {

// By one warp: the norm and RoPE of the head whose elements `load` gives and `store` takes.
template <class Load, class Store>
__device__ void encode_head(const IndexBlock& job, const DeviceNorm& norm, int position,
                            const Load& load, const Store& store) {
  constexpr int kPairs = kMaxIndexSize / 2 / kWarpLanes;
  const int half = job.head_size / 2;
  float2 pairs[kPairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int pair = i * kWarpLanes + lane_index();
    pairs[i] = pair < half ? float2{load(pair), load(half + pair)} : float2{};
    squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }
  const float factor = job.amplitude * rsqrtf(sum_lanes(squares) / job.head_size + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (const int pair = i * kWarpLanes + lane_index(); pair < half) {
      float sine = 0;
      float cosine = 0;
      sincosf(static_cast<float>(position) * job.frequencies[pair], &sine, &cosine);
      const float first = pairs[i].x * factor * norm.gain[pair];
      const float second = pairs[i].y * factor * norm.gain[half + pair];
      store(pair, first * cosine - second * sine);
      store(half + pair, second * cosine + first * sine);
    }
  }
}

__device__ int page_of(const IndexBlock& job, int slot, unsigned position) {
  return job.page_tables[slot * job.table_stride + position / kPageTokens];
}

// Its first eight elements. Each further eight lie 8 * page_groups() on.
__device__ Bf16* group_key(const IndexBlock& job, int slot, int group) {
  const std::int64_t page = page_of(job, slot, group << job.chosen.group_bits);
  return job.group_keys + page * job.page_groups() * job.head_size +
         (group & (job.page_groups() - 1)) * 8;
}

// A run takes the groups whose first row in the step is its own.
__global__ __launch_bounds__(IndexKeys::kThreads) void index_keys_kernel(
    const __grid_constant__ IndexKeys job) {
  const RowRun run = job.runs[blockIdx.x];
  const int size = job.chosen.group_size();
  const int first_group =
      run.rows_before == 0 ? run.first_position / size : ceil_div(run.first_position, size);
  wait_then_start_next();
  const auto key_at = [&](int offset) {
    return job.history.find(run, offset, job.keys, job.stride);
  };
#pragma unroll 1
  for (int group = first_group + warp_index();; group += IndexKeys::kThreads / kWarpLanes) {
    const int first = group * size - run.first_position;
    if (first >= run.rows || first + size > run.rows + run.rows_after) {
      break;
    }
    Bf16* const cached = group_key(job, run.slot, group);
    const auto mean = [&](int element) {
      float sum = 0;
#pragma unroll 4
      for (int i = 0; i < size; ++i) {
        sum += key_at(first + i)[element];
      }
      return sum / size;
    };
    encode_head(job, job.key_norm, group * size, mean, [&](int element, float value) {
      cached[element / 8 * 8 * job.page_groups() + element % 8] = round_to_bf16(value);
    });
  }
  __syncthreads();
  if (threadIdx.x < job.head_size) {
    job.history.for_each_kept(run, [&](int offset) {
      job.history.at(run, offset)[threadIdx.x] = key_at(offset)[threadIdx.x];
    });
  }
}

__device__ int whole_groups(const IndexBlock& job, const StepRow& row) {
  return (row.position + 1) >> job.chosen.group_bits;
}

__device__ float* scores_of(const IndexTurn& job, int place) {
  return job.scores + static_cast<std::int64_t>(place) * job.table_stride * job.page_groups();
}

// `queries` are padded with heads of zeros. fmaxf makes 0 of a NaN, as the reference does.
__device__ float score_group(const ScoreGroups& job, const float* queries, const Bf16* key) {
  constexpr int kHeads = ScoreGroups::kHeadsAtOnce;
  float score = 0;
#pragma unroll 1
  for (int first = 0; first < job.heads; first += kHeads) {
    float sums[kHeads] = {};
#pragma unroll 8
    for (int element = 0; element < job.head_size; element += 8) {
      const uint4 pairs = *reinterpret_cast<const uint4*>(key + element * job.page_groups());
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        const float* query = queries + (first + i) * job.head_size + element;
        sums[i] = add_products(sums[i], load_four(query), widen_four(pairs.x, pairs.y));
        sums[i] = add_products(sums[i], load_four(query + 4), widen_four(pairs.z, pairs.w));
      }
    }
#pragma unroll
    for (const float sum : sums) {
      score += fmaxf(sum, 0);
    }
  }
  return score;
}

__global__ __launch_bounds__(ScoreGroups::kThreads) void score_groups_kernel(
    const __grid_constant__ ScoreGroups job) {
  constexpr int kThreads = ScoreGroups::kThreads;
  const StepRow row = job.rows[blockIdx.y];
  const int groups = whole_groups(job, row);
  wait_then_start_next();
  if (groups <= job.chosen.budget || blockIdx.x * kThreads >= groups) {
    return;
  }
  float* const queries = dynamic_shared<float>();
  const int heads = round_up(job.heads, ScoreGroups::kHeadsAtOnce);
#pragma unroll 1
  for (int head = warp_index(); head < heads; head += kThreads / kWarpLanes) {
    const float* from =
        job.queries + static_cast<std::int64_t>(row.index) * job.stride + head * job.head_size;
    encode_head(
        job, job.query_norm, row.position, [&](int at) { return head < job.heads ? from[at] : 0; },
        [&](int at, float value) { queries[head * job.head_size + at] = value; });
  }
  __syncthreads();
#pragma unroll 1
  for (int group = blockIdx.x * kThreads + threadIdx.x; group < groups;
       group += gridDim.x * kThreads) {
    scores_of(job, blockIdx.y)[group] = score_group(job, queries, group_key(job, row.slot, group));
  }
}

// No score is negative, so their bits order as they do.
struct Cutoff {
  std::uint32_t bits;  // Of the lowest score that is chosen.
  int ties;            // How many with that score are chosen.
};

// Calls `use` with the scores from `first` on, every `step`, and whether each is before `end`. All
// lanes make the same number of calls.
template <class Use>
__device__ void for_each_score(const std::uint32_t* scores, int first, int end, int step,
                               const Use& use) {
  constexpr int kBatch = 8;  // That a thread has in flight.
#pragma unroll 1
  for (; first - lane_index() < end; first += kBatch * step) {
    std::uint32_t loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      loaded[i] = scores[min(first + i * step, end - 1)];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      use(first + i * step, loaded[i], first + i * step < end);
    }
  }
}

// By the whole block, a byte at a time.
__device__ Cutoff find_cutoff(const std::uint32_t* scores, int groups, int budget) {
  constexpr int kBins = 256;
  constexpr int kLaneBins = kBins / kWarpLanes;
  __shared__ int bins[kBins];
  __shared__ Cutoff shared;
  Cutoff cutoff{0, budget};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < kBins) {
      bins[threadIdx.x] = 0;
    }
    __syncthreads();
    for_each_score(scores, threadIdx.x, groups, blockDim.x,
                   [&](int /*group*/, std::uint32_t score, bool exists) {
                     if (const std::uint32_t digit = (score ^ cutoff.bits) >> shift;
                         exists && digit < kBins) {
                       atomicAdd(&bins[digit], 1);
                     }
                   });
    __syncthreads();
    if (threadIdx.x < kWarpLanes) {
      const int highest = kBins - 1 - lane_index() * kLaneBins;
      int own = 0;
      for (int i = 0; i < kLaneBins; ++i) {
        own += bins[highest - i];
      }
      int wanted = cutoff.ties - (sum_through_lane(own) - own);
      for (int bin = highest; bin > highest - kLaneBins; wanted -= bins[bin--]) {
        if (wanted > 0 && wanted <= bins[bin]) {
          shared = {cutoff.bits | static_cast<std::uint32_t>(bin) << shift, wanted};
        }
      }
    }
    __syncthreads();
    cutoff = shared;
  }
  return cutoff;
}

// Lists the chosen groups in order, so that attention's sums repeat. Each warp takes a stretch.
__device__ void list_chosen(const std::uint32_t* scores, int groups, Cutoff cutoff, int* listed) {
  __shared__ int of_warps[2][kWarpLanes];
  const int warp = warp_index();
  const int stretch = round_up<int>(ceil_div<int>(groups, blockDim.x / kWarpLanes), kWarpLanes);
  const int end = min((warp + 1) * stretch, groups);
  int above = 0;
  int ties = 0;
  const auto for_each_own = [&](const auto& use) {
    for_each_score(scores, warp * stretch + lane_index(), end, kWarpLanes, use);
  };
  for_each_own([&](int /*group*/, std::uint32_t score, bool exists) {
    above += exists && score > cutoff.bits ? 1 : 0;
    ties += exists && score == cutoff.bits ? 1 : 0;
  });
  above = sum_through_lane(above);
  ties = sum_through_lane(ties);
  if (lane_index() == kWarpLanes - 1) {
    of_warps[0][warp] = above;
    of_warps[1][warp] = ties;
  }
  __syncthreads();
  const auto before = [&](const int* counts) {
    const int own = lane_index() < warp ? counts[lane_index()] : 0;
    return from_lane(sum_through_lane(own), kWarpLanes - 1);
  };
  above = before(of_warps[0]);
  ties = before(of_warps[1]);

  // One scan carries both counts.
  constexpr int kTie = 1 << 8;
  for_each_own([&](int group, std::uint32_t score, bool exists) {
    const int own = !exists || score < cutoff.bits ? 0 : score == cutoff.bits ? kTie : 1;
    if (count_lanes(own != 0) == 0) {
      return;
    }
    const int through = sum_through_lane(own);
    const int ties_before = ties + (through - own) / kTie;
    if (own == 1 || (own == kTie && ties_before < cutoff.ties)) {
      listed[above + (through - own) % kTie + min(ties_before, cutoff.ties)] = group;
    }
    const int all = from_lane(through, kWarpLanes - 1);
    above += all % kTie;
    ties += all / kTie;
  });
}

__global__ __launch_bounds__(ChooseGroups::kMostThreads, 1) void choose_groups_kernel(
    const __grid_constant__ ChooseGroups job) {
  __shared__ int listed[kMaxChosenGroups];
  const StepRow row = job.rows[blockIdx.x];
  const int groups = whole_groups(job, row);
  const ChosenGroups& chosen = job.chosen;
  wait_then_start_next();
  if (groups <= chosen.budget) {
    return;
  }
  const auto* scores = reinterpret_cast<const std::uint32_t*>(scores_of(job, blockIdx.x));
  list_chosen(scores, groups, find_cutoff(scores, groups, chosen.budget), listed);
  __syncthreads();
  for (int i = threadIdx.x; i <= chosen.budget; i += blockDim.x) {
    // An unfinished group with no positions may have no page either.
    const int first =
        min((i < chosen.budget ? listed[i] : groups) << chosen.group_bits, row.position);
    chosen.starts_of(row.index)[i] =
        page_of(job, row.slot, first) * kPageTokens + first % kPageTokens;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const IndexKeys& job, const LaunchShape& shape) {
  enqueue(queue, index_keys_kernel, shape, job);
}

void launch_kernel(Queue& queue, const ScoreGroups& job, const LaunchShape& shape) {
  enqueue(queue, score_groups_kernel, shape, job);
}

void launch_kernel(Queue& queue, const ChooseGroups& job, const LaunchShape& shape) {
  enqueue(queue, choose_groups_kernel, shape, job);
}

}  // namespace moerun::gpu
