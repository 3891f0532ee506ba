#include "checkpoint/gguf/documents.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace moerun::gguf {
namespace {

// A file keeps one of a model's stop tokens, or at most three. The rest are known by their text.
constexpr std::array<std::string_view, 15> kStopTexts = {
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<|eot|>",    "<|eom|>",       "<|end|>",         "<|return|>", "<|call|>",
    "<eos>",      "<end_of_turn>", "<turn|>",         "[e~[",       "<|tool_response>",
};

// Some converters write -1, or its unsigned form, for none.
std::optional<int> token_id(const File& file, const Tokens& tokens, std::string_view name) {
  const auto id = file.keys().get<double>(fmt::format("tokenizer.ggml.{}_token_id", name), -1);
  return id >= 0 && id < static_cast<double>(tokens.texts.size())
             ? std::optional(static_cast<int>(id))
             : std::nullopt;
}

Json tokenizer_config(const File& file) {
  const Tokens tokens(file);
  Json config = Json::object();
  for (const auto& [field, name] : {std::pair("bos_token", "bos"),
                                    {"eos_token", "eos"},
                                    {"unk_token", "unknown"},
                                    {"pad_token", "padding"}}) {
    if (const std::optional<int> id = token_id(file, tokens, name)) {
      config[field] = tokens.texts[*id];
    }
  }
  for (const auto& [name, key] : {std::pair("default", "tokenizer.chat_template"),
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    if (auto source = file.keys().get<std::string>(key, ""); !source.empty()) {
      config["chat_template"][name] = std::move(source);
    }
  }
  return config;
}

std::vector<int> stop_tokens(const File& file) {
  const Tokens tokens(file);
  // In Harmony, <|end|> closes one message of several.
  const bool is_harmony = std::ranges::count(tokens.texts, "<|return|>") > 0;
  std::vector<int> ids;
  for (int id = 0; id < std::ssize(tokens.texts); ++id) {
    if (tokens.types[id] == TokenType::special &&
        std::ranges::count(kStopTexts, tokens.texts[id]) > 0) {
      ids.push_back(id);
    }
  }
  for (const char* name : {"eos", "eot", "eom"}) {
    if (const std::optional<int> id = token_id(file, tokens, name)) {
      ids.push_back(*id);
    }
  }
  std::erase_if(ids, [&](int id) { return is_harmony && tokens.texts[id] == "<|end|>"; });
  return ids;
}

// do_sample is not kept. A maker who gives a temperature or a filter means the model to sample.
Json generation_config(const File& file) {
  Json config = {{"eos_token_id", stop_tokens(file)}};
  for (const auto& [field, name] : {std::pair("temperature", "temp"),
                                    {"top_k", "top_k"},
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"}}) {
    if (const std::string key = fmt::format("general.sampling.{}", name); file.keys().has(key)) {
      config[field] = file.keys().get<double>(key);
      config["do_sample"] = true;
    }
  }
  if (constexpr const char* kKey = "general.sampling.penalty_repeat"; file.keys().has(kKey)) {
    config["repetition_penalty"] = file.keys().get<double>(kKey);
  }
  return config;
}

}  // namespace

Tokens::Tokens(const File& file) : texts(file.metadata.strings("tokenizer.ggml.tokens")) {
  constexpr std::string_view kTypes = "tokenizer.ggml.token_type";
  for (const double type : file.metadata.numbers(kTypes)) {
    if (type < 0 || type > static_cast<int>(TokenType::byte)) {
      file.keys().reject(kTypes, fmt::format("{} is no type of token", type));
    }
    types.push_back(std::max(static_cast<TokenType>(type), TokenType::normal));
  }
  if (!types.empty() && types.size() != texts.size()) {
    file.keys().reject(kTypes,
                       fmt::format("it needs an entry for each of {} tokens", texts.size()));
  }
  types.resize(texts.size(), TokenType::normal);
}

Json document(const File& file, std::string_view name) {
  if (name == "tokenizer_config.json") {
    return tokenizer_config(file);
  }
  return name == "generation_config.json" ? generation_config(file) : Json::object();
}

}  // namespace moerun::gguf
