#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <map>

#include "base/fail.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"
#include "checkpoint/hub/settings.h"
#include "checkpoint/weight_files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";

// The tokenizer comes last, so that a snapshot which has it has the optional files too.
constexpr std::array kTextFiles = {
    kConfig,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    kTokenizer,
};

// With a whole copy at hand, the hub gets one short try to name a newer one.
constexpr long kCachedStallSeconds = 3;
constexpr int kAttempts = 3;

// Whether the name is safe as one part of a path and of a URL.
bool is_plain_name(std::string_view name) {
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

bool is_plain_path(const fs::path& path) {
  return std::ranges::all_of(path,
                             [](const fs::path& part) { return is_plain_name(part.native()); });
}

bool is_hub_id(std::string_view model) {
  const std::size_t slash = model.find('/');
  return slash != model.npos && is_plain_name(model.substr(0, slash)) &&
         is_plain_name(model.substr(slash + 1)) && model.find("--") == model.npos;
}

// The snapshot of the main branch, if it holds what is asked for.
std::optional<fs::path> cached_snapshot(const hub::Cache& cache, ModelFiles files) {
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

fs::path download(hub::Remote& remote, const std::string& commit, const hub::Cache& cache,
                  ModelFiles files, const ConfigCheck& check) {
  const std::map<std::string, hub::RemoteFile> listing = remote.list(commit);
  FileNames names;
  for (const auto& [name, file] : listing) {
    names.insert(name);
  }
  if (files == ModelFiles::all) {
    refuse_other_formats(names, {});
  }
  const auto listed = [&](const std::string& name) {
    if (!listing.contains(name)) {
      fail("the model has no {}; moerun needs safetensors weights, {} and {}", name, kConfig,
           kTokenizer);
    }
    return listing.at(name);
  };
  std::vector<hub::RemoteFile> wanted;
  for (const std::string name : kTextFiles) {
    if (listing.contains(name) || name == kTokenizer ||
        (name == kConfig && files == ModelFiles::all)) {
      wanted.push_back(listed(name));
    }
  }
  if (check) {
    cache.fill(remote, commit, {listed(kConfig)});
    check(cache.snapshot(commit));
  }
  if (files == ModelFiles::all) {
    if (needs_index(names)) {
      cache.fill(remote, commit, {listed(kWeightIndex)});
    }
    for (const std::string& name : choose_weight_files(names, cache.snapshot(commit)).names) {
      if (!is_plain_path(name)) {
        fail("the weights are said to be in '{}', which is not a plain file name", name);
      }
      wanted.push_back(listed(name));
    }
  }
  cache.fill(remote, commit, wanted);
  // A newer commit's text alone must not hide a whole model from offline use.
  if (files == ModelFiles::all || !cached_snapshot(cache, ModelFiles::all)) {
    cache.set_main_commit(commit);
  }
  return cache.snapshot(commit);
}

fs::path locate_on_hub(const std::string& id, ModelFiles files, const ConfigCheck& check) {
  hub::Settings settings = hub::Settings::from_environment();
  const hub::Cache cache(settings.cache, id);
  const std::optional<fs::path> cached = cached_snapshot(cache, files);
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
    return download(remote, commit, cache, files, check);
  } catch (const std::runtime_error& error) {
    if (!cached) {
      throw;
    }
    fmt::print(stderr, "Using the cached copy of {}: {}\n", id, error.what());
    return *cached;
  }
}

}  // namespace

fs::path locate_model(const std::string& model, ModelFiles files, const ConfigCheck& check) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) {
    return model;
  }
  if (fs::exists(status)) {
    refuse_other_formats({fs::path(model).filename()}, fs::path(model).parent_path());
    fail("{} is a file; give the folder that holds the model", model);
  }
  if (!fs::status_known(status)) {
    fail("cannot open the folder {}: {}", model, error.message());
  }
  if (!is_hub_id(model)) {
    fail("there is no folder {}, and it is not a Hugging Face id (owner/name)", model);
  }
  try {
    return locate_on_hub(model, files, check);
  } catch (const std::runtime_error& cause) {
    fail("there is no folder {}, and it cannot be downloaded: {}", model, cause.what());
  }
}

}  // namespace moerun
