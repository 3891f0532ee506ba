#include "text/tokenizer.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <functional>
#include <future>
#include <random>

#include "base/error.h"
#include "text/bpe/unicode.h"

namespace moerun {
namespace {

using Ids = std::vector<TokenId>;

Tokenizer load_json(std::string_view json) {
  struct Folder {
    std::filesystem::path path = testing::TempDir() + fmt::format("moerun-tokenizer-{}", getpid());
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }
  } const folder;
  std::filesystem::create_directories(folder.path);
  std::ofstream(folder.path / "tokenizer.json", std::ios::binary) << json;
  return Tokenizer::load(folder.path);
}

constexpr std::string_view kMerges = R"("merges": [["b", "c"], ["a", "b"], ["a", "a"]])";

// `fields` ends with a comma. `model` holds what follows the vocabulary.
std::string letters_json(std::string_view fields = "", std::string_view model = kMerges) {
  return fmt::format(R"({{{} "model": {{"type": "BPE", "vocab":
    {{"a": 0, "b": 1, "c": 2, " ": 3, "bc": 4, "ab": 5, "aa": 6, "abc": 7, "?": 8}}, {}}}}})",
                     fields, model);
}

Tokenizer letters(std::string_view fields = "") {
  return load_json(letters_json(fields));
}

Tokenizer letters_with_model(std::string_view model) {
  return load_json(letters_json("", fmt::format("{}, {}", kMerges, model)));
}

std::string split_on(std::string_view regex) {
  return fmt::format(
      R"("pre_tokenizer": {{"type": "Split", "pattern": {{"Regex": {:?}}},
          "behavior": "Isolated"}},)",
      regex);
}

// Ids 0 to 255 are the bytes.
Tokenizer byte_level() {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token = bpe::spell_bytes(std::string(1, static_cast<char>(byte)));
    vocab += fmt::format(R"("{}{}": {}, )", byte == '"' || byte == '\\' ? "\\" : "", token, byte);
  }
  return load_json(R"({
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "café"}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"merges": ["Ġ a", "Ġ Ġ", "Ã ©", "a Ġ"], "vocab": {)" +
                   vocab + R"("Ġa": 256, "ĠĠ": 257, "Ã©": 258, "aĠ": 259}}})");
}

constexpr std::string_view kOlderSpaces = R"(
  "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";
constexpr std::string_view kNewerSpaces = R"(
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"})";

// Ids 0 to 255 are the bytes, then come ▁, a, ▁a, <s> and </s>.
Tokenizer sentence_piece(std::string_view spaces) {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    vocab += fmt::format(R"("<0x{0:02X}>": {0}, )", byte);
  }
  return load_json("{" + std::string(spaces) + R"(,
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "</s>", "special": true}],
    "post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "B"}}, {"Sequence": {}}, {"SpecialToken": {"id": "E"}}],
      "special_tokens": {"B": {"ids": [259]}, "E": {"ids": [260]}}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"byte_fallback": true, "merges": ["▁ a"], "vocab": {)" +
                   vocab + R"("▁": 256, "a": 257, "▁a": 258}}})");
}

std::string random_text(std::mt19937& random) {
  constexpr std::array<std::string_view, 18> kFragments = {
      "a",  " ",  " a", "\r\n", "\t",     "é",      "e\u0301", "中",   "😀",
      "'s", "42", "Ġ",  "<s",   "\u180E", "\uFEFF", "<0x41>",  "café", {"\0", 1}};
  std::string text;
  for (auto count = random() % 40; count > 0; --count) {
    text += kFragments[random() % kFragments.size()];
  }
  return text;
}

void expect_error(const std::function<void()>& action, std::string_view expected) {
  try {
    action();
    ADD_FAILURE() << "no error, where one should say: " << expected;
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(expected), std::string_view::npos)
        << error.what() << "\nshould say: " << expected;
  }
}

void expect_refused(std::string_view json, std::string_view expected) {
  expect_error([&] { load_json(json); }, fmt::format("tokenizer.json{}", expected));
}

TEST(Merges, GoByRankAndThenFromTheLeft) {
  const Tokenizer tokenizer = letters();
  EXPECT_EQ(tokenizer.encode("abc"), (Ids{0, 4}));
  EXPECT_EQ(tokenizer.encode("aab"), (Ids{0, 5}));
  EXPECT_EQ(tokenizer.encode("aaa"), (Ids{6, 0}));
  EXPECT_EQ(tokenizer.encode(""), Ids{});
}

TEST(Merges, MayBeSpelledAsStrings) {
  const Tokenizer tokenizer =
      load_json(letters_json("", R"("merges": ["#version: 0.2", "a b", "b c", "ab c"])"));
  EXPECT_EQ(tokenizer.encode("abcbc"), (Ids{7, 4}));
}

TEST(Merges, AreSkippedForAWholeWordIfTheFileAsks) {
  const Tokenizer tokenizer = letters_with_model(R"("ignore_merges": true)");
  EXPECT_EQ(tokenizer.encode("abc"), Ids{7});
  EXPECT_EQ(tokenizer.encode("abcc"), (Ids{0, 4, 2}));
}

TEST(UnknownCharacters, FollowTheModel) {
  EXPECT_EQ(letters().encode("c中xc"), (Ids{2, 2}));
  EXPECT_EQ(letters().encode("x"), Ids{});
  EXPECT_EQ(letters_with_model(R"("unk_token": "?")").encode("c中xc"), (Ids{2, 8, 8, 2}));
  EXPECT_EQ(letters_with_model(R"("unk_token": "?", "fuse_unk": true)").encode("中xcx"),
            (Ids{8, 2, 8}));
  const Tokenizer lacking = letters_with_model(R"("unk_token": "<unk>")");
  EXPECT_EQ(lacking.encode("c"), Ids{2});
  expect_error([&] { return lacking.encode("x"); }, R"(model.unk_token is "<unk>")");
}

TEST(AddedTokens, MatchLeftmostThenLongest) {
  const Tokenizer tokenizer = letters(R"("added_tokens": [
    {"content": "<a", "special": true}, {"content": "<a>", "special": true},
    {"content": "a>b>", "special": true}, {"content": "?"}],)");
  EXPECT_EQ(tokenizer.encode("<a>b><aa?"), (Ids{10, 1, 9, 0, 8}));
  EXPECT_EQ(tokenizer.find("<a>"), 10);
  EXPECT_EQ(tokenizer.find("bc"), 4);
  EXPECT_EQ(tokenizer.find("<"), std::nullopt);
  EXPECT_TRUE(tokenizer.is_special(10));
  EXPECT_FALSE(tokenizer.is_special(8));
}

TEST(AddedTokens, HonourTheirFlags) {
  const Tokenizer tokenizer = letters(R"("normalizer": {"type": "NFC"}, "added_tokens": [
    {"content": "L", "lstrip": true}, {"content": "R", "rstrip": true},
    {"content": "cc", "single_word": true}, {"content": "é", "normalized": true},
    {"content": "á", "normalized": false}],)");
  EXPECT_EQ(tokenizer.encode("a \u3000 L a"), (Ids{0, 9, 3, 0}));
  EXPECT_EQ(tokenizer.encode("a R \n a"), (Ids{0, 3, 10, 0}));
  EXPECT_EQ(tokenizer.encode("cc acc cc_"), (Ids{11, 3, 0, 2, 2, 3, 2, 2}));
  EXPECT_EQ(tokenizer.encode("e\u0301a\u0301á"), (Ids{12, 13}));
}

TEST(ByteLevel, MergesWithinWordsOnly) {
  const Tokenizer tokenizer = byte_level();
  EXPECT_EQ(tokenizer.encode("a   a é<s>"), (Ids{'a', 257, 256, ' ', 258, 260}));
  EXPECT_EQ(tokenizer.bytes_of(0xC3), "\xC3");
  EXPECT_EQ(tokenizer.bytes_of(261), "café");
  EXPECT_EQ(tokenizer.bytes_of(262), "");
  EXPECT_EQ(tokenizer.bytes_of(-1), "");
  EXPECT_FALSE(tokenizer.strips_leading_space());
}

TEST(SentencePiece, OnlyTheOlderFormPutsASpaceAfterSpecialTokens) {
  EXPECT_EQ(sentence_piece(kOlderSpaces).encode("a<s>aé"), (Ids{258, 259, 258, 0xC3, 0xA9}));
  EXPECT_EQ(sentence_piece(kNewerSpaces).encode("a<s>aé"), (Ids{258, 259, 257, 0xC3, 0xA9}));
  EXPECT_EQ(sentence_piece(kNewerSpaces).encode("<s>a"), (Ids{259, 257}));
}

TEST(PostProcessor, WrapsTheTextOnRequest) {
  const Tokenizer tokenizer = sentence_piece(kOlderSpaces);
  EXPECT_EQ(tokenizer.encode("a", true), (Ids{259, 258, 260}));
  EXPECT_EQ(tokenizer.encode("", true), (Ids{259, 260}));
  EXPECT_EQ(byte_level().encode("a", true), Ids{'a'});
}

TEST(Decoder, MayBeMetaspaceOrAbsent) {
  EXPECT_EQ(letters().decode(Ids{5, 2}), "ab c");
  EXPECT_EQ(letters(R"("decoder": {"type": "Metaspace", "replacement": "a"},)").decode(Ids{5, 5}),
            "b b");
}

TEST(RoundTrip, HoldsForRandomTextOnSeveralThreads) {
  for (const Tokenizer& tokenizer :
       {byte_level(), sentence_piece(kOlderSpaces), Tokenizer::of_bytes()}) {
    const auto check = [&tokenizer](unsigned seed) {
      std::mt19937 random(seed);
      for (int trial = 0; trial < 1000; ++trial) {
        const std::string text = random_text(random);
        ASSERT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
      }
    };
    auto other = std::async(std::launch::async, check, 1);
    check(2);
    other.get();
  }
}

TEST(RoundTrip, HoldsForLongRuns) {
  const Tokenizer tokenizer = byte_level();
  for (const char character : {' ', '\n', 'a', '7', '!'}) {
    const std::string text(1'000'000, character);
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text)) == text) << character;
  }
}

TEST(OfBytes, GivesEachByteItsOwnValue) {
  EXPECT_EQ(Tokenizer::of_bytes().encode("a é\n", true), (Ids{'a', ' ', 0xC3, 0xA9, '\n'}));
}

TEST(Text, MustBeUtf8) {
  const Tokenizer tokenizer = letters();
  // Stray, cut short, overlong, a surrogate, and past U+10FFFF.
  for (const char* bad : {"\x80", "\xE4\xB8", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    expect_error([&] { return tokenizer.encode(std::string("é") + bad); }, "at offset 2");
  }
}

TEST(Regex, MayRepeatAGroupOverALongRun) {
  const Ids ids = letters(split_on("(?:a|bc)+")).encode(std::string(200'000, 'a'));
  EXPECT_TRUE(ids == Ids(100'000, 6));
}

TEST(Regex, ThatBacktracksWithoutEndIsAnError) {
  const Tokenizer tokenizer = letters(split_on("(?:a|aa)+[bc]"));
  expect_error([&] { return tokenizer.encode(std::string(100, 'a')); },
               "pre_tokenizer.pattern.Regex cannot be matched");
}

TEST(Regex, IsRefusedWhereTheDialectsDiffer) {
  for (const char* regex : {"\\h", "\\w", "\\b", "\\p{Han}", "\\p{", "\\xE9", "[a[b]]", "[a&&b]",
                            "a{,2}", "a{1,2}+", "(?m:.)", "(*ACCEPT)"}) {
    expect_refused(letters_json(split_on(regex)), ": pre_tokenizer.pattern.Regex uses ");
  }
  for (const char* regex : {"(a", "a\\", "[a"}) {
    expect_refused(letters_json(split_on(regex)), ": pre_tokenizer.pattern.Regex is not a valid");
  }
}

TEST(File, MayHaveAByteOrderMarkAndSavedPadding) {
  const std::string json = letters_json(R"("truncation": {"max_length": 1}, "padding": {},)");
  EXPECT_EQ(load_json("\uFEFF" + json + "\r\n").encode("abc"), (Ids{0, 4}));
}

TEST(File, WithAnUnsupportedSettingNamesIt) {
  for (const char* part : {"normalizer", "pre_tokenizer", "post_processor", "decoder"}) {
    expect_refused(letters_json(fmt::format(R"("{}": {{"type": "Bert"}},)", part)),
                   fmt::format(R"(: {}.type is "Bert", which is not supported)", part));
  }
  expect_refused(R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})",
                 R"(: model.type is "Unigram")");
  expect_refused(letters_json("", R"("dropout": 0.1)"), ": model.dropout is 0.1");
  expect_refused(letters_json("", R"("end_of_word_suffix": "</w>")"), ": model.end_of_word_suffix");
  expect_refused(letters_json(R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": 2, "stop": 0}]},)"),
                 ": decoder.decoders[1] is {");
  expect_refused(letters_json(R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"},
                    {"type": "ByteFallback"}]},)"),
                 ": decoder.decoders[1].type is ByteFallback");
}

TEST(File, ThatIsDamagedNamesTheFault) {
  expect_error([] { Tokenizer::load("no-such-folder"); }, "no-such-folder/tokenizer.json");
  expect_refused("", " is not valid JSON");
  expect_refused(letters_json().substr(0, 70), " is not valid JSON");
  expect_refused(std::string(100'000, '['), " nests more than");
  expect_refused("[]", " must be an object");
  expect_refused("{}", ": model is missing");
  expect_refused(R"({"model": {"merges": []}})", ": model.vocab must be");
  expect_refused(letters_json("", R"("dropout": null)"), ": model.merges is missing");
  for (const char* id : {"-1", "1.5", "4000000000", "\"1\"", "[1]"}) {
    expect_refused(fmt::format(R"({{"model": {{"vocab": {{"a": {}}}}}}})", id),
                   R"(: model.vocab["a"] must be an id)");
  }
  for (const char* merge : {R"("ab")", R"("a b c")", R"(["a"])", R"(["a", 1])", "[[]]", "{}"}) {
    expect_refused(letters_json("", fmt::format(R"("merges": ["a b", {}])", merge)),
                   ": model.merges[1] must be a pair");
  }
  expect_refused(letters_json("", R"("merges": ["c a"])"), R"(: model.merges[0] needs "ca")");
  expect_refused(letters_json(R"("added_tokens": [{"content": "x", "lstrip": 1}],)"),
                 ": added_tokens[0].lstrip must be true or false");
}

}  // namespace
}  // namespace moerun
