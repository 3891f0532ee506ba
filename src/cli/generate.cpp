#include <unistd.h>

#include <algorithm>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/speaker.h"
#include "cli/text_input.h"

namespace moerun::cli {
namespace {

// The files' texts and then the prompt, with an empty line between any two.
std::string whole_prompt(const GenerateOptions& options) {
  std::vector<std::string> names = options.files;
  const bool is_typed = isatty(STDIN_FILENO) != 0;
  if (!options.prompt && std::ranges::count(names, kStandardInput) == 0 &&
      (names.empty() || !is_typed)) {
    names.emplace_back(kStandardInput);
  }
  std::string whole;
  const auto add = [&](const std::string& text) {
    whole += whole.empty() || text.empty() ? text : "\n\n" + text;
  };
  for (const std::string& name : names) {
    if (name == kStandardInput && is_typed) {
      tell("Type the text, and then Ctrl-D on a new line.");
    }
    add(read_text(name));
  }
  add(options.prompt.value_or(""));
  if (whole.empty() && !options.prompt) {
    throw WrongUsage("there is no prompt: give it with --prompt, --file or standard input");
  }
  return whole;
}

}  // namespace

int generate(const GenerateOptions& options) {
  const std::string text = whole_prompt(options);
  Speaker speaker(options, options.raw);
  ChatPrompt prompt = options.raw ? speaker.raw_prompt(text) : speaker.prompt_for({Turn{text}});
  if (options.schema_file) {
    speaker.constrain(prompt, *options.schema_file);
  }
  const std::int64_t prompt_tokens = std::ssize(prompt.tokens);
  speaker.load({.positions = {prompt_tokens},
                .growth = options.max_tokens.value_or(kMaxContext) - 1,
                .step_tokens = prompt_tokens});
  catch_interrupt();
  speaker.reply_to(prompt);
  return 0;
}

}  // namespace moerun::cli
