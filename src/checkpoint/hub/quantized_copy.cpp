#include "checkpoint/hub/quantized_copy.h"

#include <fmt/core.h>

#include "checkpoint/hub/cached_files.h"
#include "checkpoint/hub/checksum.h"
#include "checkpoint/hub/settings.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

// A link names its blob by a digest, so a commit that changes no file of these keeps its copy.
std::string digest_of_sources(const fs::path& snapshot) {
  FileNames names = choose_weight_files(names_in(snapshot), snapshot).names;
  names.insert(kTextFiles.begin(), kTextFiles.end());
  Checksum checksum({.name = "", .digest = "", .lfs = true});
  for (const std::string& name : names) {
    const fs::path file = snapshot / name;
    if (fs::exists(file)) {
      const fs::path origin = fs::is_symlink(file) ? fs::read_symlink(file) : snapshot;
      checksum.add(fmt::format("{} {}\n", name, origin.filename().string()));
    }
  }
  return checksum.finish();
}

}  // namespace

std::optional<fs::path> find_quantized_copy(const std::string& model, const std::string& format) {
  const std::optional<HubName> name = hub_name(model);
  std::error_code ignored;
  if (!name || !name->tag.empty() || fs::exists(model, ignored)) {
    return std::nullopt;
  }
  const Cache cache(Settings::from_environment().cache, name->id);
  if (!fs::exists(cache.quantized() / format, ignored)) {
    return std::nullopt;
  }
  const std::optional<fs::path> snapshot = cached_snapshot(cache, ModelFiles::all);
  if (!snapshot) {
    return std::nullopt;
  }
  const fs::path copy = cache.quantized() / format / digest_of_sources(*snapshot);
  return fs::exists(copy / kConfig) ? std::optional(copy) : std::nullopt;
}

fs::path store_quantized_copy(const std::string& model, const fs::path& snapshot,
                              const std::string& format, const CopyWriter& write) {
  const std::string id = hub_name(model).value_or(HubName{model, ""}).id;
  const Cache cache(Settings::from_environment().cache, id);
  const Lock lock(cache.locks() / fmt::format("moerun-{}.lock", format),
                  "Waiting for another process that is quantizing " + id);
  fs::path copy = cache.quantized() / format / digest_of_sources(snapshot);
  const bool is_stored = fs::exists(copy / kConfig);
  fs::create_directories(copy.parent_path());
  for (const std::string& name : names_in(copy.parent_path())) {
    if (name != copy.filename() || !is_stored) {
      fs::remove(copy.parent_path() / name / kConfig);  // First, so that no run takes the rest.
      fs::remove_all(copy.parent_path() / name);
    }
  }
  if (!is_stored) {
    write(copy);
  }
  return copy;
}

}  // namespace moerun::hub
