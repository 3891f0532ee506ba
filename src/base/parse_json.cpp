#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/files.h"
#include "base/json_limits.h"

namespace moerun {
namespace {

// The library's own builder has no limits, and searches an ordered object for each new key, which
// takes seconds for the index of a large model.
class Builder final : public Json::json_sax_t {
 public:
  Builder(std::string_view source, const JsonLimits& limits) : source_(source), limits_(limits) {}

  Json result() && { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(Json::binary_t& value) override { return add(value); }
  bool start_array(std::size_t /*size*/) override { return open(); }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }

  bool key(std::string& name) override {
    if (open_.back().keys.size() == limits_.members) {
      fail("{} has more than {} members in one object", source_, limits_.members);
    }
    open_.back().keys.push_back(name);
    return true;
  }

  // As in Python, a repeated key keeps its first place and takes its last value.
  bool end_object() override {
    Container closed = close();
    Json object = Json::object();
    Json::object_t::Container& members = object.get_ref<Json::object_t&>();
    members.reserve(closed.keys.size());
    std::unordered_map<std::string_view, std::size_t> places(closed.keys.size());
    for (std::size_t i = 0; i < closed.keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(closed.keys[i], members.size());
      if (is_new) {
        members.emplace_back(closed.keys[i], nullptr);
      }
      members[place->second].second = std::move(closed.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The library's message starts with its own code, and ends with any amount of the text.
    std::string_view why = error.what();
    why = why.substr(why.find(']') + 1, /*n=*/200);
    fail("{} is not valid JSON:{}", source_, why.substr(0, why.find("; last read")));
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // None in a list.
    Json::array_t values;
  };

  bool add(Json value) {
    if (++value_count_ > limits_.values) {
      fail("{} has more than {} JSON values", source_, limits_.values);
    }
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > limits_.depth) {
      fail("{} nests more than {} levels deep", source_, limits_.depth);
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container innermost = std::move(open_.back());
    open_.pop_back();
    return innermost;
  }

  std::string_view source_;
  JsonLimits limits_;
  std::vector<Container> open_ = std::vector<Container>(1);  // The first holds the result.
  std::size_t value_count_ = 0;
};

}  // namespace

// JSON starts with ASCII, which those encodings pad with zeros, after any byte order mark.
void refuse_wide_json(std::string_view text, std::string_view source) {
  const bool marked = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
  if (marked || (text.size() > 1 && (text[0] == '\0') != (text[1] == '\0'))) {
    fail("{} must be UTF-8, but it looks like UTF-16 or UTF-32", source);
  }
}

Json parse_json(std::string_view text, std::string_view source, const JsonLimits& limits) {
  if (text.size() > kMaxJsonBytes) {
    fail("{} is longer than {} MB", source, kMaxJsonBytes / 1'000'000);
  }
  refuse_wide_json(text, source);
  Builder builder(source, limits);
  Json::sax_parse(text, &builder);
  return std::move(builder).result();
}

}  // namespace moerun
