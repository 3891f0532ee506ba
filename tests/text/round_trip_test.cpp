// Decoding gives back the text that was encoded.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "text/small_tokenizers.h"
#include "text/utf8.h"

namespace moerun {
namespace {

// Any characters, among fragments that tokenizers treat specially. Never U+2581, which
// SentencePiece cannot tell from a space.
rc::Gen<std::string> any_text() {
  const auto character = rc::gen::suchThat(rc::gen::inRange(0, 0x110000), [](int code) {
    return (code < 0xD800 || code > 0xDFFF) && code != 0x2581;
  });
  const std::vector<std::string> fragments{
      "a",      " ",      " a",     "\r\n",   "\t",   "é",       "e\u0301", "中",
      "😀",     "'s",     "42",     "Ġ",      "<s",   "<s>",     "<0x41>",  "café",
      "\u180E", "\uFEFF", "\uFDD0", "\uFDD1", "</s>", {"\0", 1}, "<|end|>", "<|im_end|>"};
  const auto part = rc::gen::oneOf(rc::gen::map(character, utf8_of), rc::gen::elementOf(fragments));
  return rc::gen::map(rc::gen::container<std::vector<std::string>>(part),
                      [](const std::vector<std::string>& parts) {
                        return fmt::format("{}", fmt::join(parts, ""));
                      });
}

// As a message does, the text gets no special token, whatever it spells.
std::string round_trip(const Tokenizer& tokenizer, const std::string& text) {
  const std::vector<TokenId> ids = tokenizer.encode_prompt(tokenizer.escape(text), {});
  RC_ASSERT(std::ranges::none_of(ids, [&](TokenId id) { return tokenizer.is_special(id); }));
  return tokenizer.decode(ids);
}

RC_GTEST_PROP(RoundTrip, HoldsForAMessage, ()) {
  static const std::array tokenizers{byte_level(), sentence_piece(kOlderSpaces)};
  const std::string text = *any_text();
  for (const Tokenizer& tokenizer : tokenizers) {
    RC_ASSERT(round_trip(tokenizer, text) == text);
  }
}

RC_GTEST_PROP(RoundTrip, HoldsForARawTextOnSeveralThreads, ()) {
  static const std::array tokenizers{byte_level(), Tokenizer::of_bytes()};
  const std::string text = *any_text();
  for (const Tokenizer& tokenizer : tokenizers) {
    const auto there_and_back = [&] { return tokenizer.decode(tokenizer.encode(text)); };
    auto other = std::async(std::launch::async, there_and_back);
    RC_ASSERT(there_and_back() == text);
    RC_ASSERT(other.get() == text);
  }
}

TEST(RoundTrip, HoldsForLongRuns) {
  const Tokenizer tokenizer = byte_level();
  for (const char character : {' ', '\n', 'a', '7', '!'}) {
    const std::string text(1'000'000, character);
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text)) == text) << character;
  }
}

Tokenizer published(const std::string& name) {
  const std::string command =
      fmt::format(R"(xz -dc "$MOERUN_TEST_DATA/tokenizers/{}.tokenizer.json.xz")", name);
  std::FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string json;
  std::array<char, 1 << 16> block{};
  while (const std::size_t size = std::fread(block.data(), 1, block.size(), pipe)) {
    json.append(block.data(), size);
  }
  pclose(pipe);
  return Tokenizer::of_json(json, name);
}

TEST(RoundTrip, HoldsForPublishedTokenizers) {
  if (const char* folder = std::getenv("MOERUN_TEST_DATA"); folder == nullptr || *folder == '\0') {
    GTEST_SKIP() << "set MOERUN_TEST_DATA to a folder that holds tokenizers/";
  }
  for (const std::string name : {"gptoss", "llama2", "llama3_1", "qwen3"}) {
    const Tokenizer tokenizer = published(name);
    EXPECT_TRUE(rc::check(name, [&] {
      const std::string text = *any_text();
      const std::string composed = bpe::to_normal_form(text, {true, false});
      RC_ASSERT(round_trip(tokenizer, text) == (name == "qwen3" ? composed : text));
    }));
  }
}

}  // namespace
}  // namespace moerun
