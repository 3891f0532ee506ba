#pragma once

#include <rapidcheck.h>

#include "engine/draft_planner.h"

namespace moerun {

// RapidCheck's ranges start narrow and widen from case to case. These are whole from the first.
inline rc::Gen<int> from_to(int lowest, int highest) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
}

// It shrinks to false.
inline rc::Gen<bool> one_in(int cases) {
  return rc::gen::map(from_to(1, cases), [cases](int drawn) { return drawn == cases; });
}

// No drafts, or a head's alone, or those that gain at costs such as a GPU's.
inline DraftSetting any_drafts() {
  const DraftMode mode = *rc::gen::map(from_to(0, 2).as("drafts"), [](int drawn) {
    return drawn == 0 ? DraftMode::off : drawn == 1 ? DraftMode::mtp : DraftMode::automatic;
  });
  return {mode, true, {.experts = 0.2, .several_rows = 0.1, .head_pass = 0.1, .wait = 0.1}};
}

}  // namespace moerun
