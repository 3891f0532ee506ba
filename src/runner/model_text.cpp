#include "runner/model_text.h"

#include <nlohmann/json.hpp>

#include "runner/random_number.h"

namespace moerun {
namespace {

std::span<const TokenId> after_last_message(const ChatPrompt& prompt) {
  const std::span tokens(prompt.tokens);
  return tokens.subspan(prompt.message_ends.empty() ? tokens.size() : prompt.message_ends.back());
}

std::vector<TokenId> find_header(const ChatFormat& chat) {
  try {
    const Json message = {{"role", "user"}, {"content", "Hello"}};
    const ChatPrompt prompt = chat.prompt({{"messages", Json::array({message})}});
    return {after_last_message(prompt).begin(), after_last_message(prompt).end()};
  } catch (const Error&) {
    return {};  // The template may still take other conversations.
  }
}

}  // namespace

Tokenizer load_tokenizer(const Setup& setup) {
  if (!setup.options.synthetic) {
    return Tokenizer::load(setup.checkpoint);
  }
  const auto file =
      std::filesystem::path(*setup.options.synthetic).replace_extension("tokenizer.json");
  return std::filesystem::exists(file) ? Tokenizer::of_json(read_file(file), file)
                                       : Tokenizer::of_bytes();
}

ModelText::ModelText(const Setup& setup, const std::optional<std::string>& chat_template)
    : is_synthetic(setup.options.synthetic), tokenizer(load_tokenizer(setup)) {
  if (!is_synthetic) {
    config = read_generation_config(setup.checkpoint,
                                    [this](std::string_view text) { return tokenizer.find(text); });
  }
  try {
    chat = ChatFormat::load(setup.checkpoint, tokenizer, chat_template);
    header = find_header(*chat);
  } catch (const Error& error) {
    if (chat_template) {
      throw;
    }
    why_no_chat = error.what();
  }
}

std::vector<int> ModelText::branch_points(const ChatPrompt& prompt) const {
  std::vector<int> points = prompt.message_ends;
  for (int count = common_length(after_last_message(prompt), header); count > 0; --count) {
    points.push_back(points.back() + 1);
  }
  return points;
}

SamplingRule ModelText::sampling(const SamplingOptions& options) const {
  SamplingRule rule = config.sampling;
  rule.seed = random_number();
  return options.applied_to(rule);
}

}  // namespace moerun
