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
#include "checkpoint/output_file.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

OutputFile open_in_cache(const fs::path& path) {
  fs::create_directories(path.parent_path());
  return {path, IfExists::keep};
}

// It polls, since a wait inside flock could not be interrupted.
void wait_for(const OutputFile& lock) {
  while (!lock.try_lock()) {
    pause_for(std::chrono::milliseconds(20));
  }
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

std::string folder_name(std::string id) {
  return "models--" + id.replace(id.find('/'), 1, "--");
}

}  // namespace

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
    const OutputFile lock = open_in_cache(locks_ / "main.lock");
    wait_for(lock);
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
    const OutputFile lock = open_in_cache(locks_ / (file.digest + ".lock"));
    if (!lock.try_lock()) {
      fmt::print(stderr, "Waiting for another process that is downloading {}\n", file.name);
      wait_for(lock);
    }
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
  fs::create_directories(folder_);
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
