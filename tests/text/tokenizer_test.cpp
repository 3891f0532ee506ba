#include "text/tokenizer.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <functional>

#include "base/error.h"
#include "text/small_tokenizers.h"

namespace moerun {
namespace {

using Ids = std::vector<TokenId>;

Tokenizer load_json(std::string_view json) {
  return Tokenizer::of_json(json, "tokenizer.json");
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

// Each Replace or ByteLevel doubles the text.
TEST(File, MayNotPileUpStepsWithoutBound) {
  const auto sequence = [](const char* part, const char* key, const char* step, int count) {
    return letters_json(fmt::format(R"("{}": {{"type": "Sequence", "{}": [{}]}},)", part, key,
                                    fmt::join(std::vector(count, step), ",")));
  };
  const char* replace = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";
  expect_error(
      [&] { return load_json(sequence("normalizer", "normalizers", replace, 30)).encode("a"); },
      "normalizer makes a text more than 64 times as long");
  expect_refused(sequence("decoder", "decoders", replace, 30),
                 ": decoder makes a text more than 64");
  expect_refused(sequence("pre_tokenizer", "pretokenizers", R"({"type": "ByteLevel"})", 4),
                 ": pre_tokenizer has too many steps");
  expect_refused(sequence("pre_tokenizer", "pretokenizers", R"({"type": "Digits"})", 101),
                 ": pre_tokenizer has too many steps");
  expect_refused(letters_json(R"("decoder": {"type": "Replace", "content": ")" +
                              std::string(65, 'a') + "\"},"),
                 ": decoder.content is longer than 64 bytes");
}

TEST(File, ThatIsDamagedNamesTheFault) {
  expect_error([] { Tokenizer::load("no-such-folder"); }, "no-such-folder/tokenizer.json");
  expect_refused("", " is not valid JSON");
  expect_refused(letters_json().substr(0, 70), " is not valid JSON");
  expect_refused(std::string(100'000, '['), " nests more than 64 levels");
  expect_refused("[]", " is [], but it must be an object");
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
                 ": added_tokens[0].lstrip is 1, but it must be true or false");
}

}  // namespace
}  // namespace moerun
