// The GGUF files that Ollama, LM Studio and llama.cpp have downloaded. moerun only reads them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/inventory.h"

namespace moerun::hub {

std::vector<StoredModel> models_of_other_programs();

// Of a model from Ollama's own library, named as there: "qwen3:30b", or "qwen3" for the latest.
std::optional<std::filesystem::path> ollama_manifest(const std::string& name);

}  // namespace moerun::hub
