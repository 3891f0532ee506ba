#include "backend/reference/history.h"

#include <algorithm>

namespace moerun::reference {

std::vector<float> convolve(const Convolution& convolution, std::span<float> state, int position,
                            std::span<const float> x) {
  const History history(state, x.size(), convolution.span());
  const int width = convolution.width;
  std::vector<float> y = convolution.bias;
  y.resize(x.size());
  for (int tap = 0; tap < width; ++tap) {
    const int source = position - (width - 1 - tap) * convolution.dilation;
    if (source >= 0) {
      const std::span<const float> input = source == position ? x : history.at(source);
      for (std::size_t channel = 0; channel < x.size(); ++channel) {
        y[channel] += convolution.taps[channel * width + tap] * input[channel];
      }
    }
  }
  std::ranges::copy(x, history.at(position).begin());
  return y;
}

}  // namespace moerun::reference
