#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace moerun {

enum class ModelFiles : std::uint8_t {
  text,  // Configs, the tokenizer and the chat template.
  all,   // And the weights.
};

// Sees a folder with the model's config before any weights are downloaded, and may throw.
using ConfigCheck = std::function<void(const std::filesystem::path& folder)>;

// The folder that holds a model: `model` itself if it is a folder, or else the snapshot of that
// Hugging Face id in the hub cache, after downloading what is missing. Progress goes to stderr.
std::filesystem::path locate_model(const std::string& model, ModelFiles files,
                                   const ConfigCheck& check = {});

}  // namespace moerun
