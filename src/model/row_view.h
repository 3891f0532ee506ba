#pragma once

#include <span>
#include <vector>

#include "checkpoint/matrix.h"

namespace moerun {

// Some rows of a dense matrix and its bias, in the given order and in the same format. Random
// weights give new random weights of that shape instead, so that a GPU can still make them.
Linear select_rows(const Linear& source, std::span<const int> rows);

// The first or the second half of the rows.
Linear half_of_rows(const Linear& source, bool second);

std::vector<float> select_values(std::span<const float> source, std::span<const int> indices);

}  // namespace moerun
