#include "cli/commands.h"
#include "cli/console.h"
#include "cli/speaker.h"

namespace moerun::cli {

int generate(const GenerateOptions& options) {
  Speaker speaker(options, options.raw);
  const ChatPrompt prompt =
      options.raw ? speaker.raw_prompt(options.prompt) : speaker.prompt_for({Turn{options.prompt}});
  const std::int64_t prompt_tokens = std::ssize(prompt.tokens);
  speaker.load({.positions = {prompt_tokens},
                .growth = options.max_tokens.value_or(kMaxContext) - 1,
                .step_tokens = prompt_tokens});
  catch_interrupt();
  speaker.reply_to(prompt);
  return 0;
}

}  // namespace moerun::cli
