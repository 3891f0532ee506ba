#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/remote.h"

namespace moerun::hub {

// One model's part of the cache that Python's huggingface_hub keeps:
//
//   models--OWNER--NAME/blobs/DIGEST             a file's bytes; DIGEST.incomplete until checked
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to a blob
//   models--OWNER--NAME/refs/main                a commit
//   .locks/models--OWNER--NAME/DIGEST.lock       held with flock by whoever writes that blob
//
// Some network file systems grant a lock to everyone. Two writers of a blob then put the same bytes
// at the same offsets, and either may finish first.
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& id);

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

}  // namespace moerun::hub
