#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "checkpoint/hub/hub.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace moerun::cli {
namespace {

// Calls `work`, and puts the file's name before the message of an Error.
template <class Work>
auto naming_file(const std::string& file, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", file, error.what());
  }
}

}  // namespace

int tokenize(const TokenizeOptions& options) {
  const std::string& file = options.text_file ? *options.text_file : *options.request_file;
  std::string text = read_file(file);
  const Checkpoint checkpoint = locate_model(options.model, ModelFiles::text);
  if (options.request_file) {
    const Json request = parse_json(text, file);
    const ChatTemplate chat_template = ChatTemplate::load(checkpoint, options.chat_template);
    text = naming_file(file, [&] { return chat_template.render(request); });
  }
  if (options.render) {
    print(text);
    return 0;
  }
  const Tokenizer tokenizer = Tokenizer::load(checkpoint);
  const std::vector<TokenId> ids = naming_file(file, [&] { return tokenizer.encode(text); });
  print(fmt::format("{}\n", fmt::join(ids, " ")));
  return 0;
}

}  // namespace moerun::cli
