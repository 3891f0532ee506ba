// What a GGUF file says of its text, in the form of the JSON files that a folder has.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "checkpoint/gguf/file.h"

namespace moerun::gguf {

enum class TokenType : std::uint8_t { normal = 1, unknown, special, added, padding, byte };

// By id. A file with no tokenizer has none.
struct Tokens {
  explicit Tokens(const File& file);

  std::vector<std::string> texts;
  std::vector<TokenType> types;
};

// tokenizer_config.json, with the templates and the named tokens; or generation_config.json, with
// the sampling defaults and the stop tokens. Any other is an empty object.
Json document(const File& file, std::string_view name);

}  // namespace moerun::gguf
