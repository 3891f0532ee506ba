#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <set>
#include <string>

#include "base/files.h"
#include "text/bpe/unicode.h"
#include "text/reply/literal_reader.h"
#include "text/tokenizer.h"

namespace moerun {

class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directories(path); }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  void write(const std::string& name, const std::string& text) const {
    std::ofstream(path / name) << text;
  }

  const std::filesystem::path path =
      fmt::format("{}moerun-text-{}-{}", testing::TempDir(), getpid(), fmt::ptr(this));
};

// Token i is byte i. The ordinary tokens, which may hold any bytes, follow, and then the special.
inline Tokenizer scratch_tokenizer(const std::set<std::string>& special,
                                   const std::vector<std::string>& ordinary = {}) {
  std::vector<std::string> vocab;
  for (std::size_t id = 0; id < 256 + ordinary.size(); ++id) {
    const std::string bytes = id < 256 ? std::string(1, static_cast<char>(id)) : ordinary[id - 256];
    vocab.push_back(fmt::format("{}: {}", reply::quote(bpe::spell_bytes(bytes)), id));
  }
  std::vector<std::string> added;
  added.reserve(special.size());
  for (const std::string& token : special) {
    added.push_back(fmt::format(R"({{"content": "{}", "special": true}})", token));
  }
  const ScratchFolder folder;
  folder.write("tokenizer.json", fmt::format(R"({{
    "model": {{"vocab": {{{}}}, "merges": []}}, "added_tokens": [{}],
    "pre_tokenizer": {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}},
    "decoder": {{"type": "ByteLevel"}}}})",
                                             fmt::join(vocab, ","), fmt::join(added, ",")));
  return Tokenizer::load(folder.path);
}

}  // namespace moerun
