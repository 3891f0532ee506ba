// The inputs of a sequence's last positions, and the convolution over them.
#pragma once

#include <span>
#include <vector>

#include "model/facts.h"

namespace moerun::reference {

// A ring by position, at the start of a slot's state.
class History {
 public:
  // `span` earlier positions are read, and each has `width` values.
  History(std::span<float> state, std::size_t width, int span)
      : width_(width), rows_(span + kMaxRewind), ring_(state.first(width * rows_)) {}

  // A position is written after those before it were read.
  [[nodiscard]] std::span<float> at(int position) const {
    return ring_.subspan(position % rows_ * width_, width_);
  }

  [[nodiscard]] std::size_t floats() const { return ring_.size(); }

 private:
  std::size_t width_;
  int rows_;
  std::span<float> ring_;
};

// `state` starts with the history, which gains `x`.
std::vector<float> convolve(const Convolution& convolution, std::span<float> state, int position,
                            std::span<const float> x);

}  // namespace moerun::reference
