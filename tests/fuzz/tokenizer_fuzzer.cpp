// An input that starts with a brace is a tokenizer.json. Any other is a text for sound tokenizers.
#include <algorithm>
#include <array>
#include <cassert>
#include <cstdint>

#include "base/error.h"
#include "text/small_tokenizers.h"
#include "text/utf8.h"

namespace moerun {
namespace {

void use_file(std::string_view json) {
  constexpr std::string_view kText = " ab  a<s>é\r\n12 e\u0301中😀 <l> ab.\uFDD0";
  try {
    const Tokenizer tokenizer = Tokenizer::of_json(json, "tokenizer.json");
    std::ignore = tokenizer.decode(tokenizer.encode(kText, /*add_special=*/true));
    std::array<std::size_t, 2> offsets{0, 1};
    std::ignore = tokenizer.encode_prompt(" " + tokenizer.escape(kText), offsets);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the right answer to a bad file.
  }
}

void use_text(std::string_view text) {
  static const Tokenizer bytes = byte_level();
  static const Tokenizer pieces = sentence_piece(kOlderSpaces);
  assert(bytes.decode(bytes.encode(text)) == text);
  for (const Tokenizer& tokenizer : {bytes, pieces}) {
    const std::vector<TokenId> ids = tokenizer.encode_prompt(tokenizer.escape(text), {});
    assert(std::ranges::none_of(ids, [&](TokenId id) { return tokenizer.is_special(id); }));
    assert(tokenizer.decode(ids) == text || text.find("▁") != text.npos);
  }
  const std::string composed = bpe::to_normal_form(text, {.composed = true, .compatibility = true});
  assert(valid_prefix(composed) == composed.size());
}

}  // namespace
}  // namespace moerun

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (input.starts_with('{')) {
    moerun::use_file(input);
  } else {
    moerun::use_text(input.substr(0, moerun::valid_prefix(input)));
  }
  return 0;
}
