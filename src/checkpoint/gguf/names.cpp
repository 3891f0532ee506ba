#include "checkpoint/gguf/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "checkpoint/stored_bytes.h"

namespace moerun::gguf {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".gguf";

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// Hidden files are macOS's notes on the others.
bool is_gguf_name(const fs::path& path) {
  return lower_case(path.extension()) == kExtension && !path.filename().native().starts_with('.');
}

bool is_beside_a_model(const fs::path& path) {
  constexpr std::array kPrefixes = {"mtp-", "dflash-", "dspark-", "eagle3-"};
  const std::string name = lower_case(path.filename());
  // A model that was quantized with an importance matrix may say so, but not at its end.
  return name.find("mmproj") != name.npos || name.starts_with("imatrix") ||
         name.ends_with("imatrix.gguf") ||
         std::ranges::any_of(kPrefixes, [&](const char* start) { return name.starts_with(start); });
}

bool has_tag(const std::string& name, const std::string& tag) {
  constexpr std::string_view kBounds = "-./";
  const std::string path = lower_case("/" + name + "/");
  const std::string wanted = lower_case(tag);
  for (std::size_t at = path.find(wanted, 1); at != path.npos; at = path.find(wanted, at + 1)) {
    if (kBounds.find(path[at - 1]) != kBounds.npos &&
        kBounds.find(path[at + wanted.size()]) != kBounds.npos) {
      return true;
    }
  }
  return false;
}

// Ollama has MODELS/manifests/HOST/OWNER/NAME/TAG, whose layers name files in MODELS/blobs.
std::optional<fs::path> ollama_blob(const fs::path& manifest) {
  const fs::path whole = fs::absolute(manifest).lexically_normal();
  const fs::path manifests = whole.parent_path().parent_path().parent_path().parent_path();
  if (manifests.filename() != "manifests") {
    return std::nullopt;
  }
  const Json document = read_json_file(manifest);
  for (const Field& layer : Field(document, "", manifest)["layers"].items()) {
    if (layer["mediaType"].text() == "application/vnd.ollama.image.model") {
      std::string digest = layer["digest"].text();
      std::ranges::replace(digest, ':', '-');
      return manifests.parent_path() / "blobs" / fs::path(digest).filename();
    }
  }
  fail("{} names no GGUF file, so Ollama runs that model in some other way", manifest.string());
}

std::optional<fs::path> only_model_in(const fs::path& folder) {
  const FileNames names = names_in(folder);
  if (is_safetensors_model(names)) {
    return std::nullopt;
  }
  const std::vector<std::string> models = models_among(names);
  if (models.size() > 1) {
    fail("{} has several GGUF models. Give one of them: {}", folder.string(),
         fmt::join(models, ", "));
  }
  if (!models.empty()) {
    return folder / models[0];
  }
  // Opening it tells what it is.
  const auto other = std::ranges::find_if(names, is_gguf_name);
  return other == names.end() ? std::nullopt : std::optional(folder / *other);
}

}  // namespace

std::vector<std::string> part_names(const std::string& name) {
  const std::optional<ShardName> shard = shard_of(name, kExtension);
  if (!shard || shard->number < 1 || shard->number > shard->count) {
    return {name};
  }
  std::vector<std::string> names;
  for (int number = 1; number <= shard->count; ++number) {
    names.push_back(shard->sibling(number));
  }
  return names;
}

std::vector<std::string> models_among(const FileNames& names) {
  FileNames firsts;
  for (const std::string& name : names) {
    if (is_gguf_name(name) && !is_beside_a_model(name)) {
      const std::optional<ShardName> shard = shard_of(name, kExtension);
      firsts.insert(shard ? shard->sibling(1) : name);
    }
  }
  return {firsts.begin(), firsts.end()};
}

std::optional<std::string> choose_model(const FileNames& names, const std::string& tag) {
  const std::vector<std::string> models = models_among(names);
  for (const std::string& wanted :
       tag.empty() ? std::vector<std::string>{"Q4_K_M", "Q8_0"} : std::vector{tag}) {
    const auto found =
        std::ranges::find_if(models, [&](const auto& model) { return has_tag(model, wanted); });
    if (found != models.end()) {
      return *found;
    }
  }
  return tag.empty() && !models.empty() ? std::optional(models[0]) : std::nullopt;
}

std::optional<fs::path> find_file(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    return only_model_in(path);
  }
  if (!fs::is_regular_file(path, ignored)) {
    return std::nullopt;
  }
  if (is_gguf_name(path) || StoredBytes::of_file(path).head(kMagic.size()) == kMagic) {
    return path;
  }
  return ollama_blob(path);
}

std::string model_name(const fs::path& path, const fs::path& file) {
  if (path != file && !fs::is_directory(path)) {
    const fs::path manifest = fs::absolute(path).lexically_normal();
    return fmt::format("{}:{}", manifest.parent_path().filename().string(),
                       manifest.filename().string());
  }
  const std::string name = file.filename();
  if (const std::optional<ShardName> shard = shard_of(name, kExtension)) {
    return shard->stem.substr(0, shard->stem.find_last_not_of('-') + 1);
  }
  return is_gguf_name(file) ? file.stem().string() : name;
}

}  // namespace moerun::gguf
