#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

namespace moerun {

// A stretch of a file, which it keeps open, or of other bytes. Cheap to copy, and safe to read from
// many threads. A file is read and not mapped: its pages then never count as this process's memory,
// and one that is cut meanwhile gives an Error in place of SIGBUS.
class StoredBytes {
 public:
  StoredBytes() = default;

  // Throws an Error that names a file that is missing or cannot be read.
  static StoredBytes of_file(const std::filesystem::path& path);
  static StoredBytes of_memory(std::string bytes);

  // `reader` is given only ranges that are not empty, and lie within `size`.
  using Reader = std::function<void(std::int64_t offset, std::int64_t count, char* out)>;
  static StoredBytes of_reader(std::int64_t size, Reader reader);

  [[nodiscard]] std::int64_t size() const { return size_; }

  // Every range below lies within these bytes.
  [[nodiscard]] StoredBytes part(std::int64_t offset, std::int64_t count) const;
  void read(std::int64_t offset, std::int64_t count, void* out) const;
  [[nodiscard]] std::string text(std::int64_t offset, std::int64_t count) const;

  // The first `most` bytes, or all if there are fewer.
  [[nodiscard]] std::string head(std::int64_t most) const;

 private:
  std::shared_ptr<const Reader> reader_;
  std::int64_t start_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace moerun
