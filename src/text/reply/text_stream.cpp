#include "text/reply/text_stream.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "text/utf8.h"

namespace moerun::reply {
namespace {

// The length of the character that starts with these bytes, or 0 if none does. What may follow a
// first byte is a range that includes the lowest or the highest continuation byte.
std::size_t character_length(std::string_view start) {
  for (const utf8proc_uint8_t filler : {0x80, 0xbf}) {
    std::array<utf8proc_uint8_t, 4> bytes{filler, filler, filler, filler};
    std::ranges::copy(start, bytes.begin());
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(bytes.data(), bytes.size(), &code_point);
    if (length > 0) {
      return length;
    }
  }
  return 0;
}

}  // namespace

std::string unmarked(std::string_view text) {
  std::string plain(text);
  std::erase(plain, kTokenMark);
  return plain;
}

std::string_view trim_start(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string Utf8Stream::add(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    if (!character_.empty() && character_length(character_ + byte) == 0) {
      text += finish();
    }
    character_ += byte;
    const std::size_t length = character_length(character_);
    if (length <= character_.size()) {
      text += length == 0 ? utf8_of(kReplacementCharacter) : character_;
      character_.clear();
    }
  }
  return text;
}

std::string Utf8Stream::finish() {
  return std::exchange(character_, "").empty() ? "" : utf8_of(kReplacementCharacter);
}

std::optional<std::string_view> TagFinder::add(char byte, std::string& passed) {
  held_ += byte;
  std::string_view found;
  for (const std::string& tag : tags_) {
    if (tag.size() > found.size() && held_.ends_with(tag)) {
      found = tag;
    }
  }
  if (!found.empty()) {
    passed.append(held_, 0, held_.size() - found.size());
    held_.clear();
    return found;
  }
  std::string_view rest = held_;
  const auto may_follow = [&](const std::string& tag) { return tag.starts_with(rest); };
  while (!rest.empty() && std::ranges::none_of(tags_, may_follow)) {
    passed += rest.front();
    rest.remove_prefix(1);
  }
  held_.erase(0, held_.size() - rest.size());
  return std::nullopt;
}

std::string TagFinder::release() {
  return std::exchange(held_, "");
}

}  // namespace moerun::reply
