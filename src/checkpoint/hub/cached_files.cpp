#include "checkpoint/hub/cached_files.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "checkpoint/gguf/names.h"

namespace moerun::hub {

namespace fs = std::filesystem;

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

std::optional<HubName> hub_name(const std::string& model) {
  // As Ollama writes an id, and as a browser shows it.
  for (const std::string_view host : {"hf.co/", "huggingface.co/", "https://huggingface.co/"}) {
    if (model.starts_with(host) && model.find('/', host.size()) != model.npos) {
      return hub_name(model.substr(host.size()));
    }
  }
  const std::size_t slash = model.find('/');
  const std::size_t colon = model.find(':');
  HubName name{model.substr(0, colon), colon == model.npos ? "" : model.substr(colon + 1)};
  if (slash < colon && is_plain_name(name.id.substr(0, slash)) &&
      is_plain_name(name.id.substr(slash + 1)) && name.id.find("--") == name.id.npos &&
      (colon == model.npos || is_plain_name(name.tag))) {
    return name;
  }
  return std::nullopt;
}

FileNames names_below(const fs::path& folder) {
  FileNames names;
  std::error_code error;  // Another process may be deleting the folder.
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != end(entry); entry.increment(error)) {
    names.insert(entry->path().lexically_relative(folder));
  }
  return names;
}

// Each file of a repository is fetched when it is wanted, so they may be of different commits.
std::optional<fs::path> cached_gguf(const Cache& cache, const std::string& tag) {
  for (const fs::path& snapshot : cache.snapshots()) {
    const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
    const std::optional<std::string> first = gguf::choose_model(names_below(snapshot), tag);
    if (first && std::ranges::all_of(gguf::part_names(*first), has)) {
      return snapshot / *first;
    }
  }
  return std::nullopt;
}

std::optional<fs::path> cached_snapshot(const Cache& cache, ModelFiles files) {
  const std::optional<std::string> commit = cache.main_commit();
  if (!commit) {
    return std::nullopt;
  }
  fs::path snapshot = cache.snapshot(*commit);
  const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
  const auto has_weights = [&] {
    try {
      return std::ranges::all_of(choose_weight_files(names_in(snapshot), snapshot).names, has);
    } catch (const Error&) {
      return false;  // The index is damaged, which a download mends.
    }
  };
  if (has(kTokenizer) && (files == ModelFiles::text || (has(kConfig) && has_weights()))) {
    return snapshot;
  }
  return std::nullopt;
}

}  // namespace moerun::hub
