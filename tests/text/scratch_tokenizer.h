#pragma once

#include <fmt/format.h>

#include <set>
#include <string>

#include "text/bpe/unicode.h"
#include "text/reply/literal.h"
#include "text/tokenizer.h"

namespace moerun {

// Token i is byte i. The ordinary tokens, which may hold any bytes, follow, and then the special
// and the other added ones.
inline Tokenizer scratch_tokenizer(const std::set<std::string>& special,
                                   const std::vector<std::string>& ordinary = {},
                                   const std::set<std::string>& plain_added = {}) {
  std::vector<std::string> vocab;
  for (std::size_t id = 0; id < 256 + ordinary.size(); ++id) {
    const std::string bytes = id < 256 ? std::string(1, static_cast<char>(id)) : ordinary[id - 256];
    vocab.push_back(fmt::format("{}: {}", reply::quote(bpe::spell_bytes(bytes)), id));
  }
  std::vector<std::string> added;
  for (const auto* tokens : {&special, &plain_added}) {
    for (const std::string& token : *tokens) {
      added.push_back(fmt::format(R"({{"content": {}, "special": {}}})", reply::quote(token),
                                  tokens == &special));
    }
  }
  return Tokenizer::of_json(fmt::format(R"({{
    "model": {{"vocab": {{{}}}, "merges": []}}, "added_tokens": [{}],
    "pre_tokenizer": {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}},
    "decoder": {{"type": "ByteLevel"}}}})",
                                        fmt::join(vocab, ","), fmt::join(added, ",")),
                            "scratch");
}

}  // namespace moerun
