#pragma once

#include <algorithm>

#include "backend/card.h"
#include "backend/gpu/kernels/common/launch.h"

namespace moerun::gpu {

// Whether a card of that major capability should run bulk copies from code of that architecture.
// The driver turns those of Hopper's PTX into calls that take gigabytes on an RTX 50 or a GB10.
constexpr bool runs_bulk_copies(int major, int architecture) {
  return architecture >= (major == 12 ? 100 : 90);
}

// What kernels may use of a card, in a tier.
struct Features {
  Features(const Card& card, Tier tier)
      : has_tensor_cores(tier != Tier::portable),
        has_clusters(tier == Tier::sm90),
        has_bulk_copies(tier == Tier::sm90 && card.has_bulk_copies),
        has_wgmma(tier == Tier::sm90 && card.has_wgmma),
        multiprocessors(card.multiprocessors),
        l2_bytes(card.l2_bytes),
        shared_bytes(has_wgmma ? card.shared_bytes
                               : std::min(card.shared_bytes, kCommonSharedBytes)) {}

  bool has_tensor_cores;
  bool has_clusters;  // And dependent launch.
  bool has_bulk_copies;
  bool has_wgmma;
  int multiprocessors;
  int copying_multiprocessors = 0;  // Of those, held by experts on their way from the host.
  bool next_is_large = false;  // Whether the next kernel needs most of an SM's registers to start.
  int l2_bytes;
  // Of a block. Hopper's own kernels aside, it is what an RTX 30 has, so that any card tests that.
  int shared_bytes;
};

}  // namespace moerun::gpu
