#pragma once

#include <string>
#include <vector>

#include "checkpoint/matrix.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/tensor.h"

namespace moerun::gguf {

// Which of a tensor's rows make a matrix.
struct BlockRows {
  RowSelection selection;
  // If not 0, the rows of each head of this size are stored in pairs: i, and then i + size / 2.
  int paired_head_size = 0;

  // The place of a row among those of the selection.
  [[nodiscard]] int stored(int row) const;
};

// The blocks of a GGUF tensor, in the format that its type becomes. `expert_scales` multiply each
// expert's weights, unless there are none.
MatrixPtr block_matrix(std::string name, MatrixShape shape, const Tensor& tensor, BlockRows rows,
                       std::vector<float> expert_scales = {});

// All the values of a tensor of any type.
std::vector<float> values_of(const Tensor& tensor);

}  // namespace moerun::gguf
