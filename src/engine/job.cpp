#include "engine/job.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace moerun {
namespace {

void check(const Request& request, int context, int vocab_size) {
  check_prompt(request.prompt, context, vocab_size);
  check_token_ids(request.fed_tokens, vocab_size, "the tokens to feed");
  if (request.max_tokens < 1) {
    fail("a reply must be allowed at least one token, not {}", request.max_tokens);
  }
  if (const int top = request.top_logprobs.value_or(0); top < 0 || top > kMaxTopLogprobs) {
    fail("the number of likeliest tokens must be from 0 to {}, not {}", kMaxTopLogprobs, top);
  }
  for (const TokenBias& bias : request.biases) {
    check_token_ids({&bias.token, 1}, vocab_size, "the biases");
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
  const int fed_replies = request_.read_prompt_logits ? 0 : request_.max_tokens - 1;
  positions_ = length() + std::min(fed_replies, context - length());
  if (request_.prompt_logprobs && !request_.top_logprobs) {
    request_.top_logprobs = 0;
  }
  ban_early_stops();
  if (std::ssize(request_.biases) > kMaxBiases) {
    fail("{} tokens have a bias or a ban, more than {}", request_.biases.size(), kMaxBiases);
  }
  for (const auto* lengths : {&request_.message_ends, &request_.snapshot_positions}) {
    for (const int end : *lengths) {
      add_end(std::min(end, length()));
    }
  }
  add_end(length());
}

void Job::ban_early_stops() {
  if (request_.min_tokens <= 0) {
    return;
  }
  const int end_position = length() - 1 + std::min(request_.min_tokens, positions_);
  for (const TokenId token : std::set(request_.stop_tokens.begin(), request_.stop_tokens.end())) {
    if (token >= 0 && token < vocab_size_) {
      request_.biases.push_back({token, kBanningBias, end_position});
    }
  }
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
  if (request_.make_constraint && !constraint_) {
    constraint_ = request_.make_constraint();
  }
}

int Job::ready() const {
  if (decodes_) {
    return may_feed() ? 1 : 0;
  }
  int end = length();
  if (request_.prompt_logprobs && !has_replied() && !wants_scores()) {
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

bool Job::wants_scores() const {
  return request_.prompt_logprobs && !has_replied() && !decodes_ && position() >= skippable();
}

StepSequence Job::feed(int count) {
  std::span<const TokenId> fed =
      decodes_ ? std::span(&kLastSampled, 1) : tokens().subspan(position(), count);
  if (const int index = position() - prompt_length();
      decodes_ && index < std::ssize(request_.fed_tokens)) {
    fed = std::span(request_.fed_tokens).subspan(index, 1);
  }
  const bool scores = wants_scores();
  StepOutput output = wants_logits() ? StepOutput::logits : StepOutput::none;
  decodes_ = position() + count >= length();
  if (decodes_ && output == StepOutput::none) {
    output = StepOutput::sample;
  }
  StepSequence part = sequence_.feed(fed, output);
  part.is_masked = constraint_ && output == StepOutput::sample;
  part.top_logprobs = request_.top_logprobs;
  part.scores_tokens = scores;
  part.next_token = decodes_ ? 0 : tokens_[position()];
  return part;
}

void Job::fill_mask(std::span<MaskWord> mask) {
  if (constraint_) {
    constraint_->fill_mask(mask);
  } else {
    std::ranges::fill(mask, ~MaskWord{0});  // It has finished, and the token will be dropped.
  }
}

std::optional<TokenEvent> Job::read(const SequenceResult& result) {
  const TokenEvent not_finite{id_, kNotFinite, Finish::not_finite};
  read_logits(result.logits);
  for (std::optional<Logprobs>& score : result.scores) {
    if (!score) {
      return not_finite;
    }
    if (std::ssize(prompt_logprobs_) == prompt_length() - 1) {
      // This row is the last of a request that draws nothing.
      return TokenEvent{id_, 0, Finish::max_tokens, {}, std::move(prompt_logprobs_)};
    }
    prompt_logprobs_.push_back(std::move(*score));
  }
  if (result.sampled.empty()) {
    return std::nullopt;
  }
  std::optional<Logprobs> logprobs =
      result.sampled_logprobs.empty() ? Logprobs{} : std::move(result.sampled_logprobs.front());
  if (result.sampled.front() == kNotFinite || !logprobs) {
    return not_finite;
  }
  return deliver(result.sampled.front(), std::move(*logprobs));
}

void Job::read_logits(std::span<const float> logits) const {
  int position = static_cast<int>(prompt_logprobs_.size());
  for (; !logits.empty(); logits = logits.subspan(vocab_size_)) {
    request_.read_prompt_logits(position++, logits.first(vocab_size_));
  }
}

TokenEvent Job::deliver(TokenId token, Logprobs logprobs) {
  tokens_.push_back(token);
  const bool is_allowed = !constraint_ || constraint_->accept(token);
  const Finish finish = is_allowed ? finish_after(token) : Finish::dead_end;
  if (finish != Finish::no) {
    constraint_.reset();
  }
  return {id_, token, finish, std::move(logprobs), std::exchange(prompt_logprobs_, {})};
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
