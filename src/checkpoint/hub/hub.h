#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace moerun {

enum class ModelFiles : std::uint8_t {
  text,  // Configs, the tokenizer and the chat template.
  all,   // And the weights.
};

// The folder that holds a model: `model` itself if it is a folder, or else the snapshot of that
// Hugging Face id in the hub cache, after downloading what is missing. Progress goes to stderr.
std::filesystem::path locate_model(const std::string& model, ModelFiles files);

}  // namespace moerun
