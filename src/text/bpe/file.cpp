#include "text/bpe/file.h"

#include <cstdint>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/files.h"

namespace moerun::bpe {
namespace {

// Tables are indexed by id, so a damaged id must not size them. Real ones stay under 300,000.
constexpr std::uint64_t kIdLimit = 1U << 22U;
constexpr std::size_t kMaxDepth = 64;
// Of an object other than the vocabulary, since look-ups are linear.
constexpr std::size_t kMaxMembers = 1024;

// Receives nlohmann's SAX events. Builds the document, but diverts the long tables.
class Reader {
 public:
  Reader(const std::string& name, Json& document, Tables& tables)
      : name_(name), document_(document), tables_(tables) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool binary(Json::binary_t& value) { return add(value); }

  bool number_unsigned(std::uint64_t value) {
    if (place_ != Place::kVocab || value >= kIdLimit) {
      return add(value);
    }
    tables_.vocab.emplace_back(key_, static_cast<TokenId>(value));
    return true;
  }

  bool string(std::string& value) {
    if (place_ == Place::kMergePair) {
      pair_lengths_.push_back(value.size());
      tables_.merge_text += value;
    } else if (place_ == Place::kMerges) {
      add_spaced_merge(value);
    } else {
      add(value);
    }
    return true;
  }

  bool key(std::string& value) {
    key_ = value;
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    open(Json::object(), "vocab", Place::kVocab);
    return true;
  }

  bool start_array(std::size_t /*size*/) {
    if (place_ == Place::kMerges) {
      place_ = Place::kMergePair;
      pair_lengths_.clear();
    } else {
      open(Json::array(), "merges", Place::kMerges);
    }
    return true;
  }

  bool end_object() {
    open_.pop_back();
    place_ = Place::kDocument;
    return true;
  }

  bool end_array() {
    if (place_ != Place::kMergePair) {
      return end_object();
    }
    if (pair_lengths_.size() != 2) {
      reject_merge();
    }
    tables_.merges.push_back({pair_lengths_[0], pair_lengths_[1]});
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    fail("{} is not valid JSON: {}. If its download was cut, download it again", name_,
         error.what());
  }

 private:
  enum class Place { kDocument, kVocab, kMerges, kMergePair };

  Json& insert(Json value) {
    if (place_ == Place::kVocab) {
      fail("{}: model.vocab[\"{}\"] must be an id below {}", name_, key_, kIdLimit);
    }
    if (place_ != Place::kDocument) {
      reject_merge();
    }
    if (open_.empty()) {
      return document_ = std::move(value);
    }
    Json& parent = *open_.back();
    if (parent.is_object() && parent.size() == kMaxMembers) {
      fail("{} has more than {} members in one object", name_, kMaxMembers);
    }
    return (parent.is_array() ? parent.emplace_back() : parent[key_]) = std::move(value);
  }

  bool add(Json value) {
    insert(std::move(value));
    return true;
  }

  // Enters an object or a list, which is the table `table` if it is the model's `table_key`.
  void open(Json container, std::string_view table_key, Place table) {
    if (open_.size() == kMaxDepth) {
      fail("{} nests more than {} levels deep", name_, kMaxDepth);
    }
    open_.push_back(&insert(std::move(container)));
    if (open_.size() == 2) {
      in_model_ = key_ == "model";
    } else if (open_.size() == 3 && in_model_ && key_ == table_key) {
      place_ = table;
    }
  }

  // Older files spell a merge as one string, "left right", and may keep merges.txt's first line.
  void add_spaced_merge(std::string_view merge) {
    if (merge.starts_with("#version")) {
      return;
    }
    const std::size_t space = merge.find(' ');
    if (space == std::string_view::npos || space != merge.rfind(' ')) {
      reject_merge();
    }
    tables_.merge_text.append(merge.substr(0, space)).append(merge.substr(space + 1));
    tables_.merges.push_back({space, merge.size() - space - 1});
  }

  [[noreturn]] void reject_merge() const {
    fail("{}: model.merges[{}] must be a pair of tokens", name_, tables_.merges.size());
  }

  const std::string& name_;
  Json& document_;
  Tables& tables_;
  std::vector<Json*> open_;
  std::string key_;
  std::vector<std::size_t> pair_lengths_;
  Place place_ = Place::kDocument;
  bool in_model_ = false;
};

}  // namespace

File::File(std::string_view text, std::string name)
    : document_(std::make_shared<Json>()), name_(std::move(name)) {
  refuse_wide_json(text, name_);
  Reader reader(name_, *document_, tables);
  Json::sax_parse(text, &reader);
}

std::vector<Field> steps_of(const Field& field, std::string_view key) {
  if (!field) {
    return {};
  }
  if (field["type"].text() != "Sequence") {
    return {field};
  }
  std::vector<Field> steps;
  for (const Field& item : field[key].required().items()) {
    const std::vector<Field> inner = steps_of(item, key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

TokenId read_id(const Field& field) {
  return field.integer(0, static_cast<int>(kIdLimit) - 1);
}

}  // namespace moerun::bpe
