#include "checkpoint/hub/other_programs.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/json_field.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/hub/cached_files.h"
#include "checkpoint/hub/settings.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOllamaLibrary = "manifests/registry.ollama.ai/library";

fs::path variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Those that there are, each once.
std::vector<fs::path> existing(const std::vector<fs::path>& folders) {
  std::vector<fs::path> found;
  for (const fs::path& folder : folders) {
    std::error_code ignored;
    const auto is_same = [&](const fs::path& one) { return fs::equivalent(one, folder, ignored); };
    if (fs::is_directory(folder, ignored) && std::ranges::none_of(found, is_same)) {
      found.push_back(fs::absolute(folder));
    }
  }
  return found;
}

// Installed as a service, Ollama has a home of its own.
std::vector<fs::path> ollama_folders() {
  return existing({variable("OLLAMA_MODELS"), home_folder() / ".ollama/models",
                   "/usr/share/ollama/.ollama/models", "/var/lib/ollama"});
}

std::vector<fs::path> lm_studio_folders() {
  const fs::path home = home_folder();
  std::vector<fs::path> folders = {home / ".lmstudio/models", home / ".cache/lm-studio/models"};
  try {
    const Json settings = read_json_file(home / ".lmstudio/settings.json");
    folders.emplace_back(Field(settings)["downloadsFolder"].text_or(""));
    return existing(folders);
  } catch (const Error&) {
    return existing(folders);
  }
}

void add_files(const fs::path& folder, const char* source, std::vector<StoredModel>& models) {
  for (const std::string& first : gguf::models_among(names_below(folder))) {
    const fs::path file = folder / first;
    models.push_back({file, "", source, file, bytes_of_files(folder, parts_of(first))});
  }
}

// A manifest of a model in the cloud names no file.
std::optional<fs::path> file_of(const fs::path& manifest) {
  try {
    std::error_code ignored;
    return fs::is_regular_file(manifest, ignored) ? gguf::find_file(manifest) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void add_manifests(const fs::path& folder, std::vector<StoredModel>& models) {
  for (const std::string& name : names_below(folder / "manifests")) {
    const fs::path manifest = folder / "manifests" / name;
    if (const std::optional<fs::path> file = file_of(manifest)) {
      const std::string short_name = gguf::model_name(manifest, *file);
      models.push_back({ollama_manifest(short_name) == manifest ? short_name : manifest.string(),
                        "", "ollama", manifest, bytes_of_files("", {*file})});
    }
  }
}

}  // namespace

std::vector<StoredModel> models_of_other_programs() {
  std::vector<StoredModel> models;
  for (const fs::path& folder : ollama_folders()) {
    add_manifests(folder, models);
  }
  for (const fs::path& folder : lm_studio_folders()) {
    add_files(folder, "lmstudio", models);
  }
  for (const fs::path& folder :
       existing({variable("LLAMA_CACHE"), home_folder() / ".cache/llama.cpp"})) {
    add_files(folder, "llama.cpp", models);
  }
  return models;
}

std::optional<fs::path> ollama_manifest(const std::string& name) {
  const std::size_t colon = name.find(':');
  const std::string model = name.substr(0, colon);
  const std::string tag = colon == name.npos ? "latest" : name.substr(colon + 1);
  if (!is_plain_name(model) || !is_plain_name(tag)) {
    return std::nullopt;
  }
  for (const fs::path& folder : ollama_folders()) {
    fs::path manifest = folder / kOllamaLibrary / model / tag;
    if (std::error_code ignored; fs::is_regular_file(manifest, ignored)) {
      return manifest;
    }
  }
  return std::nullopt;
}

}  // namespace moerun::hub
