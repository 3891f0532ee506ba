#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace moerun {

enum class IfExists : std::uint8_t { fail, keep };

// A file that is open for writing, and made if it is missing. Every Error names it.
class OutputFile {
 public:
  OutputFile(std::filesystem::path path, IfExists if_exists);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // May be called from many threads at once.
  void write_at(std::int64_t offset, std::string_view bytes) const;

  // Waits until the disk holds everything.
  void sync() const;

  // Gives `sink` what the file holds, a piece at a time.
  void read_all(const std::function<void(std::string_view)>& sink) const;

  // False if another process has the lock, so always true on a file system without locks. The lock
  // lasts until the file is closed, or the process ends in any way.
  [[nodiscard]] bool try_lock() const;

 private:
  // Returns a system call's result, unless it is negative.
  std::int64_t check(std::int64_t result, std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

void write_new_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace moerun
