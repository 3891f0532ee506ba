#pragma once

#include <set>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace moerun::chat {

struct Rendering {
  std::string text;                       // For Tokenizer::encode_prompt.
  std::vector<std::size_t> message_ends;  // Byte offsets, in order.
};

// Runs a template so that only it can write a special token. Escaping a request does not suffice:
// a template's `>` can finish a token that the request began. So the tokens that stand whole in
// the template are marked, and any other in its output is broken up.
class Renderer {
 public:
  Renderer(const ChatTemplate& chat_template, Tokenizer tokenizer);

  // Takes an escaped request. Throws as ChatTemplate::render does.
  [[nodiscard]] Rendering render(const Json& request) const;

  // Empty if the template rejects the request.
  [[nodiscard]] std::string try_render(const Json& request) const;

  // The same, for a small request of our own. It shows which tokens the template puts together
  // from parts, as in '<|' + role + '|>', and these count from then on.
  std::string probe(const Json& request);

  // Text of our own, whose special tokens are to count as the template's.
  [[nodiscard]] std::string own(std::string_view text) const;

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }

 private:
  using Tokens = std::set<std::string, std::less<>>;

  // Adds to `broken` the tokens that it breaks up.
  [[nodiscard]] Rendering render(const Json& request, std::int64_t max_steps, Tokens& broken) const;

  Tokenizer tokenizer_;
  ChatTemplate marked_;
  Tokens assembled_;
};

}  // namespace moerun::chat
