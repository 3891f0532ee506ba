// Output that never replaces what exists, and never shows half-written under its name.
#pragma once

#include <cstdint>
#include <filesystem>

namespace moerun {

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
