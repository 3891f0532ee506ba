#pragma once

#include <vector>

#include "base/numeric.h"
#include "text/bpe/file.h"

namespace moerun::bpe {

// The special tokens that go round a text, such as a BOS.
struct PostProcessor {
  explicit PostProcessor(const Field& field);

  std::vector<TokenId> before;
  std::vector<TokenId> after;
};

}  // namespace moerun::bpe
