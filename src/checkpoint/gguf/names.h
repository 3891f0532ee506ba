// Which files hold a GGUF model. A folder and a repository on the hub choose alike.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/weight_files.h"

namespace moerun::gguf {

constexpr std::string_view kMagic = "GGUF";

// The names of all parts, from that of any one. A name that numbers none stands alone.
std::vector<std::string> part_names(const std::string& name);

// The first part of each model. Vision towers, drafters and the like are none.
std::vector<std::string> models_among(const FileNames& names);

// The first model whose path has the tag, in any case. With no tag: Q4_K_M, Q8_0, or the first.
std::optional<std::string> choose_model(const FileNames& names, const std::string& tag);

// The GGUF file that a path stands for: itself, the blob that a manifest of Ollama's names, or the
// one model in a folder that has no other. Throws an Error if a folder has several.
std::optional<std::filesystem::path> find_file(const std::filesystem::path& path);

// What to call the model at a path that find_file knows, and whose file that is.
std::string model_name(const std::filesystem::path& path, const std::filesystem::path& file);

}  // namespace moerun::gguf
