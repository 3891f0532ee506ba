#include "engine/sequence.h"

#include <stdexcept>

#include "base/fail.h"

namespace moerun {

StepSequence Sequence::feed(std::span<const TokenId> tokens, StepOutput output) {
  const int first = position;
  position += static_cast<int>(tokens.size());
  if (pages_for(position) > std::ssize(pages)) {
    throw std::logic_error("a sequence outgrew its pages");
  }
  return {slot, first, tokens, std::span(pages).first(pages_for(position)), output};
}

void check_token_ids(std::span<const TokenId> tokens, int vocab_size, std::string_view source) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) {
      fail("{} has the token id {}, outside the model's vocabulary of {}", source, token,
           vocab_size);
    }
  }
}

}  // namespace moerun
