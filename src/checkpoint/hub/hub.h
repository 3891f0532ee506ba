#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/checkpoint.h"

namespace moerun {

enum class ModelFiles : std::uint8_t {
  text,  // Configs, the tokenizer and the chat template.
  all,   // And the weights.
};

// Sees a model's config, or its GGUF headers, before any weights are downloaded, and may throw.
using ConfigCheck = std::function<void(const Checkpoint& unfinished)>;

// Likewise, with the bytes of all the files of weights, if any of them has yet to be downloaded.
using SizeCheck = std::function<void(const Checkpoint& unfinished, std::int64_t bytes)>;

// The path of a model's Checkpoint: `model` itself if it exists, or else the snapshot of that
// Hugging Face id in the hub cache, or a GGUF file there, after downloading what is missing.
// OWNER/NAME:TAG picks among GGUF files, and NAME:TAG is a model that Ollama has. Progress goes to
// stderr.
std::filesystem::path locate_model(const std::string& model, ModelFiles files,
                                   const ConfigCheck& check = {}, const SizeCheck& check_size = {});

}  // namespace moerun
