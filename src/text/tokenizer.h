#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "checkpoint/checkpoint.h"

namespace moerun {

// Byte-level or SentencePiece BPE, as a tokenizer.json describes it. Safe to share among threads.
class Tokenizer {
 public:
  // Reads tokenizer.json, or a GGUF file's vocabulary. An Error names the file and the field.
  static Tokenizer load(const Checkpoint& checkpoint);

  // From the text of such a file, which errors call `name`.
  static Tokenizer of_json(std::string_view json, std::string name);

  // Token i is byte i, for synthetic models.
  static Tokenizer of_bytes();

  // Recognises added tokens in the text. With `add_special`, also adds those that the
  // post-processor asks for, such as a BOS. Throws an Error if the text is not UTF-8.
  [[nodiscard]] std::vector<TokenId> encode(std::string_view text, bool add_special = false) const;

  // The text with marks in it that keep `encode_prompt` from seeing special tokens there, wherever
  // a template puts it. A text that spells none is unchanged.
  [[nodiscard]] std::string escape(std::string_view text) const;

  // As `encode`, for a text of which parts are escaped. `offsets` are byte offsets at the starts
  // of characters, in order. Each is replaced with the number of tokens that lie wholly before it.
  [[nodiscard]] std::vector<TokenId> encode_prompt(std::string_view text,
                                                   std::span<std::size_t> offsets) const;

  // The bytes that a token adds to a text, which may end inside a UTF-8 character. Empty for an id
  // outside the vocabulary, since models pad theirs.
  [[nodiscard]] std::string_view bytes_of(TokenId token) const;

  // The bytes of a whole text, which need not be valid UTF-8.
  [[nodiscard]] std::string decode(std::span<const TokenId> tokens) const;

  // Whether decoding drops a space at the very start of a text, as SentencePiece does.
  [[nodiscard]] bool strips_leading_space() const;

  // The bytes of the special token that the text starts with, or 0.
  [[nodiscard]] std::size_t special_length(std::string_view text) const;

  [[nodiscard]] bool is_special(TokenId token) const;
  [[nodiscard]] bool is_added(std::string_view token_text) const;
  [[nodiscard]] std::optional<TokenId> find(std::string_view token_text) const;

 private:
  struct Parts;
  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  std::shared_ptr<const Parts> parts_;
};

}  // namespace moerun
