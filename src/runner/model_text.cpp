#include "runner/model_text.h"

#include "runner/random_number.h"

namespace moerun {

Tokenizer load_tokenizer(const Setup& setup) {
  return setup.options.synthetic ? Tokenizer::of_bytes() : Tokenizer::load(setup.folder);
}

ModelText::ModelText(const Setup& setup, const std::optional<std::string>& chat_template)
    : tokenizer(load_tokenizer(setup)) {
  if (!setup.options.synthetic) {
    config = read_generation_config(setup.folder,
                                    [this](std::string_view text) { return tokenizer.find(text); });
  }
  try {
    chat = ChatFormat::load(setup.folder, tokenizer, chat_template);
  } catch (const Error& error) {
    if (chat_template) {
      throw;
    }
    why_no_chat = error.what();
  }
}

SamplingRule ModelText::sampling(const SamplingOptions& options) const {
  SamplingRule rule = config.sampling;
  rule.seed = random_number();
  return options.applied_to(rule);
}

}  // namespace moerun
