#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/tensor.h"

namespace moerun {

// The tensors in the bytes of one file. Throws an Error that names `file` if they are cut or
// inconsistent.
Tensors read_tensors(const std::string& file, const StoredBytes& bytes);

// Opens the files that choose_weight_files picks. Throws an Error that names a missing or damaged
// one.
Tensors open_tensors(const std::filesystem::path& folder);

}  // namespace moerun
