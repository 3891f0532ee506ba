// Attention for a band on Hopper. One warp copies keys and values into shared memory, and two teams
// of four warps take 64 queries each. A team softens one round's scores while the tensor cores add
// up the round before, and the teams take turns at starting their products.
#include "backend/gpu/kernels/attention/band.cuh"
#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/common/wgmma.cuh"

namespace moerun::gpu {
namespace {

constexpr int kTeamWarps = 4;
constexpr int kTeamThreads = kTeamWarps * kWarpLanes;
constexpr int kTeamQueries = kTeamWarps * kWarpQueries;
constexpr int kTeams = kBandQueries / kTeamQueries;
// Of a thread. The two kinds of warp share an SM's 64K.
constexpr int kCopyingRegisters = 40;
constexpr int kTeamRegisters = 232;

// Of meet_at, with one for each team.
constexpr int kQueryBarriers = 1;
constexpr int kTurnBarriers = kQueryBarriers + kTeams;

enum Side : std::uint8_t { kKeys, kValues };

// Shared memory: each team's queries, the buffers of keys and of values, and their barriers.
template <class Layout>
struct Rooms {
  static constexpr int kHeadSize = Layout::kHeadSize;
  static constexpr int kPositions = kHeadSize == 256 ? 64 : 128;  // Of a round.
  static constexpr int kDepth = kHeadSize == 64 ? 4 : 2;
  static constexpr int kQueryBytes = kTeamQueries * kHeadSize * sizeof(Bf16);
  static constexpr int kSheetBytes = kPositions * kSheetRowBytes;
  static constexpr int kBufferBytes = Layout::kSheets * kSheetBytes;
  static constexpr int kBuffers = 2 * kDepth;
  static constexpr int kBarriersAt = kTeams * kQueryBytes + kBuffers * kBufferBytes;
  static constexpr int kBytes = kBarriersAt + 2 * kBuffers * 8;

  __device__ static std::uint32_t start() {
    return shared_address(dynamic_shared<std::uint8_t, kSwizzleBytes>());
  }
  __device__ static std::uint32_t queries(int team) { return start() + team * kQueryBytes; }
  __device__ static int index(Side side, unsigned round) { return round % kDepth * 2 + side; }
  __device__ static int parity(unsigned round) { return round / kDepth % 2; }
  __device__ static std::uint32_t buffer(Side side, int round) {
    return queries(kTeams) + index(side, round) * kBufferBytes;
  }
  __device__ static std::uint32_t filled(Side side, int round) {
    return start() + kBarriersAt + index(side, round) * 8;
  }
  __device__ static std::uint32_t emptied(Side side, int round) {
    return filled(side, round) + kBuffers * 8;
  }
};

// The copying warp. A lane copies one sheet of one page in each round.
template <class Layout>
class Copier {
  using Room = Rooms<Layout>;

 public:
  __device__ Copier(const AttentionBlock& block, int slot, PositionRange range)
      : block_(block), slot_(slot), range_(range) {}

  __device__ void run(int rounds) const {
    const std::uint8_t* before = nullptr;
    const std::uint8_t* keys = keys_of(0);
    wait_for_inputs();
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const std::uint8_t* next = keys_of(round + 1);
      copy(kKeys, round, keys);
      if (round > 0) {
        copy(kValues, round - 1, before);
      }
      before = keys;
      keys = next;
    }
    copy(kValues, rounds - 1, before);
  }

 private:
  __device__ static int own_place() { return lane_index() / Layout::kSheets * kPageTokens; }
  __device__ static int own_sheet() { return lane_index() % Layout::kSheets; }

  __device__ const std::uint8_t* keys_of(int round) const {
    const int first = range_.begin + round * Room::kPositions + own_place() % Room::kPositions;
    return Layout::keys(block_, slot_, blockIdx.x, min(first, range_.end - 1)) +
           own_sheet() * kPageTokens * kSheetRowBytes;
  }

  __device__ void copy(Side side, int round, const std::uint8_t* keys) const {
    const int positions =
        min(Room::kPositions, range_.end - range_.begin - round * Room::kPositions);
    const std::uint32_t buffer = Room::buffer(side, round);
    wait_for_barrier(Room::emptied(side, round), 1 - Room::parity(round));
    // A weight of zero does not cancel a value that is not finite.
    if (side == kValues && positions < Room::kPositions) {
      clear_rows(buffer, positions);
    }
    if (lane_index() == 0) {
      expect_bytes(Room::filled(side, round), positions * Layout::kSheets * kSheetRowBytes);
    }
    gather_lanes();
    if (const int rows = min(kPageTokens, positions - own_place()); rows > 0) {
      copy_bulk(buffer + own_sheet() * Room::kSheetBytes + own_place() * kSheetRowBytes,
                keys + side * Layout::kBytes, rows * kSheetRowBytes, Room::filled(side, round));
    }
  }

  __device__ static void clear_rows(std::uint32_t buffer, int first) {
#pragma unroll 1
    for (int at = first * kSheetRowBytes + 16 * lane_index(); at < Room::kSheetBytes;
         at += 16 * kWarpLanes) {
#pragma unroll
      for (int sheet = 0; sheet < Layout::kSheets; ++sheet) {
        *in_shared<uint4>(buffer + sheet * Room::kSheetBytes + at) = {};
      }
    }
    publish_shared();
    gather_lanes();
  }

  const AttentionBlock& block_;
  int slot_;
  PositionRange range_;
};

template <class Layout>
class Team : public RunningSoftmax<Layout::kHeadSize, Rooms<Layout>::kPositions> {
  using Room = Rooms<Layout>;
  static constexpr int kHeadSize = Layout::kHeadSize;
  static constexpr int kPositions = Room::kPositions;

 public:
  __device__ Team(const AttentionBlock& block, const Piece& piece, int warp, int teams)
      : RunningSoftmax<kHeadSize, kPositions>(block, piece, warp * kWarpQueries),
        team_(warp / kTeamWarps),
        takes_turns_(teams > 1 && kHeadSize < 256) {}

  // Two threads copy each query.
  __device__ void load_queries(const AttentionBlock& block, const Piece& piece) const {
    const int index = threadIdx.x % kTeamThreads / 2;
    const Bf16* from =
        BandQuery(block, piece, team_ * kTeamQueries + index).values<Layout>(block, piece);
    wait_then_start_next();
#pragma unroll
    for (int first = 0; first < kHeadSize / 8; first += 2) {
      const int vector = first + threadIdx.x % 2;
      copy_async(Room::queries(team_) + sheets_offset<kTeamQueries>(index, vector),
                 from + 8 * vector);
    }
    commit_copies();
    wait_for_copies<0>();
    publish_shared();
    meet_at(kQueryBarriers + team_, kTeamThreads);
  }

  __device__ void run(const AttentionBlock& block, int begin, int rounds) {
    // The first round has no values before it.
    await_keys(0);
    start_scores(0);
    wgmma_wait<0>();
    end_scores(block, begin, 0);
    this->round_weights();
    await_keys(min(1, rounds - 1));
    if (team_ == 1) {
      give_turn();
    }

#pragma unroll 1
    for (int round = 1; round < rounds; ++round) {
      take_turn();
      start_scores(round);
      start_values(round - 1);
      give_turn();
      wgmma_wait<1>();
      end_scores(block, begin, round);
      // Here, this loop also keeps ptxas from moving the next wait ahead of the exponentials.
      await_keys(min(round + 1, rounds - 1));
      wgmma_wait<0>();
      end_values(round - 1);
      this->rescale();
      this->round_weights();
    }

    // The last round's values.
    if (team_ == 0) {
      take_turn();
    }
    start_values(rounds - 1);
    wgmma_wait<0>();
    end_values(rounds - 1);
  }

 private:
  __device__ void take_turn() const {
    if (takes_turns_) {
      meet_at(kTurnBarriers + team_, kTeams * kTeamThreads);
    }
  }

  __device__ void give_turn() const {
    if (takes_turns_) {
      pass_by(kTurnBarriers + 1 - team_, kTeams * kTeamThreads);
    }
  }

  __device__ static void release(Side side, int round) {
    if (lane_index() == 0) {
      arrive_at(Room::emptied(side, round));
    }
  }

  __device__ static void await_keys(int round) {
    wait_for_barrier(Room::filled(kKeys, round), Room::parity(round));
  }

  __device__ void start_scores(int round) {
    const std::uint64_t queries = swizzled_operand(Room::queries(team_));
    const std::uint64_t keys = swizzled_operand(Room::buffer(kKeys, round));
    pin(this->scores);
    wgmma_fence();
    wgmma<kPositions, false>(this->scores, queries, keys);
#pragma unroll
    for (int vector = 2; vector < kHeadSize / 8; vector += 2) {
      wgmma<kPositions, true>(this->scores, queries + sheets_offset<kTeamQueries>(0, vector) / 16,
                              keys + sheets_offset<kPositions>(0, vector) / 16);
    }
    wgmma_commit();
  }

  __device__ void end_scores(const AttentionBlock& block, int begin, int round) {
    pin(this->scores);
    release(kKeys, round);
    this->soften(block, begin + round * kPositions);
    pin(this->scores);
  }

  __device__ void start_values(int round) {
    const std::uint64_t values = swizzled_operand(Room::buffer(kValues, round), Room::kSheetBytes);
    wait_for_barrier(Room::filled(kValues, round), Room::parity(round));
    pin_values();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPositions / 16; ++step) {
      wgmma<kHeadSize, true>(this->weighted, this->weights[step], values + step * kSheetRowBytes);
    }
    wgmma_commit();
  }

  __device__ void end_values(int round) {
    pin_values();
    release(kValues, round);
  }

  __device__ void pin_values() {
#pragma unroll
    for (auto& operand : this->weights) {
      pin(operand);
    }
    pin(this->weighted);
  }

  int team_;
  bool takes_turns_;  // Wide heads keep the tensor cores busy without.
};

template <class Layout>
__global__ __launch_bounds__(WgmmaAttention::kThreads, 1) void wgmma_attention_kernel(
    const __grid_constant__ WgmmaAttention job) {
  if constexpr (kCompilesWgmma) {
    using Room = Rooms<Layout>;
    const Piece piece = job.pieces[blockIdx.y];
    if (piece.rows == 0) {
      return;
    }
    const PositionRange range =
        range_of<kPageTokens, Room::kPositions>(job, piece, piece.first_position + piece.rows);
    const int rounds = ceil_div(range.end - range.begin, Room::kPositions);
    const int teams = ceil_div(piece.rows * job.group, kTeamQueries);
    if (threadIdx.x < Room::kBuffers) {
      start_barrier(Room::filled(kKeys, 0) + 8 * threadIdx.x);
      start_barrier(Room::emptied(kKeys, 0) + 8 * threadIdx.x, teams * kTeamWarps);
    }
    __syncthreads();

    const int warp = warp_index();
    if (warp >= kTeams * kTeamWarps) {
      give_up_registers<kCopyingRegisters>();
      if (warp == kTeams * kTeamWarps) {
        Copier<Layout>(job, piece.slot, range).run(rounds);
      }
    } else if (warp < teams * kTeamWarps) {
      take_registers<kTeamRegisters>();
      Team<Layout> team(job, piece, warp, teams);
      team.load_queries(job, piece);
      team.run(job, range.begin, rounds);
      team.store(job, piece);
    }
  }
}

}  // namespace

void launch_kernel(Queue& queue, const WgmmaAttention& job, const LaunchShape& shape) {
  with_layout<kWidestWholeHead, CacheType::bf16>(job, [&]<class Layout>(Layout) {
    enqueue(queue, wgmma_attention_kernel<Layout>,
            {shape.blocks, shape.threads, Rooms<Layout>::kBytes}, job);
  });
}

}  // namespace moerun::gpu
