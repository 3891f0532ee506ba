#include "text/tokenizer.h"

#include <unordered_set>

#include "base/files.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/decoder.h"
#include "text/bpe/file.h"
#include "text/bpe/merger.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/post_processor.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/bpe/unicode.h"

namespace moerun {

struct Tokenizer::Parts {
  explicit Parts(bpe::File file)
      : merger(file.root()["model"], std::move(file.tables)),
        added_tokens(bpe::read_added_tokens(file.root()["added_tokens"], merger)),
        normalizer(file.root()["normalizer"]),
        pre_tokenizer(file.root()["pre_tokenizer"]),
        post_processor(file.root()["post_processor"]),
        decoder(file.root()["decoder"]) {
    for (const auto& [token, id] : merger.vocab()) {
      set_bytes(id, decoder.bytes_of(token));
    }
    for (const auto& [content, token] : added_tokens) {
      const std::string spelling = token.normalized ? normalizer.apply(content) : content;
      (token.normalized ? normalized_tokens : raw_tokens).add(spelling, token);
      if (!merger.find(content)) {
        set_bytes(token.id, decoder.bytes_of_added(spelling));
      }
      if (token.special) {
        special_ids.insert(token.id);
      }
    }
  }

  void set_bytes(std::size_t id, std::string bytes) {
    if (id >= token_bytes.size()) {
      token_bytes.resize(id + 1);
    }
    token_bytes[id] = std::move(bytes);
  }

  bpe::Merger merger;
  bpe::AddedTokens added_tokens;
  bpe::Normalizer normalizer;
  bpe::PreTokenizer pre_tokenizer;
  bpe::PostProcessor post_processor;
  bpe::Decoder decoder;
  bpe::TokenFinder raw_tokens;
  bpe::TokenFinder normalized_tokens;
  std::vector<std::string> token_bytes;  // By id.
  std::unordered_set<TokenId> special_ids;
};

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  bpe::File file(read_file(path), path.string());
  return Tokenizer(std::make_shared<const Parts>(std::move(file)));
}

Tokenizer Tokenizer::of_bytes() {
  bpe::File file(R"({
    "model": {"merges": []},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
    "decoder": {"type": "ByteLevel"}})",
                 "the byte tokenizer");
  for (TokenId byte = 0; byte < 256; ++byte) {
    file.tables.vocab.emplace_back(bpe::spell_bytes(std::string(1, static_cast<char>(byte))), byte);
  }
  return Tokenizer(std::make_shared<const Parts>(std::move(file)));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special) const {
  bpe::require_utf8(text);
  const Parts& parts = *parts_;
  std::vector<TokenId> ids;
  bpe::Merger::Scratch scratch;
  const bpe::PieceSink encode_word = [&](bpe::Piece word) {
    parts.merger.encode(word.text, scratch, ids);
  };
  const bpe::PieceSink encode_normalized = [&](bpe::Piece piece) {
    parts.pre_tokenizer.split(piece, encode_word);
  };
  const bpe::PieceSink encode_raw = [&](bpe::Piece piece) {
    const std::string normalized = parts.normalizer.apply(piece.text);
    parts.normalized_tokens.split({normalized, piece.starts_input}, ids, encode_normalized);
  };
  parts.raw_tokens.split({.text = text, .starts_input = true}, ids, encode_raw);
  if (add_special) {
    const auto& [before, after] = parts.post_processor;
    ids.insert(ids.begin(), before.begin(), before.end());
    ids.insert(ids.end(), after.begin(), after.end());
  }
  return ids;
}

std::string_view Tokenizer::bytes_of(TokenId token) const {
  if (token < 0 || token >= std::ssize(parts_->token_bytes)) {
    return {};
  }
  return parts_->token_bytes[token];
}

bool Tokenizer::strips_leading_space() const {
  return parts_->decoder.strips_leading_space();
}

bool Tokenizer::is_special(TokenId token) const {
  return parts_->special_ids.contains(token);
}

std::optional<TokenId> Tokenizer::find(std::string_view token_text) const {
  const auto added = parts_->added_tokens.find(token_text);
  return added != parts_->added_tokens.end() ? added->second.id : parts_->merger.find(token_text);
}

}  // namespace moerun
