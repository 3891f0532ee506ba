#include "checkpoint/hub/removal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <set>

#include "base/fail.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/hub/cached_files.h"
#include "checkpoint/hub/inventory.h"
#include "checkpoint/hub/other_programs.h"
#include "checkpoint/hub/settings.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

// Python's client takes any other folder of the cache for a damaged model.
constexpr const char* kBin = ".locks/moerun-removed";

HubName removable_name(const std::string& model) {
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(model, ignored))) {
    fail("{} is a path, and remove deletes only from the cache. Delete it yourself", model);
  }
  if (ollama_manifest(model)) {
    fail("{0} is Ollama's: delete it with `ollama rm {0}`", model);
  }
  const std::optional<HubName> name =
      is_plain_name(model) && model.find("--") == model.npos ? HubName{model, ""} : hub_name(model);
  if (!name) {
    fail("{} is not a Hugging Face id. `moerun list` shows the models", model);
  }
  return *name;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), {}};
}

fs::path target_of(const fs::path& link) {
  std::error_code ignored;
  return (link.parent_path() / fs::read_symlink(link, ignored)).lexically_normal();
}

// Python's client may keep a file that models share as ROOT/blobs/XX/HASH, with the links that may
// lead to it listed in HASH.refs. Where that list cannot be read, the file stays.
void release_shared_blob(const fs::path& root, const fs::path& target) {
  const fs::path blob = root / "blobs" / target.parent_path().filename() / target.filename();
  if (target.parent_path().parent_path().filename() != "blobs" || !fs::is_regular_file(blob)) {
    return;
  }
  const Lock lock(fs::path(blob) += ".lock", "");
  const fs::path list = fs::path(blob) += ".refs";
  std::ifstream links(list);
  std::error_code ignored;
  for (std::string link; std::getline(links, link);) {
    if (fs::equivalent(root / link, blob, ignored)) {
      return;
    }
  }
  if (links.eof()) {
    fs::remove(blob);
    fs::remove(list);
  }
}

void delete_from_bin(const fs::path& root, const fs::path& removed) {
  try {
    for (const fs::path& blob : entries_of(removed / "blobs")) {
      if (fs::is_symlink(blob)) {
        release_shared_blob(root, fs::read_symlink(blob));
      }
    }
    fs::remove_all(removed);
  } catch (const fs::filesystem_error& error) {
    fail("cannot delete {}: {}. Delete it yourself", removed.string(), error.code().message());
  }
}

Lock lock_bin(const fs::path& root) {
  return {fs::path(root / kBin) += ".lock", "Waiting for another process that is removing a model"};
}

}  // namespace

Removal::Removal(const std::string& model, const std::string& format)
    : root_(Settings::from_environment().cache),
      cache_(root_, removable_name(model).id),
      description_(model),
      folder_(cache_.folder()) {
  if (fs::is_symlink(folder_)) {
    fail("{} is a link to a folder outside the cache. Delete both yourself", folder_.string());
  }
  const std::string tag = removable_name(model).tag;
  if (!format.empty()) {
    folder_ = cache_.quantized() / format;
    description_ = fmt::format("the {} copy of {}", format, model);
  }
  if (!fs::exists(folder_) || (!format.empty() && !tag.empty())) {
    fail("{} is not in the cache {}. `moerun list` shows the models", description_, root_.string());
  }
  if (!tag.empty()) {
    choose_gguf(tag);
  }
  if (links_.empty()) {
    bytes_ = bytes_below(folder_);
  }
}

void Removal::choose_gguf(const std::string& tag) {
  // Several files may have the tag. The one that a run would take goes, or else an unfinished one.
  const std::optional<fs::path> whole = cached_gguf(cache_, tag);
  std::optional<std::string> first;
  FileNames names;
  for (const fs::path& snapshot : cache_.snapshots()) {
    FileNames own = names_below(snapshot);
    const std::optional<std::string> chosen = gguf::choose_model(own, tag);
    if (chosen && (!first || snapshot / *chosen == whole)) {
      first = chosen;
    }
    names.merge(own);
  }
  if (!first) {
    fail("{} is not in the cache {}. `moerun list` shows the models", description_, root_.string());
  }
  description_ = fmt::format("{} of {}", *first, description_.substr(0, description_.rfind(':')));
  FileNames files;
  for (const std::string& part : parts_of(*first)) {
    names.erase(part);
    for (const fs::path& snapshot : cache_.snapshots()) {
      files.insert(snapshot / part);
    }
  }
  // With its last file, the model's folder goes too, unless another download has begun.
  const auto is_file = [](const fs::path& name) { return name.has_extension(); };
  const auto is_begun = [](const fs::path& blob) { return blob.extension() == ".incomplete"; };
  if (std::ranges::any_of(names, is_file) ||
      std::ranges::any_of(entries_of(cache_.folder() / "blobs"), is_begun)) {
    links_.assign(files.begin(), files.end());
    bytes_ = bytes_of_files("", files);
  }
}

void Removal::carry_out() const {
  const Lock bin_lock = lock_bin(root_);
  std::list<OutputFile> locks;
  for (const fs::path& lock : entries_of(cache_.locks())) {
    if (lock.extension() == ".lock" && !locks.emplace_back(lock, IfExists::keep).try_lock()) {
      fail("another process is writing files of {}. Stop it, or let it finish", description_);
    }
  }
  const fs::path bin = root_ / kBin / cache_.folder().filename();
  delete_from_bin(root_, bin);
  fs::create_directories(bin.parent_path());
  if (links_.empty()) {
    fs::rename(folder_, bin);
  } else {
    remove_links(bin);
  }
  delete_from_bin(root_, bin);
}

// The links go first, since Python's client takes a broken one for damage.
void Removal::remove_links(const fs::path& bin) const {
  std::set<fs::path> blobs;
  for (const fs::path& link : links_) {
    blobs.insert(target_of(link));
    fs::remove(link);
  }
  const fs::path snapshots = cache_.folder() / "snapshots";
  for (const std::string& name : names_below(snapshots)) {
    blobs.erase(target_of(snapshots / name));
  }
  fs::create_directories(bin / "blobs");
  for (const fs::path& blob : entries_of(cache_.folder() / "blobs")) {
    if (blobs.contains(blob.lexically_normal())) {
      fs::rename(blob, bin / "blobs" / blob.filename());
    }
  }
}

void finish_removals() {
  const fs::path root = Settings::from_environment().cache;
  if (entries_of(root / kBin).empty() || access((root / kBin).c_str(), W_OK) != 0) {
    return;
  }
  const Lock lock = lock_bin(root);
  for (const fs::path& removed : entries_of(root / kBin)) {
    try {
      delete_from_bin(root, removed);
    } catch (const Error& error) {  // Files that a container wrote as root must not stop a pull.
      fmt::print(stderr, "warning: {}\n", error.what());
    }
  }
}

}  // namespace moerun::hub
