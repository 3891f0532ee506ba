#include "cli/fields.h"

namespace moerun::cli {

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  while (true) {
    const std::size_t end = text.find_first_of(separators);
    pieces.push_back(text.substr(0, end));
    if (end == std::string_view::npos) {
      return pieces;
    }
    text.remove_prefix(end + 1);
  }
}

std::string plain_text(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) {
    text.remove_prefix(kByteOrderMark.size());
  }
  std::string plain;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (!text.starts_with("\r\n")) {
      plain += text.front();
    }
  }
  return plain;
}

}  // namespace moerun::cli
