// What repeated runs of one thing say.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace moerun {

struct Measurement {
  double median = 0;
  double spread = 0;  // The largest run less the smallest, as a share of the median.
};

// Takes an odd number of runs, so that the median is one of them.
inline Measurement measurement_of(std::vector<double> runs) {
  std::ranges::sort(runs);
  const double median = runs[runs.size() / 2];
  return {median, (runs.back() - runs.front()) / median};
}

// Whether the medians differ by no more than the runs of either differ among themselves.
inline bool is_tie(const Measurement& first, const Measurement& second) {
  return std::abs(first.median - second.median) <=
         std::max(first.spread * first.median, second.spread * second.median);
}

}  // namespace moerun
