#pragma once

#include <rapidcheck.h>

namespace moerun {

// RapidCheck's ranges start narrow and widen from case to case. These are whole from the first.
inline rc::Gen<int> from_to(int lowest, int highest) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
}

// It shrinks to false.
inline rc::Gen<bool> one_in(int cases) {
  return rc::gen::map(from_to(1, cases), [cases](int drawn) { return drawn == cases; });
}

}  // namespace moerun
