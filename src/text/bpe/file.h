#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_field.h"
#include "base/numeric.h"

namespace moerun::bpe {

// The members of a {"type": "Sequence", key: [...]}, at any depth. Null has no steps, and any other
// value is its own only step.
std::vector<Field> steps_of(const Field& field, std::string_view key);

TokenId read_id(const Field& field);

// The two long tables of a tokenizer.json, which are too slow to hold as JSON values.
struct Tables {
  std::vector<std::pair<std::string, TokenId>> vocab;

  // Each merge is two tokens: `merge_text` holds them all end to end.
  struct MergeLengths {
    std::size_t left;
    std::size_t right;
  };
  std::vector<MergeLengths> merges;
  std::string merge_text;
};

// A parsed tokenizer.json. In `root()`, model.vocab and model.merges are empty: see `tables`.
class File {
 public:
  File(std::string_view text, std::string name);

  [[nodiscard]] Field root() const { return Field(*document_, "", name_); }

  Tables tables;
  // Whether added tokens are plain text in the vocabulary too, and not spelled as the rest of it.
  bool spells_added_as_text = false;

 private:
  std::shared_ptr<Json> document_;
  std::string name_;
};

}  // namespace moerun::bpe
