#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moerun {

// Turns the bytes of a reply's tokens into text that can be shown as it comes: valid UTF-8, with
// U+FFFD for what is not, that ends before the first stop string.
class ReplyText {
 public:
  // No stop string is empty.
  explicit ReplyText(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  // The new text. A part of a character or of a stop string is held back.
  std::string add(std::string_view bytes);

  // What was still held back when the reply ended.
  std::string finish();

  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  void decode(char byte);
  std::string release();

  std::vector<std::string> stops_;
  std::string character_;  // Its first bytes.
  std::string held_;       // Whole characters.
  bool stopped_ = false;
};

}  // namespace moerun
