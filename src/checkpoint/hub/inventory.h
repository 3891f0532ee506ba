// The models that this machine has.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/weight_files.h"

namespace moerun::hub {

struct StoredModel {
  std::string name;            // What to give as MODEL.
  std::string quantize{};      // With this as --quantize, unless it is empty.
  std::string source;          // "huggingface", or the program that downloaded it.
  std::filesystem::path path;  // For a Checkpoint. Empty if the files are no whole model.
  std::int64_t bytes = 0;
};

// Those of the hub's cache, and then those of other programs. Each byte of the cache counts once.
std::vector<StoredModel> stored_models();

// Of these files in a folder. Links are followed, and what is missing counts nothing.
std::int64_t bytes_of_files(const std::filesystem::path& folder, const FileNames& names);

// Of all that a folder holds. A file counts once, however many links lead to it.
std::int64_t bytes_below(const std::filesystem::path& folder);

// The names of the parts of a GGUF model.
FileNames parts_of(const std::string& first);

}  // namespace moerun::hub
