#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/hub/remote.h"
#include "checkpoint/output_file.h"

namespace moerun::hub {

// One model's part of the cache that Python's huggingface_hub keeps:
//
//   models--OWNER--NAME/blobs/DIGEST             a file's bytes; DIGEST.incomplete until checked
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to a blob
//   models--OWNER--NAME/refs/main                a commit
//   models--OWNER--NAME/moerun/FORMAT/DIGEST     ours alone: see quantized_copy.h
//   .locks/models--OWNER--NAME/DIGEST.lock       held with flock by whoever writes that blob
//
// Some network file systems grant a lock to everyone. Two writers of a blob then put the same bytes
// at the same offsets, and either may finish first.
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& id);

  // Of every model that has a folder in the cache.
  static std::vector<std::string> ids_in(const std::filesystem::path& root);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::filesystem::path& locks() const { return locks_; }
  [[nodiscard]] std::filesystem::path quantized() const { return folder_ / "moerun"; }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;
  // Those that there are, the main branch's first.
  [[nodiscard]] std::vector<std::filesystem::path> snapshots() const;
  [[nodiscard]] bool has_blob(const RemoteFile& file) const;
  [[nodiscard]] std::optional<std::string> main_commit() const;
  void set_main_commit(const std::string& commit) const;

  // Puts the files in the commit's snapshot, in order, downloading those that no blob holds. Writes
  // nothing if all are there.
  void fill(Remote& remote, const std::string& commit, std::vector<RemoteFile> files) const;

 private:
  [[nodiscard]] std::filesystem::path blob(const RemoteFile& file) const;
  [[nodiscard]] std::filesystem::path partial_blob(const RemoteFile& file) const;
  void announce(const std::vector<RemoteFile>& files) const;
  void download(Remote& remote, const std::string& commit, const RemoteFile& file) const;

  std::string id_;
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

// Holds a lock file while it lives. If another process has it, this prints the line, and waits.
class Lock {
 public:
  Lock(const std::filesystem::path& path, std::string_view waiting_line);

 private:
  OutputFile file_;
};

}  // namespace moerun::hub
