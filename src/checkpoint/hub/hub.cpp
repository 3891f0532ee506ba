#include "checkpoint/hub/hub.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <limits>
#include <map>

#include "base/fail.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/cached_files.h"
#include "checkpoint/hub/other_programs.h"
#include "checkpoint/hub/remote.h"
#include "checkpoint/hub/settings.h"
#include "checkpoint/weight_files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;
using hub::cached_snapshot;
using hub::HubName;
using hub::kConfig;
using hub::kTokenizer;

// With a whole copy at hand, the hub gets one short try to name a newer one.
constexpr long kCachedStallSeconds = 3;
constexpr int kAttempts = 3;

bool is_plain_path(const fs::path& path) {
  return std::ranges::all_of(
      path, [](const fs::path& part) { return hub::is_plain_name(part.native()); });
}

struct Checks {
  ConfigCheck config;
  SizeCheck size;
};

std::int64_t bytes_of(const std::vector<hub::RemoteFile>& files) {
  std::uint64_t bytes = 0;
  for (const hub::RemoteFile& file : files) {
    bytes += std::min<std::uint64_t>(file.size, std::numeric_limits<std::int64_t>::max() - bytes);
  }
  return static_cast<std::int64_t>(bytes);
}

bool has_all(const hub::Cache& cache, const std::vector<hub::RemoteFile>& files) {
  return std::ranges::all_of(files, std::bind_front(&hub::Cache::has_blob, &cache));
}

// A repository's files at one commit.
struct Listing {
  Listing(hub::Remote& remote, const std::string& commit) : files(remote.list(commit)) {
    for (const auto& [name, file] : files) {
      names.insert(name);
    }
  }

  [[nodiscard]] const hub::RemoteFile& needed(const std::string& name) const {
    if (!is_plain_path(name)) {
      fail("the weights are said to be in '{}', which is not a plain file name", name);
    }
    if (!files.contains(name)) {
      fail("the model has no {}; moerun needs GGUF files, or safetensors weights, {} and {}", name,
           kConfig, kTokenizer);
    }
    return files.at(name);
  }

  std::map<std::string, hub::RemoteFile> files;
  FileNames names;
};

fs::path download_gguf(hub::Remote& remote, const std::string& commit, const Listing& listing,
                       const hub::Cache& cache, const std::string& tag, const Checks& check) {
  const std::optional<std::string> first = gguf::choose_model(listing.names, tag);
  if (!first) {
    const std::vector<std::string> models = gguf::models_among(listing.names);
    fail("the model has no GGUF file with the tag {}{}{}", tag, models.empty() ? "" : ". It has ",
         fmt::join(models, ", "));
  }
  std::vector<hub::RemoteFile> parts;
  for (const std::string& name : gguf::part_names(*first)) {
    parts.push_back(listing.needed(name));
  }
  if (check.config && !has_all(cache, parts)) {
    const Checkpoint unfinished(gguf::File::open(*first, [&](const std::string& name) {
      return remote.peek(commit, listing.needed(name));
    }));
    check.config(unfinished);
    if (check.size) {
      check.size(unfinished, bytes_of(parts));
    }
  }
  cache.fill(remote, commit, parts);
  if (!cached_snapshot(cache, ModelFiles::all)) {
    cache.set_main_commit(commit);
  }
  return cache.snapshot(commit) / *first;
}

fs::path download_folder(hub::Remote& remote, const std::string& commit, const Listing& listing,
                         const hub::Cache& cache, ModelFiles files, const Checks& check) {
  const FileNames& names = listing.names;
  if (files == ModelFiles::all) {
    refuse_other_formats(names, {});
  }
  std::vector<hub::RemoteFile> wanted;
  for (const std::string name : hub::kTextFiles) {
    if (names.contains(name) || name == kTokenizer ||
        (name == kConfig && files == ModelFiles::all)) {
      wanted.push_back(listing.needed(name));
    }
  }
  if (check.config) {
    cache.fill(remote, commit, {listing.needed(kConfig)});
    check.config(cache.snapshot(commit));
  }
  if (files == ModelFiles::all) {
    if (needs_index(names)) {
      cache.fill(remote, commit, {listing.needed(kWeightIndex)});
    }
    std::vector<hub::RemoteFile> weights;
    for (const std::string& name : choose_weight_files(names, cache.snapshot(commit)).names) {
      weights.push_back(listing.needed(name));
    }
    if (check.config && check.size && !has_all(cache, weights)) {
      check.size(cache.snapshot(commit), bytes_of(weights));
    }
    wanted.insert(wanted.end(), weights.begin(), weights.end());
  }
  cache.fill(remote, commit, wanted);
  // A newer commit's text alone must not hide a whole model from offline use.
  if (files == ModelFiles::all || !cached_snapshot(cache, ModelFiles::all)) {
    cache.set_main_commit(commit);
  }
  return cache.snapshot(commit);
}

fs::path locate_on_hub(const HubName& name, ModelFiles files, const Checks& check) {
  const auto& [id, tag] = name;
  hub::Settings settings = hub::Settings::from_environment();
  const hub::Cache cache(settings.cache, id);
  std::optional<fs::path> cached = tag.empty() ? cached_snapshot(cache, files) : std::nullopt;
  if (!cached) {
    cached = hub::cached_gguf(cache, tag);
  }
  if (settings.offline) {
    if (!cached) {
      fail("HF_HUB_OFFLINE is set, and the cache {} has no whole copy", settings.cache.string());
    }
    return *cached;
  }
  try {
    hub::Settings first = settings;
    if (cached) {
      first.stall_seconds = std::min(settings.stall_seconds, kCachedStallSeconds);
    }
    hub::Remote asked_first(first, id);
    const std::string commit = asked_first.head(cached ? 1 : kAttempts);
    settings.token = asked_first.token();
    hub::Remote remote(settings, id);
    const Listing listing(remote, commit);
    if (!tag.empty() ||
        (!is_safetensors_model(listing.names) && gguf::choose_model(listing.names, ""))) {
      return download_gguf(remote, commit, listing, cache, tag, check);
    }
    return download_folder(remote, commit, listing, cache, files, check);
  } catch (const std::runtime_error& error) {
    if (!cached) {
      throw;
    }
    fmt::print(stderr, "Using the cached copy of {}: {}\n", id, error.what());
    return *cached;
  }
}

}  // namespace

fs::path locate_model(const std::string& model, ModelFiles files, const ConfigCheck& check,
                      const SizeCheck& check_size) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status) || gguf::find_file(model)) {
    return model;
  }
  if (fs::exists(status)) {
    refuse_other_formats({fs::path(model).filename()}, fs::path(model).parent_path());
    fail("{} is not a GGUF file; give the folder that holds the model", model);
  }
  if (!fs::status_known(status)) {
    fail("cannot open the folder {}: {}", model, error.message());
  }
  const char* const kind = model.ends_with(".gguf") ? "file" : "folder";
  const std::optional<HubName> name = hub::hub_name(model);
  if (!name) {
    if (const std::optional<fs::path> manifest = hub::ollama_manifest(model)) {
      return *manifest;
    }
    fail("there is no {} {}, and it is not a Hugging Face id (owner/name, or owner/name:tag)", kind,
         model);
  }
  try {
    return locate_on_hub(*name, files, {check, check_size});
  } catch (const std::runtime_error& cause) {
    fail("there is no {} {}, and it cannot be downloaded: {}", kind, model, cause.what());
  }
}

}  // namespace moerun
