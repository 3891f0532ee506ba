// Which of a layer's experts a card keeps. A kernel runs these phases with a thread for each index
// and a barrier between them, and tests run them in loops.
//
// An expert's heat is the count of its uses, each fading by kHeatKept with every token since. A
// miss takes the berth of the coldest expert if it is as hot; if not, it passes through the staging
// area.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/gpu/kernels/routing/routing.h"

namespace moerun::gpu {

// docs/memory.md has the hit rates that chose it.
constexpr float kHeatKept = 0.97F;

// Room on the card for one expert. A berth that lies in scratch or in pages of the pool is lent:
// it serves only while the step and the pool are small enough to leave it alone.
struct Berth {
  std::uint8_t* memory = nullptr;
  int most_tokens = 0;  // 0 if there is no such berth.
  int most_pages = 0;
  int expert = -1;
};

struct ExpertMove {
  const std::uint8_t* from = nullptr;
  std::uint8_t* to = nullptr;  // Null if it stays where it is.
};

// One layer's tables, in device memory. Each has an entry for each expert.
struct ExpertCache {
  int experts = 0;
  int expert_bytes = 0;
  Berth* berths = nullptr;
  float* heats = nullptr;
  const std::uint8_t** places = nullptr;   // As PackedMatrix::places.
  const std::uint8_t** sources = nullptr;  // What has yet to be copied to that place, or null.
  ExpertMove* moves = nullptr;             // The same as a list, the hottest first.
  int* move_count = nullptr;
  const std::uint8_t* home = nullptr;  // All the experts, in pinned memory.
  // Where they are not pinned: the host reads the count and the list of the misses here, and copies
  // them to `home`, one after another.
  int* wanted = nullptr;
};

enum class Occasion : std::uint8_t {
  needed,  // Brings the experts that the step's tokens chose.
  ahead,   // Brings all, before they have chosen, and evicts none.
  settle,  // After the products: moves hot experts from the staging area into berths.
};

struct CacheStep {
  Occasion occasion = Occasion::needed;
  bool adds_heat = true;
  int tokens = 0;
  int pages = 0;  // Of the pool, up to the last that was ever written.
  std::uint8_t* staging = nullptr;
};

class CachePolicy {
 public:
  // `uses` is how many tokens chose the expert.
  MOERUN_HOST_DEVICE void weigh_expert(const ExpertCache& cache, const CacheStep& step, int expert,
                                       int uses, float heat) {
    if (step.adds_heat) {
      const float kept = powf(kHeatKept, static_cast<float>(step.tokens));
      heat = heat * kept + static_cast<float>(uses) * (1 - kept) / ((1 - kHeatKept) * step.tokens);
      cache.heats[expert] = heat;
    }
    heats_[expert] = heat;
    is_used_[expert] = uses > 0 || step.occasion == Occasion::ahead;
    miss_heats_[expert] = is_used_[expert] ? heat : kNoMiss;
    victims_[expert] = -1;
  }

  MOERUN_HOST_DEVICE void weigh_berth(const ExpertCache& cache, const CacheStep& step, int index,
                                      const Berth& berth) {
    if (step.tokens > berth.most_tokens || step.pages > berth.most_pages) {
      cache.berths[index].expert = -1;
      berth_heats_[index] = INFINITY;
    } else if (berth.expert < 0) {
      berth_heats_[index] = kEmpty;
    } else {
      const bool is_in_use = is_used_[berth.expert] && step.occasion != Occasion::settle;
      berth_heats_[index] = is_in_use ? INFINITY : heats_[berth.expert];
      miss_heats_[berth.expert] = kNoMiss;
      cache.places[berth.expert] = berth.memory;
    }
  }

  [[nodiscard]] MOERUN_HOST_DEVICE bool is_used(int expert) const { return is_used_[expert]; }
  [[nodiscard]] MOERUN_HOST_DEVICE bool is_missing(int expert) const {
    return miss_heats_[expert] > kNoMiss;
  }

  // The last two phases may be left out if nothing is missing.

  MOERUN_HOST_DEVICE void rank_berth(const ExpertCache& cache, int index) {
    const float own = berth_heats_[index];
    if (own == INFINITY) {
      return;
    }
    int colder = 0;
    for (int other = 0; other < cache.experts; ++other) {
      const float heat = berth_heats_[other];
      colder += heat < own || (heat == own && other < index) ? 1 : 0;
    }
    victims_[colder] = static_cast<short>(index);
  }

  // For an expert that is missing, of so many. The hottest miss meets the coldest berth, so those
  // that get one are the first few, and the rest fill the staging area from its start.
  MOERUN_HOST_DEVICE void place_miss(const ExpertCache& cache, const CacheStep& step, int expert,
                                     int misses) const {
    const float own = miss_heats_[expert];
    int rank = 0;
    for (int other = 0; other < cache.experts; ++other) {
      const float heat = miss_heats_[other];
      rank += heat > own || (heat == own && other < expert) ? 1 : 0;
    }
    ExpertMove move;
    if (const int victim = victims_[rank]; victim >= 0 && berth_heats_[victim] <= own) {
      cache.berths[victim].expert = expert;
      move.to = cache.berths[victim].memory;
    }
    const std::int64_t bytes = cache.expert_bytes;
    if (step.occasion == Occasion::settle) {
      move.from = cache.places[expert];
    } else {
      move.from = cache.home + (cache.wanted == nullptr ? expert : rank) * bytes;
      move.to = move.to != nullptr ? move.to : step.staging + (misses - 1 - rank) * bytes;
      cache.places[expert] = move.to;
      cache.sources[expert] = move.from;
      if (cache.wanted != nullptr) {
        cache.wanted[1 + rank] = expert;
      }
    }
    cache.moves[rank] = move;
  }

 private:
  static constexpr float kNoMiss = -1;
  static constexpr float kEmpty = -1;

  float heats_[kMaxExperts];
  float miss_heats_[kMaxExperts];
  float berth_heats_[kMaxExperts];  // Infinite if it cannot be taken.
  short victims_[kMaxExperts];      // Berths, the coldest first, and then -1.
  bool is_used_[kMaxExperts];
};

}  // namespace moerun::gpu
