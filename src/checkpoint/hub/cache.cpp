#include "checkpoint/hub/cache.h"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <system_error>

#include "base/fail.h"
#include "base/interruption.h"
#include "base/size_text.h"
#include "checkpoint/hub/checksum.h"
#include "checkpoint/hub/progress.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

OutputFile open_in_cache(const fs::path& path) {
  fs::create_directories(path.parent_path());
  return {path, IfExists::keep};
}

// For a step that another process may have taken first.
void check_unless(bool is_done, const std::error_code& error, const fs::path& made) {
  if (error && !is_done) {
    fail("cannot create {}: {}", made.string(), error.message());
  }
}

std::optional<std::uint64_t> size_of(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

constexpr std::string_view kFolderStart = "models--";

// The oldest models on the hub have no owner.
std::string replaced(std::string id, std::string_view separator, std::string_view other) {
  const std::size_t at = id.find(separator);
  return at == id.npos ? id : id.replace(at, separator.size(), other);
}

std::string folder_name(const std::string& id) {
  return std::string(kFolderStart) + replaced(id, "/", "--");
}

}  // namespace

// It polls, since a wait inside flock could not be interrupted.
Lock::Lock(const fs::path& path, std::string_view waiting_line) : file_(open_in_cache(path)) {
  if (!file_.try_lock() && !waiting_line.empty()) {
    fmt::print(stderr, "{}\n", waiting_line);
  }
  while (!file_.try_lock()) {
    pause_for(std::chrono::milliseconds(20));
  }
}

std::vector<std::string> Cache::ids_in(const fs::path& root) {
  std::vector<std::string> ids;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(root, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kFolderStart) && entry.is_directory(ignored)) {
      ids.push_back(replaced(name.substr(kFolderStart.size()), "--", "/"));
    }
  }
  std::ranges::sort(ids);
  return ids;
}

Cache::Cache(const fs::path& root, const std::string& id)
    : id_(id), folder_(root / folder_name(id)), locks_(root / ".locks" / folder_name(id)) {}

fs::path Cache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::vector<fs::path> Cache::snapshots() const {
  std::error_code ignored;
  std::vector<fs::path> all(fs::directory_iterator(folder_ / "snapshots", ignored), {});
  const fs::path main = snapshot(main_commit().value_or(""));
  std::ranges::sort(all, {}, [&](const fs::path& one) { return std::pair(one != main, one); });
  return all;
}

bool Cache::has_blob(const RemoteFile& file) const {
  return size_of(blob(file)) == file.size;
}

fs::path Cache::blob(const RemoteFile& file) const {
  return folder_ / "blobs" / file.digest;
}

fs::path Cache::partial_blob(const RemoteFile& file) const {
  return blob(file) += ".incomplete";
}

std::optional<std::string> Cache::main_commit() const {
  std::string commit;
  std::ifstream(folder_ / "refs/main") >> commit;
  return commit.empty() ? std::nullopt : std::optional(commit);
}

void Cache::set_main_commit(const std::string& commit) const {
  if (main_commit() != commit) {
    const Lock lock(locks_ / "main.lock", "");
    const fs::path partial = folder_ / (commit + ".incomplete");
    const OutputFile ref = open_in_cache(partial);
    ref.write_at(0, commit);
    ref.sync();
    fs::create_directories(folder_ / "refs");
    std::error_code error;
    fs::rename(partial, folder_ / "refs/main", error);
    check_unless(main_commit() == commit, error, folder_ / "refs/main");
  }
}

void Cache::fill(Remote& remote, const std::string& commit, std::vector<RemoteFile> files) const {
  const auto link = [&](const RemoteFile& file) { return snapshot(commit) / file.name; };
  const auto present = [&](const RemoteFile& file) { return size_of(link(file)) == file.size; };
  std::erase_if(files, present);
  announce(files);
  for (const RemoteFile& file : files) {
    const Lock lock(locks_ / (file.digest + ".lock"),
                    "Waiting for another process that is downloading " + file.name);
    if (!has_blob(file)) {
      download(remote, commit, file);
    }
    if (!present(file)) {
      const fs::path folder = link(file).parent_path();
      fs::create_directories(folder);
      fs::remove(link(file));
      std::error_code error;
      fs::create_symlink(blob(file).lexically_relative(folder), link(file), error);
      check_unless(present(file), error, link(file));
    }
  }
}

// Says how much there is to download, and stops at once if it cannot fit.
void Cache::announce(const std::vector<RemoteFile>& files) const {
  double missing = 0;
  for (const RemoteFile& file : files) {
    if (!has_blob(file)) {
      const std::uint64_t begun = size_of(partial_blob(file)).value_or(0);
      missing += static_cast<double>(begun <= file.size ? file.size - begun : file.size);
    }
  }
  if (missing == 0) {
    return;
  }
  fs::create_directories(folder_ / "snapshots");  // Python's client reports a model without it.
  const auto room = static_cast<double>(fs::space(folder_).available);
  if (missing > room) {
    fail("it needs {}, and {} has {} free. Make room, or set HF_HOME to a folder on a larger disk",
         size_text(missing), folder_.string(), size_text(room));
  }
  fmt::print(stderr, "Downloading {} of {}\n", size_text(missing), id_);
}

void Cache::download(Remote& remote, const std::string& commit, const RemoteFile& file) const {
  const fs::path path = partial_blob(file);
  if (size_of(path) > file.size) {
    fs::remove(path);
  }
  // An earlier run's bytes may be the wrong ones, so a resumed file gets a second, clean try.
  for (bool resumed = true; resumed;) {
    const OutputFile partial = open_in_cache(path);
    Checksum checksum(file);
    std::uint64_t done = 0;
    const auto count = [&](std::string_view bytes) {
      checksum.add(bytes);
      done += bytes.size();
    };
    partial.read_all(count);
    resumed = done > 0;
    Progress progress(file.name, done, file.size);
    remote.read(commit, file, done, [&](std::string_view bytes) {
      partial.write_at(done, bytes);
      count(bytes);
      progress.advance(bytes.size());
    });
    if (checksum.finish() == file.digest) {
      partial.sync();  // So that a power cut cannot leave wrong bytes under the final name.
      std::error_code error;
      fs::rename(path, blob(file), error);
      check_unless(has_blob(file), error, blob(file));
      return;
    }
    fs::remove(path);
  }
  fail("{} does not match its checksum, {}, and was not kept", file.name, file.digest);
}

}  // namespace moerun::hub
