#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/bpe/file.h"
#include "text/bpe/piece.h"

namespace moerun::bpe {

// The settings of a {"type": "Metaspace"} step, which pre-tokenizers and decoders share.
struct Metaspace {
  enum class Prepend { kAlways, kFirst, kNever };

  explicit Metaspace(const Field& step);

  std::string replacement;  // One character, which stands for a space.
  Prepend prepend = Prepend::kAlways;
};

// Cuts normalized text into the words that merges never cross.
class PreTokenizer {
 public:
  using Stage = std::function<void(Piece, const PieceSink&)>;

  explicit PreTokenizer(const Field& field);

  // Passes on the words in order, none of them empty, in the vocabulary's spelling.
  void split(Piece piece, const PieceSink& on_word) const { run_from(0, piece, on_word); }

 private:
  void run_from(std::size_t stage, Piece piece, const PieceSink& on_word) const;

  std::vector<Stage> stages_;
};

}  // namespace moerun::bpe
