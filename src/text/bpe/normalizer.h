#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/file.h"

namespace moerun::bpe {

using Rewrite = std::function<std::string(std::string_view)>;

// A {"type": "Replace"} step, which normalizers and decoders share.
Rewrite read_replace(const Field& step);

std::string rewrite_in_turn(const std::vector<Rewrite>& steps, std::string_view text);

// Rewrites the text before it is split.
class Normalizer {
 public:
  explicit Normalizer(const Field& field);

  [[nodiscard]] std::string apply(std::string_view text) const {
    return rewrite_in_turn(steps_, text);
  }

 private:
  std::vector<Rewrite> steps_;
};

}  // namespace moerun::bpe
