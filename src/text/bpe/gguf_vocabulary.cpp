#include "text/bpe/gguf_vocabulary.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "checkpoint/gguf/documents.h"
#include "text/bpe/flat_map.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

using gguf::TokenType;

// GGUF has only a name for each of these. The patterns are those of the makers' tokenizer.json.
constexpr std::string_view kLlama3 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGpt4o =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekken =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kDigit = R"(\p{N})";

struct Splitting {
  std::string_view pre;
  std::string_view pattern{};
  bool then_as_gpt2 = false;
  bool ignores_merges = false;
  bool is_nfc = false;
  bool usually_adds_bos = false;
};

constexpr std::array kSplittings = {
    Splitting{.pre = "dbrx", .pattern = kLlama3},
    Splitting{.pre = "deepseek-r1-qwen", .pattern = kQwen2, .is_nfc = true},
    Splitting{.pre = "glm4", .pattern = kLlama3, .ignores_merges = true},
    Splitting{.pre = "gpt-2", .then_as_gpt2 = true},
    Splitting{.pre = "gpt-4o", .pattern = kGpt4o, .ignores_merges = true},
    Splitting{.pre = "inkling2", .pattern = kGpt4o, .ignores_merges = true},
    Splitting{.pre = "lfm2", .pattern = kLlama3, .ignores_merges = true, .usually_adds_bos = true},
    Splitting{
        .pre = "llama-bpe", .pattern = kLlama3, .ignores_merges = true, .usually_adds_bos = true},
    Splitting{.pre = "llama4", .pattern = kGpt4o, .ignores_merges = true},
    Splitting{.pre = "minimax-m2", .pattern = kGpt4o},
    Splitting{.pre = "pixtral", .pattern = kTekken, .ignores_merges = true},
    Splitting{.pre = "qwen2", .pattern = kQwen2, .is_nfc = true},
    Splitting{.pre = "qwen35", .pattern = kQwen35, .is_nfc = true},
    Splitting{.pre = "refact", .pattern = kDigit, .then_as_gpt2 = true},
    Splitting{.pre = "smollm", .pattern = kDigit, .then_as_gpt2 = true},
    Splitting{.pre = "starcoder", .pattern = kDigit, .then_as_gpt2 = true},
    Splitting{
        .pre = "tekken", .pattern = kTekken, .ignores_merges = true, .usually_adds_bos = true},
};

constexpr std::string_view kModelKey = "tokenizer.ggml.model";
constexpr std::string_view kPreKey = "tokenizer.ggml.pre";
constexpr std::string_view kMergesKey = "tokenizer.ggml.merges";

const Splitting& find_splitting(const gguf::File& file) {
  auto pre = file.keys().get<std::string>(kPreKey, "");
  const auto architecture = file.keys().get<std::string>("general.architecture", "");
  if (architecture == "gptoss") {
    pre = "gpt-4o";  // Ollama's file names another.
  } else if (pre == "refact" && architecture.starts_with("granite")) {
    pre = "gpt-2";  // The converter cannot tell that Granite 3.1 does not split digits first.
  }
  std::string known;
  for (const Splitting& splitting : kSplittings) {
    if (splitting.pre == pre) {
      return splitting;
    }
    known += fmt::format("{}{}", known.empty() ? "" : ", ", splitting.pre);
  }
  file.keys().reject(kPreKey, "the supported pre-tokenizers are " + known);
}

Json byte_level_settings(const Splitting& splitting) {
  Json steps = Json::array();
  if (!splitting.pattern.empty()) {
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", splitting.pattern}}}, {"behavior", "Isolated"}});
  }
  steps.push_back(
      {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", splitting.then_as_gpt2}});
  return {{"model", {{"ignore_merges", splitting.ignores_merges}}},
          {"normalizer", splitting.is_nfc ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
          {"decoder", {{"type", "ByteLevel"}}}};
}

Json sentence_piece_settings(bool prefixes_space) {
  Json settings = Json::parse(R"({
    "model": {"byte_fallback": true, "fuse_unk": true},
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}]}})");
  if (prefixes_space) {
    settings["normalizer"]["normalizers"].push_back({{"type", "Prepend"}, {"prepend", "▁"}});
    settings["decoder"]["decoders"].push_back(
        {{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return settings;
}

void add_merge(Tables& tables, std::string_view left, std::string_view right) {
  tables.merge_text.append(left).append(right);
  tables.merges.push_back({left.size(), right.size()});
}

void add_listed_merges(const gguf::File& file, Tables& tables) {
  for (const std::string_view merge : file.metadata.strings(kMergesKey)) {
    const std::size_t space = merge.find(' ', 1);
    if (space == merge.npos) {
      file.keys().reject(kMergesKey, fmt::format("item {} is no pair", tables.merges.size()));
    }
    add_merge(tables, merge.substr(0, space), merge.substr(space + 1));
  }
}

// SentencePiece joins the pair whose token scores highest. So every way to cut a token in two
// others is a merge, ranked by that token's score.
void add_merges_by_score(const gguf::File& file, const gguf::Tokens& tokens, Tables& tables) {
  constexpr std::size_t kLongestPiece = 128;  // Bytes. SentencePiece's have 16 characters.
  constexpr std::string_view kScores = "tokenizer.ggml.scores";
  std::vector<double> scores = file.metadata.numbers(kScores);
  scores.resize(tokens.texts.size());
  FlatMap<std::string_view, TokenId> pieces(tokens.texts.size());
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < std::ssize(tokens.texts); ++id) {
    if (tokens.types[id] == TokenType::normal && tokens.texts[id].size() <= kLongestPiece) {
      pieces.assign(tokens.texts[id], id);
      ids.push_back(id);
    }
  }
  std::ranges::stable_sort(ids, {}, [&](TokenId id) { return -scores[id]; });
  for (const TokenId id : ids) {
    const std::string_view text = tokens.texts[id];
    std::vector<std::pair<TokenId, TokenId>> pairs;
    for (std::size_t cut = 1; cut < text.size(); ++cut) {
      const TokenId* const left = pieces.find(text.substr(0, cut));
      if (const TokenId* right = left == nullptr ? nullptr : pieces.find(text.substr(cut))) {
        pairs.emplace_back(*left, *right);
      }
    }
    std::ranges::sort(pairs);
    for (const auto& [left, right] : pairs) {
      add_merge(tables, tokens.texts[left], tokens.texts[right]);
    }
    if (std::ssize(tables.merge_text) > gguf::kMaxHeaderBytes) {
      file.keys().reject(kScores, "its tokens join in too many ways");
    }
  }
}

Json added_tokens(const gguf::File& file, const gguf::Tokens& tokens) {
  constexpr std::size_t kMaxAddedBytes = 1 << 20;  // Each is a node of a tree.
  const bool is_phi = file.keys().get<std::string>("general.architecture", "").starts_with("phi");
  Json list = Json::array();
  std::size_t bytes = 0;
  for (std::size_t id = 0; id < tokens.texts.size(); ++id) {
    const std::string& text = tokens.texts[id];
    const TokenType type = tokens.types[id];
    if (type != TokenType::special && type != TokenType::unknown && type != TokenType::added) {
      continue;
    }
    bytes += text.size() + 1;
    if (bytes > kMaxAddedBytes) {
      fail("{} has over {} bytes of special and added tokens", file.name(), kMaxAddedBytes);
    }
    // GGUF has no place for this, and Phi's tags alone take the white space after them.
    const bool strips = is_phi && text != "<unk>" && text != "<s>" && text != "<|endoftext|>";
    list.push_back({{"content", text},
                    {"special", type != TokenType::added},
                    {"normalized", false},
                    {"rstrip", strips}});
  }
  return list;
}

Json post_processor(const gguf::File& file, bool usually_adds_bos) {
  const Config& keys = file.keys();
  Json processor = {{"type", "TemplateProcessing"}};
  const auto add = [&](const char* name, bool usually) {
    const std::string id_key = fmt::format("tokenizer.ggml.{}_token_id", name);
    if (keys.get<bool>(fmt::format("tokenizer.ggml.add_{}_token", name), usually) &&
        keys.has(id_key)) {
      processor["single"].push_back({{"SpecialToken", {{"id", name}}}});
      processor["special_tokens"][name]["ids"].push_back(keys.get<int>(id_key));
    }
  };
  add("bos", usually_adds_bos);
  processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return processor;
}

void require_text(const gguf::File& file, const gguf::Tokens& tokens) {
  for (const std::string& text : tokens.texts) {
    if (valid_prefix(text) != text.size()) {
      fail("{}: token {} is not UTF-8", file.name(), &text - tokens.texts.data());
    }
  }
}

}  // namespace

File read_gguf_vocabulary(const gguf::File& file) {
  const Config& keys = file.keys();
  gguf::Tokens tokens(file);
  if (tokens.texts.empty()) {
    fail("{} has no tokenizer, so it runs only in bench, inspect and trace --ids", file.name());
  }
  require_text(file, tokens);
  auto kind = keys.get<std::string>(kModelKey);
  if (keys.get<std::string>("general.architecture", "") == "gemma4") {
    kind = "gemma4";  // Ollama's file says "llama".
  }
  Json settings;
  Tables tables;
  bool usually_adds_bos = true;
  if (kind == "gpt2") {
    const Splitting& splitting = find_splitting(file);
    settings = byte_level_settings(splitting);
    usually_adds_bos = splitting.usually_adds_bos;
    add_listed_merges(file, tables);
  } else if (kind == "llama") {
    settings = sentence_piece_settings(keys.get<bool>("tokenizer.ggml.add_space_prefix", true));
    add_merges_by_score(file, tokens, tables);
  } else if (kind == "gemma4") {
    settings = sentence_piece_settings(false);
    add_listed_merges(file, tables);
  } else {
    keys.reject(kModelKey, "the supported tokenizers are gpt2, llama and gemma4");
  }
  settings["model"]["merges"] = Json::array();
  settings["added_tokens"] = added_tokens(file, tokens);
  settings["post_processor"] = post_processor(file, usually_adds_bos);
  for (TokenId id = 0; id < std::ssize(tokens.texts); ++id) {
    if (tokens.types[id] == TokenType::unknown && kind != "gpt2") {
      settings["model"]["unk_token"] = tokens.texts[id];
    }
    if (tokens.types[id] != TokenType::padding && !tokens.texts[id].empty()) {
      tables.vocab.emplace_back(std::move(tokens.texts[id]), id);
    }
  }
  File vocabulary(settings.dump(), file.name() + ", read as a tokenizer.json");
  vocabulary.tables = std::move(tables);
  vocabulary.spells_added_as_text = true;
  return vocabulary;
}

}  // namespace moerun::bpe
