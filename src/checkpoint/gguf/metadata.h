// The typed keys at the start of a GGUF file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/stored_bytes.h"

namespace moerun::gguf {

// Gemma 4's header, with its 262,144 tokens, takes 16 MB.
constexpr std::int64_t kMaxHeaderBytes = 100'000'000;
constexpr std::int64_t kMaxKeys = 16'384;
constexpr std::int64_t kMaxListItems = 1 << 22;

// Reads a header's fields in turn. Every Error names the file.
class Cursor {
 public:
  Cursor(std::string file, StoredBytes bytes, std::int64_t offset = 0);

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] const StoredBytes& bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }

  // These views last until the next call.
  std::string_view take(std::uint64_t count);
  std::string_view text() { return take(number<std::uint64_t>()); }

  template <class Number>
  Number number() {
    Number value = 0;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  // A count of 64 bits, of things called `noun`.
  std::int64_t count(std::int64_t most, std::string_view noun);

 private:
  std::string file_;
  StoredBytes bytes_;
  std::int64_t offset_;
  std::string buffer_;
  std::int64_t buffer_start_;
};

class Metadata {
 public:
  Metadata(Cursor& cursor, std::int64_t keys);

  // All keys. A list only marks its place here, since a vocabulary is read when it is needed.
  [[nodiscard]] const Config& keys() const { return keys_; }
  [[nodiscard]] bool has_key_under(std::string_view prefix) const;

  // A list's items, of which an absent key has none. One number stands for a list of itself.
  [[nodiscard]] std::vector<std::string> strings(std::string_view key) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key) const;  // Lists alone.

 private:
  struct List {
    std::uint32_t type = 0;
    std::int64_t count = -1;  // For a key that is no list.
    std::int64_t offset = 0;
  };

  Json read_keys(Cursor& cursor, std::int64_t count);

  StoredBytes bytes_;
  std::map<std::string, List, std::less<>> lists_;
  Config keys_;
};

}  // namespace moerun::gguf
