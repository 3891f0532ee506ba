#include "text/tokenizer.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "base/lfs_pointer.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/decoder.h"
#include "text/bpe/file.h"
#include "text/bpe/gguf_vocabulary.h"
#include "text/bpe/merger.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/post_processor.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/bpe/stretch_cache.h"
#include "text/bpe/unicode.h"
#include "text/marks.h"
#include "text/utf8.h"

namespace moerun {
namespace {

std::string without_marks(std::string_view text) {
  std::string plain;
  for (std::size_t mark = text.find(kMark); mark != text.npos; mark = text.find(kMark)) {
    plain += text.substr(0, mark);
    text.remove_prefix(mark + kMark.size());
    if (text.starts_with(kKeepMark)) {
      plain += kMark;
      text.remove_prefix(kKeepMark.size());
    }
  }
  return plain += text;
}

// For each stretch of text between added tokens, the number of tokens before it, by its offset.
using Stretches = std::map<std::size_t, std::size_t>;

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(bpe::File file)
      : merger(file.root()["model"].required(), std::move(file.tables)),
        added_tokens(bpe::read_added_tokens(file.root()["added_tokens"], merger)),
        normalizer(bpe::read_normalizer(file.root()["normalizer"])),
        pre_tokenizer(file.root()["pre_tokenizer"]),
        post_processor(file.root()["post_processor"]),
        decoder(file.root()["decoder"]) {
    for (const auto& [token, id] : merger.vocab()) {
      set_bytes(id, decoder.bytes_of(token));
    }
    for (const auto& [content, token] : added_tokens) {
      const std::string spelling = token.normalized ? normalizer.apply(content) : content;
      (token.normalized ? normalized_tokens : raw_tokens).add(spelling, token);
      if (file.spells_added_as_text || !merger.find(content)) {
        set_bytes(token.id, decoder.bytes_of_added(spelling));
      }
      if (token.special) {
        special_ids.insert(token.id);
        special_tokens.add(content, token);
      }
    }
  }

  void set_bytes(std::size_t id, std::string bytes) {
    if (id >= token_bytes.size()) {
      token_bytes.resize(id + 1);
    }
    token_bytes[id] = std::move(bytes);
  }

  // Appends the tokens of a text that lies between raw added tokens.
  void encode_stretch(bpe::Piece stretch, bool is_escaped, std::vector<TokenId>& ids) const {
    bpe::Merger::Scratch scratch;
    const bpe::PieceSink encode_word = [&](bpe::Piece word) {
      merger.encode(word.text, scratch, ids);
    };
    const bpe::PieceSink encode_normalized = [&](bpe::Piece piece) {
      if (is_escaped) {
        pre_tokenizer.split({without_marks(piece.text), piece.starts_input}, encode_word);
      } else {
        pre_tokenizer.split(piece, encode_word);
      }
    };
    const std::string normalized = normalizer.apply(stretch.text);
    normalized_tokens.split({normalized, stretch.starts_input}, ids, encode_normalized);
  }

  std::vector<TokenId> encode_escaped(bpe::Piece text, Stretches& stretches) const {
    std::vector<TokenId> ids;
    raw_tokens.split(text, ids, [&](bpe::Piece stretch) {
      const std::size_t before = ids.size();
      stretches.emplace(stretch.text.data() - text.text.data(), before);
      std::string key = stretch.starts_input ? "^" : " ";
      key += stretch.text;
      if (!cache.find(key, ids)) {
        encode_stretch(stretch, /*is_escaped=*/true, ids);
        cache.add(std::move(key), std::span(ids).subspan(before));
      }
    });
    return ids;
  }

  bpe::Merger merger;
  bpe::AddedTokens added_tokens;
  bpe::Rewrites normalizer;
  bpe::PreTokenizer pre_tokenizer;
  bpe::PostProcessor post_processor;
  bpe::Decoder decoder;
  bpe::TokenFinder raw_tokens;
  bpe::TokenFinder normalized_tokens;
  bpe::TokenFinder special_tokens;
  std::vector<std::string> token_bytes;  // By id.
  std::unordered_set<TokenId> special_ids;
  mutable bpe::StretchCache cache;
};

Tokenizer Tokenizer::load(const Checkpoint& checkpoint) {
  if (const gguf::File* file = checkpoint.gguf()) {
    return Tokenizer(std::make_shared<const Parts>(bpe::read_gguf_vocabulary(*file)));
  }
  const std::filesystem::path path = checkpoint.place_of("tokenizer.json");
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    fail(
        "{} is missing: download it. If the model has only tokenizer.model or vocab.json, "
        "load it with transformers' AutoTokenizer, whose save_pretrained writes this file",
        path.string());
  }
  const std::string json = read_file(path);
  refuse_lfs_pointer(json, path.string());
  return of_json(json, path.string());
}

Tokenizer Tokenizer::of_json(std::string_view json, std::string name) {
  return Tokenizer(std::make_shared<const Parts>(bpe::File(json, std::move(name))));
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
  require_utf8(text);
  std::vector<TokenId> ids;
  parts_->raw_tokens.split({.text = text, .starts_input = true}, ids, [&](bpe::Piece stretch) {
    parts_->encode_stretch(stretch, /*is_escaped=*/false, ids);
  });
  if (add_special) {
    const auto& [before, after] = parts_->post_processor;
    ids.insert(ids.begin(), before.begin(), before.end());
    ids.insert(ids.end(), after.begin(), after.end());
  }
  return ids;
}

std::string Tokenizer::escape(std::string_view text) const {
  require_utf8(text);
  std::string escaped;
  std::size_t copied = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    const bool is_mark = rest.starts_with(kMark);
    if (is_mark || special_length(rest) > 0) {
      const std::size_t end = at + first_character(rest).size();
      escaped.append(text, copied, end - copied).append(is_mark ? kKeepMark : kMark);
      copied = end;
    }
  }
  return escaped.append(text, copied);
}

std::vector<TokenId> Tokenizer::encode_prompt(std::string_view text,
                                              std::span<std::size_t> offsets) const {
  require_utf8(text);
  const bpe::Piece whole{.text = text, .starts_input = true};
  Stretches stretches{{0, 0}};
  std::vector<TokenId> ids = parts_->encode_escaped(whole, stretches);
  // Encoding may change a text's length, so a part of it is measured by its tokens' bytes.
  const auto decoded_size = [&](bpe::Piece part) {
    Stretches ignored;
    std::size_t size = 0;
    for (const TokenId token : parts_->encode_escaped(part, ignored)) {
      size += bytes_of(token).size();
    }
    return size;
  };
  std::size_t measured = 0;  // The offset that the next two are for.
  std::size_t tokens = 0;
  std::size_t spare_bytes = 0;
  for (std::size_t& offset : offsets) {
    const auto [start, before] = *std::prev(stretches.upper_bound(offset));
    if (start >= measured) {
      tokens = before;
      spare_bytes = decoded_size(whole.narrowed_to(text.substr(start, offset - start)));
    } else {  // The letter takes any space that is put before a stretch.
      const std::string part = "a" + std::string(text.substr(measured, offset - measured));
      const std::size_t size = decoded_size({part, false});
      spare_bytes += size - std::min(size, decoded_size({"a", false}));
    }
    for (; tokens < ids.size() && spare_bytes > 0 && bytes_of(ids[tokens]).size() <= spare_bytes;
         ++tokens) {
      spare_bytes -= bytes_of(ids[tokens]).size();
    }
    measured = std::exchange(offset, tokens);
  }
  return ids;
}

std::string_view Tokenizer::bytes_of(TokenId token) const {
  if (token < 0 || token >= std::ssize(parts_->token_bytes)) {
    return {};
  }
  return parts_->token_bytes[token];
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
  std::string text;
  for (const TokenId token : tokens) {
    text += bytes_of(token);
  }
  return strips_leading_space() && text.starts_with(' ') ? text.substr(1) : text;
}

bool Tokenizer::strips_leading_space() const {
  return parts_->decoder.strips_leading_space();
}

bool Tokenizer::is_special(TokenId token) const {
  return parts_->special_ids.contains(token);
}

std::size_t Tokenizer::special_length(std::string_view text) const {
  return text.empty() ? 0 : parts_->special_tokens.length_at_start_of(text);
}

bool Tokenizer::is_added(std::string_view token_text) const {
  return parts_->added_tokens.contains(token_text);
}

std::optional<TokenId> Tokenizer::find(std::string_view token_text) const {
  const auto added = parts_->added_tokens.find(token_text);
  return added != parts_->added_tokens.end() ? added->second.id : parts_->merger.find(token_text);
}

}  // namespace moerun
