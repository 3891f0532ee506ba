#include "checkpoint/hub/inventory.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "checkpoint/gguf/names.h"
#include "checkpoint/hub/cached_files.h"
#include "checkpoint/hub/other_programs.h"
#include "checkpoint/hub/quantized_copy.h"
#include "checkpoint/hub/settings.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSource = "huggingface";

// The fewest last words of the file's name that choose it, as "Q4_K_M", or else its path.
std::string gguf_name(const Cache& cache, const std::string& id, const fs::path& file) {
  const std::string stem = gguf::model_name(file, file);
  for (std::size_t start = stem.size(); start-- > 0;) {
    const std::string_view before = std::string_view(stem).substr(0, start);
    // Without its "UD-", a tag could choose another file on the hub.
    const bool starts_word =
        start == 0 || before.ends_with('.') || (before.ends_with('-') && !before.ends_with("-UD-"));
    const std::string tag = stem.substr(start);
    std::string name = fmt::format("{}:{}", id, tag);
    if (starts_word && hub_name(name) && cached_gguf(cache, tag) == file) {
      return name;
    }
  }
  return file;
}

std::vector<StoredModel> gguf_models(const Cache& cache, const std::string& id) {
  std::vector<StoredModel> models;
  FileNames seen;
  for (const fs::path& snapshot : cache.snapshots()) {
    for (const std::string& first : gguf::models_among(names_below(snapshot))) {
      const FileNames parts = parts_of(first);
      const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
      if (std::ranges::all_of(parts, has) && seen.insert(first).second) {
        models.push_back({.name = gguf_name(cache, id, snapshot / first),
                          .source = kSource,
                          .path = snapshot / first,
                          .bytes = bytes_of_files(snapshot, parts)});
      }
    }
  }
  return models;
}

std::vector<StoredModel> models_of(const Cache& cache, const std::string& id) {
  std::vector<StoredModel> models = gguf_models(cache, id);
  std::error_code ignored;
  for (const fs::path& format : fs::directory_iterator(cache.quantized(), ignored)) {
    if (const std::optional<fs::path> copy = find_quantized_copy(id, format.filename())) {
      models.push_back({id, format.filename(), kSource, *copy, bytes_below(*copy)});
    }
  }
  // The rest is the safetensors with their older commits, or what a download has left.
  std::int64_t rest = bytes_below(cache.folder());
  for (const StoredModel& model : models) {
    rest -= model.bytes;
  }
  const std::optional<fs::path> snapshot = cached_snapshot(cache, ModelFiles::all);
  constexpr std::int64_t kTrifle = 1 << 20;  // Such as the name of a commit beside GGUF files.
  if (snapshot || models.empty() || rest > kTrifle) {
    models.insert(models.begin(), {id, "", kSource, snapshot.value_or(""), rest});
  }
  return models;
}

}  // namespace

std::vector<StoredModel> stored_models() {
  const fs::path root = Settings::from_environment().cache;
  std::vector<StoredModel> models;
  for (const std::string& id : Cache::ids_in(root)) {
    try {
      std::ranges::move(models_of(Cache(root, id), id), std::back_inserter(models));
    } catch (const std::runtime_error&) {  // It is another user's, or is being deleted.
      models.push_back({id, "", kSource, "", 0});
    }
  }
  std::ranges::move(models_of_other_programs(), std::back_inserter(models));
  return models;
}

std::int64_t bytes_of_files(const fs::path& folder, const FileNames& names) {
  std::int64_t bytes = 0;
  std::set<std::pair<dev_t, ino_t>> seen;
  for (const std::string& name : names) {
    struct stat file{};
    if (stat((folder / name).c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
        seen.emplace(file.st_dev, file.st_ino).second) {
      bytes += file.st_size;
    }
  }
  return bytes;
}

std::int64_t bytes_below(const fs::path& folder) {
  return bytes_of_files(folder, names_below(folder));
}

FileNames parts_of(const std::string& first) {
  const std::vector<std::string> parts = gguf::part_names(first);
  return {parts.begin(), parts.end()};
}

}  // namespace moerun::hub
