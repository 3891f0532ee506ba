#include "engine/job.h"

#include <algorithm>
#include <utility>

#include "backend/host_sampling.h"
#include "backend/logprobs.h"
#include "base/fail.h"

namespace moerun {
namespace {

void check(const Request& request, int context, int vocab_size) {
  check_prompt(request.prompt, context, vocab_size);
  check_token_ids(request.fed_tokens, vocab_size, "the tokens to feed");
  if (request.max_tokens < 1) {
    fail("a reply must be allowed at least one token, not {}", request.max_tokens);
  }
  if (request.top_logprobs.value_or(0) < 0) {
    fail("the number of likeliest tokens cannot be negative");
  }
}

}  // namespace

void check_prompt(std::span<const TokenId> prompt, int context, int vocab_size) {
  if (prompt.empty()) {
    fail("the prompt is empty");
  }
  if (std::ssize(prompt) > context) {
    fail("the prompt has {} tokens, more than the context of {}", prompt.size(), context);
  }
  check_token_ids(prompt, vocab_size, "the prompt");
}

Job::Job(RequestId id, Request request, int context, int vocab_size)
    : id_(id), request_(std::move(request)), vocab_size_(vocab_size), tokens_(request_.prompt) {
  check(request_, context, vocab_size);
  positions_ = length() + std::min(request_.max_tokens - 1, context - length());
  if (request_.prompt_logprobs && !request_.top_logprobs) {
    request_.top_logprobs = 0;
  }
  for (const auto* lengths : {&request_.message_ends, &request_.snapshot_positions}) {
    for (const int end : *lengths) {
      add_end(std::min(end, length()));
    }
  }
  add_end(length());
}

void Job::add_end(int end) {
  const auto place = std::ranges::lower_bound(ends_, end);
  if (end > 0 && (place == ends_.end() || *place != end)) {
    ends_.insert(place, end);
  }
}

int Job::end_before(int position) const {
  const auto next = std::ranges::upper_bound(ends_, position);
  return std::max(position - position % kPageTokens, next == ends_.begin() ? 0 : *std::prev(next));
}

int Job::end_after(int position) const {
  const auto end = std::ranges::lower_bound(ends_, position);
  return end == ends_.end() ? position : std::min(pages_for(position) * kPageTokens, *end);
}

TokensSoFar Job::so_far() const {
  return {request_.prompt, tokens().subspan(request_.prompt.size())};
}

int Job::skippable() const {
  const bool scores_prompt = request_.prompt_logprobs && !has_replied();
  return scores_prompt ? static_cast<int>(prompt_logprobs_.size()) : length() - 1;
}

bool Job::may_grow() const {
  return std::ssize(sequence_.pages) < pages_for(positions_);
}

void Job::start(Sequence sequence) {
  sequence_ = std::move(sequence);
  has_started_ = true;
  may_share_ = request_.reuse_prefix;
  decodes_ = false;
}

int Job::ready() const {
  if (decodes_) {
    // Log-probabilities are drawn on the host, so such a job cannot queue a step ahead.
    return may_feed() && (!request_.top_logprobs || position() < length()) ? 1 : 0;
  }
  int end = length();
  if (request_.top_logprobs && !wants_logits()) {
    end = skippable();
  }
  if (shares_prompt() && position() < prompt_length() - 1) {
    end = prompt_length() - 1;
  }
  if (const auto cut = cuts_.upper_bound(position()); cut != cuts_.end()) {
    end = std::min(end, *cut);
  }
  return end - position();
}

bool Job::wants_logits() const {
  return request_.top_logprobs && position() >= skippable();
}

StepSequence Job::feed(int count) {
  const bool unseen = decodes_ && !request_.top_logprobs;
  std::span<const TokenId> fed =
      unseen ? std::span(&kLastSampled, 1) : tokens().subspan(position(), count);
  if (const int index = position() - prompt_length();
      decodes_ && index < std::ssize(request_.fed_tokens)) {
    fed = std::span(request_.fed_tokens).subspan(index, 1);
  }
  decodes_ = position() + count >= length();
  if (wants_logits()) {
    return sequence_.feed(fed, StepOutput::logits);
  }
  return sequence_.feed(fed, decodes_ ? StepOutput::sample : StepOutput::none);
}

TokenEvent Job::deliver(TokenId token) {
  if (token == kNotFinite) {
    return {id_, token, Finish::not_finite};
  }
  tokens_.push_back(token);
  return {id_, token, finish_after(token)};
}

std::optional<TokenEvent> Job::read_logits(std::span<const float> logits, int position) {
  for (; !logits.empty(); logits = logits.subspan(vocab_size_)) {
    if (request_.read_prompt_logits && position < prompt_length()) {
      request_.read_prompt_logits(position, logits.first(vocab_size_));
    }
    if (++position == length()) {
      return draw(logits);
    }
    std::optional<Logprobs> scored = score(logits.first(vocab_size_), tokens_[position]);
    if (!scored) {
      return deliver(kNotFinite);
    }
    prompt_logprobs_.push_back(std::move(*scored));
  }
  return std::nullopt;
}

std::optional<Logprobs> Job::score(std::span<const float> logits, TokenId token) const {
  return logprobs_of(logits, token, request_.top_logprobs.value_or(0));
}

TokenEvent Job::draw(std::span<const float> logits) {
  const SamplingRule& rule = request_.sampling;
  std::vector<float> penalized(logits.begin(), logits.end());
  const TokenId token =
      sample_token(penalized, token_uses(rule, so_far(), vocab_size_), rule, length() - 1);
  std::optional<Logprobs> scored = token == kNotFinite ? std::nullopt : score(logits, token);
  if (!scored) {
    return deliver(kNotFinite);
  }
  TokenEvent event = deliver(token);
  event.logprobs = std::move(*scored);
  event.prompt_logprobs = std::exchange(prompt_logprobs_, {});
  return event;
}

Finish Job::finish_after(TokenId token) const {
  if (std::ranges::find(request_.stop_tokens, token) != request_.stop_tokens.end()) {
    return Finish::stop_token;
  }
  if (std::ssize(so_far().reply) == request_.max_tokens) {
    return Finish::max_tokens;
  }
  return length() > positions_ ? Finish::context : Finish::no;
}

}  // namespace moerun
