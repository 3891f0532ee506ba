// A small tokenizer of each kind that models have.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "text/bpe/unicode.h"
#include "text/tokenizer.h"

namespace moerun {

// Ids 0 to 255 are the bytes.
inline Tokenizer byte_level() {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token = bpe::spell_bytes(std::string(1, static_cast<char>(byte)));
    vocab += fmt::format(R"("{}{}": {}, )", byte == '"' || byte == '\\' ? "\\" : "", token, byte);
  }
  return Tokenizer::of_json(R"({
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "café"}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"merges": ["Ġ a", "Ġ Ġ", "Ã ©", "a Ġ"], "vocab": {)" +
                                vocab + R"("Ġa": 256, "ĠĠ": 257, "Ã©": 258, "aĠ": 259}}})",
                            "byte-level");
}

inline constexpr std::string_view kOlderSpaces = R"(
  "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";
inline constexpr std::string_view kNewerSpaces = R"(
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"})";

// Ids 0 to 255 are the bytes, then come ▁, a, ▁a, <s> and </s>.
inline Tokenizer sentence_piece(std::string_view spaces) {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    vocab += fmt::format(R"("<0x{0:02X}>": {0}, )", byte);
  }
  return Tokenizer::of_json("{" + std::string(spaces) + R"(,
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "</s>", "special": true}],
    "post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "B"}}, {"Sequence": {}}, {"SpecialToken": {"id": "E"}}],
      "special_tokens": {"B": {"ids": [259]}, "E": {"ids": [260]}}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"byte_fallback": true, "merges": ["▁ a"], "vocab": {)" +
                                vocab + R"("▁": 256, "a": 257, "▁a": 258}}})",
                            "SentencePiece");
}

}  // namespace moerun
