#include "text/chat/renderer.h"

#include <utility>

#include "base/error.h"
#include "text/marks.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::chat {
namespace {

// So that all the probes of a template that never ends cost less than one rendering.
constexpr std::int64_t kProbeSteps = jinja::kMaxSteps / 50;

}  // namespace

Renderer::Renderer(const ChatTemplate& chat_template, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)),
      marked_(chat_template.rewritten([this](std::string_view text) { return own(text); })) {}

std::string Renderer::own(std::string_view text) const {
  std::string marked;
  while (!text.empty()) {
    const std::size_t length = tokenizer_.special_length(text);
    marked += text.substr(0, std::max<std::size_t>(length, 1));
    marked += length > 0 ? kOwnMark : "";
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return marked;
}

Rendering Renderer::render(const Json& request, std::int64_t max_steps, Tokens& broken) const {
  Rendering result;
  const std::string marked = marked_.render(request, max_steps, &result.message_ends);
  result.text.reserve(marked.size());
  auto next_end = result.message_ends.begin();
  for (std::string_view rest = marked;;) {
    while (next_end != result.message_ends.end() && *next_end <= marked.size() - rest.size()) {
      *next_end++ = result.text.size();
    }
    if (rest.empty()) {
      return result;
    }
    const std::string_view token = rest.substr(0, tokenizer_.special_length(rest));
    if (token.empty()) {
      if (!take_prefix(rest, kOwnMark)) {
        result.text += rest.front();
        rest.remove_prefix(1);
      }
    } else if (rest.substr(token.size()).starts_with(kOwnMark) || assembled_.contains(token)) {
      result.text += token;
      rest.remove_prefix(token.size());
    } else {
      broken.emplace(token);
      result.text.append(pop_front(rest)).append(kMark);
    }
  }
}

Rendering Renderer::render(const Json& request) const {
  Tokens broken;
  return render(request, jinja::kMaxSteps, broken);
}

std::string Renderer::try_render(const Json& request) const {
  try {
    return render(request).text;
  } catch (const Error&) {
    return "";
  }
}

std::string Renderer::probe(const Json& request) {
  try {
    Tokens broken;
    std::string text = render(request, kProbeSteps, broken).text;
    if (broken.empty()) {
      return text;
    }
    assembled_.merge(broken);
    return render(request, kProbeSteps, broken).text;
  } catch (const Error&) {
    return "";
  }
}

}  // namespace moerun::chat
