#include "text/bpe/rewrite.h"

#include "base/fail.h"
#include "text/bpe/pattern.h"

namespace moerun::bpe {
namespace {

// Steps multiply, so a few that double the text would fill any memory. Real ones reach 14 times:
// NFKD spells U+FDFA as four words, whose spaces may then become marks.
constexpr std::size_t kMaxGrowth = 64;

}  // namespace

Rewrite read_replace(const Field& step) {
  std::string content = step["content"].text();
  if (content.size() > kMaxGrowth) {
    fail("{} is longer than {} bytes", step["content"].place(), kMaxGrowth);
  }
  return [pattern = Pattern::read(step["pattern"]), content = std::move(content)](
             std::string_view text) { return pattern.replace(text, content); };
}

std::string Rewrites::apply(std::string_view text) const {
  std::string rewritten(text);
  for (const Rewrite& step : steps_) {
    rewritten = step(rewritten);
    if (rewritten.size() > kMaxGrowth * (text.size() + 1)) {
      fail("{} makes a text more than {} times as long", place_, kMaxGrowth);
    }
  }
  return rewritten;
}

}  // namespace moerun::bpe
