#include "engine/reply_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

namespace moerun {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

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

// Where the longest end of the text begins that is the start of the stop string.
std::size_t start_of_partial(std::string_view text, std::string_view stop) {
  std::size_t start = text.size() - std::min(text.size(), stop.size());
  while (!stop.starts_with(text.substr(start))) {
    ++start;
  }
  return start;
}

}  // namespace

std::string ReplyText::add(std::string_view bytes) {
  for (const char byte : bytes) {
    decode(byte);
  }
  return release();
}

std::string ReplyText::finish() {
  if (!std::exchange(character_, "").empty()) {
    held_ += kReplacement;
  }
  const std::string text = release();
  return text + std::exchange(held_, "");
}

void ReplyText::decode(char byte) {
  if (!character_.empty() && character_length(character_ + byte) == 0) {
    held_ += kReplacement;
    character_.clear();
  }
  character_ += byte;
  const std::size_t length = character_length(character_);
  if (length <= character_.size()) {
    held_ += length == 0 ? kReplacement : std::string_view(character_);
    character_.clear();
  }
}

std::string ReplyText::release() {
  std::size_t match = stopped_ ? 0 : std::string::npos;
  std::size_t partial = held_.size();
  for (const std::string& stop : stops_) {
    match = std::min(match, held_.find(stop));
    partial = std::min(partial, start_of_partial(held_, stop));
  }
  stopped_ = match != std::string::npos;
  std::string text = held_.substr(0, stopped_ ? match : partial);
  held_.erase(0, stopped_ ? held_.size() : partial);
  return text;
}

}  // namespace moerun
