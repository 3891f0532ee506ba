#include "runner/generation_config.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "base/fail.h"
#include "base/files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

class ConfigFile {
 public:
  explicit ConfigFile(const fs::path& path)
      : name_(path.string()),
        root_(fs::exists(fs::symlink_status(path)) ? read_json_file(path) : Json::object()) {
    if (!root_.is_object()) {
      fail("{} must hold a JSON object", name_);
    }
  }

  // Null if the field is absent. `field` may be a path, as in "a/b".
  [[nodiscard]] Json get(std::string_view field) const {
    const Json::json_pointer pointer(fmt::format("/{}", field));
    return root_.contains(pointer) ? root_.at(pointer) : Json();
  }

  [[noreturn]] void reject(std::string_view field, std::string_view expected) const {
    fail("{}: {} must be {}, not {}", name_, field, expected, get(field).dump());
  }

 private:
  std::string name_;
  Json root_;
};

bool is_whole_number(const Json& value, int lowest) {
  return value.is_number() && value.get<double>() >= lowest &&
         value.get<double>() <= std::numeric_limits<int>::max() &&
         value.get<double>() == value.get<int>();
}

void add_stop_ids(const ConfigFile& file, std::string_view field, std::vector<TokenId>& tokens) {
  // Iterating gives nothing for a null, and a lone number itself. Some configs write -1 for none.
  for (const Json& id : file.get(field)) {
    if (!is_whole_number(id, -1)) {
      file.reject(field, "a token id or a list of them");
    }
    if (id.get<int>() >= 0) {
      tokens.push_back(id.get<int>());
    }
  }
}

std::optional<TokenId> named_stop_token(const ConfigFile& file, const TokenFinder& find_token) {
  const std::string_view field =
      file.get("eos_token").is_object() ? "eos_token/content" : "eos_token";
  const Json text = file.get(field);
  if (text.is_null()) {
    return std::nullopt;
  }
  if (!text.is_string()) {
    file.reject(field, "a string");
  }
  return find_token(text.get<std::string>());
}

SamplingRule read_sampling(const ConfigFile& file) {
  SamplingRule rule;
  rule.temperature = 1;
  for (const SamplingParameter& parameter : kSamplingParameters) {
    const Json value = file.get(parameter.name);
    if (value.is_number() && parameter.allows(value.get<double>())) {
      rule.*parameter.field = value.get<float>();
    } else if (!value.is_null()) {
      file.reject(parameter.name,
                  fmt::format("a number from {} to {}", parameter.lowest, parameter.highest));
    }
  }
  if (const Json top_k = file.get("top_k"); is_whole_number(top_k, -1)) {
    rule.top_k = std::max(top_k.get<int>(), 0);
  } else if (!top_k.is_null()) {
    file.reject("top_k", "a whole number");
  }
  const Json do_sample = file.get("do_sample");
  if (!do_sample.is_boolean() && !do_sample.is_null()) {
    file.reject("do_sample", "true or false");
  }
  if (do_sample.is_null() || !do_sample.get<bool>()) {
    rule.temperature = 0;
  }
  return rule;
}

}  // namespace

GenerationConfig read_generation_config(const fs::path& folder, const TokenFinder& find_token) {
  const ConfigFile model(folder / "config.json");
  const ConfigFile generation(folder / "generation_config.json");
  const ConfigFile tokenizer(folder / "tokenizer_config.json");
  std::vector<TokenId> stops;
  add_stop_ids(model, "eos_token_id", stops);
  add_stop_ids(model, "text_config/eos_token_id", stops);
  add_stop_ids(generation, "eos_token_id", stops);
  if (const std::optional<TokenId> named = named_stop_token(tokenizer, find_token)) {
    stops.push_back(*named);
  }
  std::ranges::sort(stops);
  stops.erase(std::ranges::unique(stops).begin(), stops.end());
  return {read_sampling(generation), std::move(stops)};
}

}  // namespace moerun
