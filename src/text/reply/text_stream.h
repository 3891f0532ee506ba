// Text that arrives in pieces, which may end anywhere.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moerun::reply {

inline constexpr std::string_view kBlanks = " \t\r\n";

// No UTF-8 has this byte. Readers get it before a tag that came as its own token.
inline constexpr char kTokenMark = '\xff';

std::string unmarked(std::string_view text);

inline bool is_blank(char byte) {
  return kBlanks.find(byte) != std::string_view::npos;
}

std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);

// Gives whole characters, with U+FFFD for bytes that are not UTF-8.
class Utf8Stream {
 public:
  std::string add(std::string_view bytes);
  std::string finish();

 private:
  std::string character_;  // Its first bytes.
};

// Finds tags or stop strings, and holds back what may become one.
class TagFinder {
 public:
  // No tag is empty.
  explicit TagFinder(std::vector<std::string> tags) : tags_(std::move(tags)) {}

  // Appends to `passed` what can no longer be a part of a tag. Returns the longest tag that ends
  // with this byte, and then holds nothing.
  std::optional<std::string_view> add(char byte, std::string& passed);

  // Gives up what is held back.
  std::string release();

 private:
  std::vector<std::string> tags_;
  std::string held_;
};

}  // namespace moerun::reply
