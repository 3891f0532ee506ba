// Which of a model's files hold its weights. A folder and a repository on the hub choose alike.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moerun {

constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kWeightIndex = "model.safetensors.index.json";

using FileNames = std::set<std::string>;

struct WeightFiles {
  FileNames names;  // Relative to the folder, and never leading out of it. Some may be missing.
  std::vector<std::pair<std::string, std::string>> places{};  // An index's tensors and their files.
};

// The entries of a folder, links that lead nowhere included.
FileNames names_in(const std::filesystem::path& folder);

// A file that is named as in STEM00002-of-00005.EXTENSION.
struct ShardName {
  std::string stem;
  int number = 0;
  int count = 0;
  std::string extension;

  [[nodiscard]] std::string sibling(int other_number) const;
};

std::optional<ShardName> shard_of(const std::string& name, std::string_view extension);

// Whether safetensors are the model, so that any GGUF files beside them are not.
bool is_safetensors_model(const FileNames& present);

// Throws an Error if the names have PyTorch weights, and no safetensors.
void refuse_other_formats(const FileNames& present, const std::filesystem::path& model);

// Whether choose_weight_files will read the index.
bool needs_index(const FileNames& present);

// model.safetensors, or else the files that the index in `folder` lists, or else every
// model*.safetensors. With none of them, model.safetensors is the one that is missing.
WeightFiles choose_weight_files(const FileNames& present, const std::filesystem::path& folder);

}  // namespace moerun
