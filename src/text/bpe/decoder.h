#pragma once

#include <string>
#include <string_view>

#include "text/bpe/file.h"
#include "text/bpe/rewrite.h"

namespace moerun::bpe {

// Turns a token's spelling into its bytes. Replies stream, so only steps that act on each token
// alone are supported, and the dropping of one space from the start of the whole text.
class Decoder {
 public:
  explicit Decoder(const Field& field);

  [[nodiscard]] std::string bytes_of(std::string_view token) const { return steps_.apply(token); }

  // Added tokens are plain text, even where the vocabulary is spelled in the byte alphabet.
  [[nodiscard]] std::string bytes_of_added(std::string_view content) const {
    return is_byte_level_ ? std::string(content) : bytes_of(content);
  }

  [[nodiscard]] bool strips_leading_space() const { return strips_leading_space_; }

 private:
  void add_token_step(const Field& step);
  void add_strip(const Field& step);

  Rewrites steps_;
  bool is_byte_level_ = false;
  bool strips_leading_space_ = false;
};

}  // namespace moerun::bpe
