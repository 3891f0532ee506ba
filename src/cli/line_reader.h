#pragma once

#include <memory>
#include <optional>
#include <string>

namespace moerun::cli {

// Messages from standard input: with editing and history on a terminal, and else a line each.
class LineReader {
 public:
  LineReader();
  ~LineReader();

  // Without its line ending, and nothing at the end of the input. On a terminal it may have several
  // lines, and Ctrl-C or a caught SIGINT makes it empty.
  std::optional<std::string> read();

  [[nodiscard]] bool is_terminal() const { return editor_ != nullptr; }

 private:
  class Editor;
  std::unique_ptr<Editor> editor_;
};

}  // namespace moerun::cli
