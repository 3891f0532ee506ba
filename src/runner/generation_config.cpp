#include "runner/generation_config.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "base/json_field.h"
#include "runner/options.h"

namespace moerun {
namespace {

// An absent file has no fields.
class ConfigFile {
 public:
  ConfigFile(const Checkpoint& checkpoint, const std::string& name)
      : name_(checkpoint.place_of(name)), root_(checkpoint.document(name)) {}

  [[nodiscard]] Field fields() const { return Field(root_, "", name_); }

 private:
  std::string name_;
  Json root_;
};

void add_stop_ids(const Field& config, std::vector<TokenId>& tokens) {
  for (const Field& entry : config["eos_token_id"].one_or_more()) {
    // Some configs write -1 for none.
    if (const TokenId id = entry.integer(-1, std::numeric_limits<TokenId>::max()); id >= 0) {
      tokens.push_back(id);
    }
  }
}

std::optional<TokenId> named_stop_token(const Field& token, const TokenFinder& find_token) {
  const Field text = token.json().is_object() ? token["content"] : token;
  return text ? find_token(text.text()) : std::nullopt;
}

SamplingRule default_rule(const Field& config) {
  SamplingRule rule = read_sampling(config).applied_to({.temperature = 1});
  if (!config["do_sample"].flag_or(false)) {
    rule.temperature = 0;
  }
  return rule;
}

}  // namespace

GenerationConfig read_generation_config(const Checkpoint& checkpoint,
                                        const TokenFinder& find_token) {
  const ConfigFile model(checkpoint, "config.json");
  const ConfigFile generation(checkpoint, "generation_config.json");
  const ConfigFile tokenizer(checkpoint, "tokenizer_config.json");
  std::vector<TokenId> stops;
  for (const Field& config : {model.fields(), model.fields()["text_config"], generation.fields()}) {
    add_stop_ids(config, stops);
  }
  if (const auto named = named_stop_token(tokenizer.fields()["eos_token"], find_token)) {
    stops.push_back(*named);
  }
  std::ranges::sort(stops);
  stops.erase(std::ranges::unique(stops).begin(), stops.end());
  return {default_rule(generation.fields()), std::move(stops)};
}

}  // namespace moerun
