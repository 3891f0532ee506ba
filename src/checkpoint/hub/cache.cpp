#include "checkpoint/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/interruption.h"
#include "checkpoint/hub/checksum.h"
#include "checkpoint/hub/progress.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

// A file that is made if it is missing, read from its start and written at its end.
class OpenFile {
 public:
  explicit OpenFile(fs::path path) : path_(std::move(path)) {
    fs::create_directories(path_.parent_path());
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    check(descriptor_, "write");
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  // The lock lasts until the file is closed, or the process ends in any way.
  [[nodiscard]] bool try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }

  // It polls, since a wait inside flock could not be interrupted.
  void lock() const {
    while (!try_lock()) {
      check(errno == EWOULDBLOCK ? 0 : -1, "lock");
      pause_for(std::chrono::milliseconds(20));
    }
  }

  void read_all(const ByteSink& sink) const {
    std::vector<char> buffer(1 << 20);
    while (const std::size_t size =
               check(read(descriptor_, buffer.data(), buffer.size()), "read")) {
      check_interruption();
      sink({buffer.data(), size});
    }
  }

  void append(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(check(write(descriptor_, bytes.data(), bytes.size()), "write"));
    }
  }

  // Syncs first, so that a power cut cannot leave wrong bytes under the final name.
  void publish_as(const fs::path& path) const {
    check(fsync(descriptor_), "write");
    fs::rename(path_, path);
  }

 private:
  std::size_t check(ssize_t result, std::string_view action) const {
    if (result < 0) {
      fail("cannot {} {}: {}", action, path_.string(), std::generic_category().message(errno));
    }
    return result;
  }

  fs::path path_;
  int descriptor_ = -1;
};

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
    const OpenFile lock(locks_ / "main.lock");
    lock.lock();
    fs::remove(folder_ / "main.incomplete");
    const OpenFile ref(folder_ / "main.incomplete");
    ref.append(commit);
    fs::create_directories(folder_ / "refs");
    ref.publish_as(folder_ / "refs/main");
  }
}

void Cache::fill(Remote& remote, const std::string& commit, std::vector<RemoteFile> files) const {
  const auto link = [&](const RemoteFile& file) { return snapshot(commit) / file.name; };
  const auto present = [&](const RemoteFile& file) { return size_of(link(file)) == file.size; };
  std::erase_if(files, present);
  announce(files);
  for (const RemoteFile& file : files) {
    const OpenFile lock(locks_ / (file.digest + ".lock"));
    if (!lock.try_lock()) {
      fmt::print(stderr, "Waiting for another process that is downloading {}\n", file.name);
      lock.lock();
    }
    if (size_of(blob(file)) != file.size) {
      download(remote, commit, file);
    }
    if (!present(file)) {
      const fs::path folder = link(file).parent_path();
      fs::create_directories(folder);
      fs::remove(link(file));
      fs::create_symlink(blob(file).lexically_relative(folder), link(file));
    }
  }
}

// Says how much there is to download, and stops at once if it cannot fit.
void Cache::announce(const std::vector<RemoteFile>& files) const {
  double missing = 0;
  for (const RemoteFile& file : files) {
    if (size_of(blob(file)) != file.size) {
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
         format_size(missing), folder_.string(), format_size(room));
  }
  fmt::print(stderr, "Downloading {} of {}\n", format_size(missing), id_);
}

void Cache::download(Remote& remote, const std::string& commit, const RemoteFile& file) const {
  const fs::path path = partial_blob(file);
  if (size_of(path) > file.size) {
    fs::remove(path);
  }
  // An earlier run's bytes may be the wrong ones, so a resumed file gets a second, clean try.
  for (bool resumed = true; resumed;) {
    const OpenFile partial(path);
    const std::uint64_t begun = fs::file_size(path);
    resumed = begun > 0;
    Checksum checksum(file);
    partial.read_all([&](std::string_view bytes) { checksum.add(bytes); });
    Progress progress(file.name, begun, file.size);
    remote.read(commit, file, begun, [&](std::string_view bytes) {
      partial.append(bytes);
      checksum.add(bytes);
      progress.advance(bytes.size());
    });
    if (checksum.finish() == file.digest) {
      partial.publish_as(blob(file));
      return;
    }
    fs::remove(path);
  }
  fail("{} does not match its checksum, {}, and was not kept", file.name, file.digest);
}

}  // namespace moerun::hub
