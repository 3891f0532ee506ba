// Output that never replaces what exists, and never shows half-written under its name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace moerun {

// A new file. Every Error names it.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);
  ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  // May be called from many threads at once.
  void write_at(std::int64_t offset, std::string_view bytes) const;

  // Waits until the disk holds everything.
  void finish() const;

 private:
  [[noreturn]] void reject() const;

  std::filesystem::path path_;
  int descriptor_;
};

void write_new_file(const std::filesystem::path& path, std::string_view bytes);

// A folder that is filled as `target`.partial-N, and removed unless it is finished.
class NewFolder {
 public:
  // Throws an Error if the target exists, or if its disk has no room for `bytes`.
  NewFolder(const std::filesystem::path& target, std::int64_t bytes);
  ~NewFolder();
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;

  // Throws the constructor's Error for a target that exists.
  static void require_absent(const std::filesystem::path& target);

  [[nodiscard]] const std::filesystem::path& path() const { return partial_; }

  // Gives the folder the target's name.
  void finish();

 private:
  std::filesystem::path target_;
  std::filesystem::path partial_;  // Empty once finished.
};

}  // namespace moerun
