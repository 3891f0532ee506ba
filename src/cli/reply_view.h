#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/reply_parser.h"

namespace moerun::cli {

// Shows a reply as it comes: content on standard output, and reasoning on standard error. A
// terminal gets the reasoning dimmed, and no control character from the model.
class ReplyView {
 public:
  void show(const std::vector<ReplyEvent>& events);

  // Ends the line.
  void finish();

  // False once the pipe on standard output is closed.
  [[nodiscard]] bool has_reader() const { return has_reader_; }

 private:
  void show_reasoning(std::string_view text);
  void end_reasoning();

  bool has_reader_ = true;
  bool is_reasoning_ = false;
};

}  // namespace moerun::cli
