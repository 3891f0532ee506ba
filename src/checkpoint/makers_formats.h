// Makers' quantized safetensors: FP8, NVFP4, compressed-tensors' integers, AWQ and GPTQ. Formats
// mix within a model, so each module goes by its own tensors.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/matrix.h"
#include "checkpoint/quantization_block.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/tensor_table.h"

namespace moerun {

// Whether the module has a matrix, in any format.
bool has_matrix(const TensorTable& tensors, const std::string& module);

// The matrix of one module, or null if it is in none of these formats.
MatrixPtr read_makers_module(TensorTable& tensors, const MakersScheme& scheme,
                             const std::string& module, int rows, int columns);

// An FP8 module whose scales are that tensor.
MatrixPtr read_fp8(TensorTable& tensors, const std::string& module, const std::string& scales,
                   MatrixShape shape);

// Each expert of an FP8 tensor that is [experts, stored rows, columns], from `rows.first` on. None
// if the tensor has no scales.
std::vector<MatrixPtr> read_fp8_stack(TensorTable& tensors, const MakersScheme& scheme,
                                      const std::string& name, MatrixShape shape,
                                      RowSelection rows);

}  // namespace moerun
