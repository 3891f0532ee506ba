#pragma once

#include <functional>
#include <string_view>

namespace moerun::bpe {

// A stretch of the text on its way to becoming tokens. The view lasts only for the call it is in.
struct Piece {
  std::string_view text;
  bool starts_input;

  // `part` lies within `text`.
  [[nodiscard]] Piece narrowed_to(std::string_view part) const {
    return {part, starts_input && part.data() == text.data()};
  }
};

using PieceSink = std::function<void(Piece)>;

}  // namespace moerun::bpe
