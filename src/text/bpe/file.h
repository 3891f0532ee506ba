#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numeric.h"

namespace moerun::bpe {

// A value in a tokenizer.json, which knows its place there. Reading it as the wrong type throws an
// Error that names the file and the field. Valid for as long as its File. Unlike a request's
// Json, its objects are sorted maps, so that one of any size is read in about linear time.
class Field {
 public:
  Field(const nlohmann::json* value, std::string file, std::string path);

  // A missing member is null.
  [[nodiscard]] Field operator[](const std::string& key) const;
  [[nodiscard]] std::vector<Field> items() const;

  // The members of a {"type": "Sequence", key: [...]}, at any depth. Null has no steps, and any
  // other value is its own only step.
  [[nodiscard]] std::vector<Field> steps(const std::string& key) const;

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool flag_or(bool if_null) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] TokenId id() const;

  // Such as "model/tokenizer.json: decoder.type", to start a message with.
  [[nodiscard]] std::string place() const;
  [[noreturn]] void reject(std::string_view problem) const;
  [[noreturn]] void unsupported() const;

 private:
  void require(bool holds, std::string_view kind) const;

  const nlohmann::json* value_;
  std::string file_;
  std::string path_;
};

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

  [[nodiscard]] Field root() const { return {document_.get(), name_, ""}; }

  Tables tables;

 private:
  std::shared_ptr<nlohmann::json> document_;
  std::string name_;
};

}  // namespace moerun::bpe
