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

std::optional<SimulatedAcceptance> simulation_of(const Request& request) {
  if (!request.simulated_acceptance) {
    return std::nullopt;
  }
  return SimulatedAcceptance{*request.simulated_acceptance, request.sampling.seed};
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
    : id_(id),
      request_(std::move(request)),
      vocab_size_(vocab_size),
      tokens_(request_.prompt),
      drafter_(prompt_length(), simulation_of(request_)) {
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

DraftOffer Job::offer_drafts(Drafters drafters, int end_position) {
  const int room = std::min(positions_, end_position) - position() - 1;
  return drafter_.offer(tokens_, drafters, std::min(room, kMaxDrafts));
}

void Job::draft_from_ngrams(int count) {
  set_drafts(drafter_.ngram_drafts(tokens_, count, vocab_size_));
}

void Job::draft_from_head(std::span<const TokenId> drafts) {
  head_drafts_ = static_cast<int>(drafts.size());
  set_drafts({drafts.begin(), std::ranges::find(drafts, kNotFinite)});
}

void Job::set_drafts(std::span<const TokenId> drafts) {
  const auto allowed = constraint_ ? drafts.first(allowed_drafts(*constraint_, drafts)) : drafts;
  run_.assign(1, tokens_.back());
  run_.insert(run_.end(), allowed.begin(), allowed.end());
  const int first = position() - prompt_length();
  for (int row = 0; row < std::ssize(run_) && first + row < std::ssize(request_.fed_tokens);
       ++row) {
    run_[row] = request_.fed_tokens[first + row];
  }
}

StepSequence Job::feed(int count) {
  std::span<const TokenId> fed =
      decodes_ ? std::span(&kLastSampled, 1) : tokens().subspan(position(), count);
  if (const int index = position() - prompt_length();
      decodes_ && index < std::ssize(request_.fed_tokens)) {
    fed = std::span(request_.fed_tokens).subspan(index, 1);
  }
  // A run whose drafts were all dropped may still be unread when the next step is queued.
  fed = drafts().empty() ? fed : run_;
  const bool scores = wants_scores();
  StepOutput output = wants_logits() ? StepOutput::logits : StepOutput::none;
  decodes_ = position() + count >= length();
  if (decodes_ && output == StepOutput::none) {
    output = StepOutput::sample;
  }
  StepSequence part = sequence_.feed(fed, output);
  part.drafts = static_cast<int>(drafts().size());
  part.simulated_kept = drafter_.simulated_kept(part.position + 1, part.drafts);
  part.is_masked = constraint_ && output == StepOutput::sample;
  part.top_logprobs = request_.top_logprobs;
  part.scores_tokens = scores;
  part.next_token = decodes_ ? 0 : tokens_[position()];
  return part;
}

void Job::fill_masks(std::span<MaskWord> masks) {
  if (constraint_) {
    moerun::fill_masks(*constraint_, drafts(), masks);
  } else {
    std::ranges::fill(masks, ~MaskWord{0});  // It has finished, and the token will be dropped.
  }
}

void Job::read(const SequenceResult& result, std::vector<TokenEvent>& events) {
  read_logits(result.logits);
  if (std::optional<TokenEvent> last = read_scores(result.scores)) {
    events.push_back(std::move(*last));
  } else if (!result.sampled.empty()) {
    read_samples(result, events);
  }
}

// Returns an event if the request ends here.
std::optional<TokenEvent> Job::read_scores(std::span<std::optional<Logprobs>> scores) {
  for (std::optional<Logprobs>& score : scores) {
    if (!score) {
      return TokenEvent{id_, kNotFinite, Finish::not_finite};
    }
    if (std::ssize(prompt_logprobs_) == prompt_length() - 1) {
      // This row is the last of a request that draws nothing.
      return TokenEvent{id_, 0, Finish::max_tokens, {}, std::move(prompt_logprobs_)};
    }
    prompt_logprobs_.push_back(std::move(*score));
  }
  return std::nullopt;
}

void Job::read_samples(const SequenceResult& result, std::vector<TokenEvent>& events) {
  const int count = static_cast<int>(drafts().size());
  const std::optional<int> simulated = drafter_.simulated_kept(length(), count);
  const std::size_t first_event = events.size();
  int kept = 0;
  for (int row = 0; row == kept; ++row) {
    const TokenId token = result.sampled[row];
    std::optional<Logprobs> logprobs =
        result.sampled_logprobs.empty() ? Logprobs{} : std::move(result.sampled_logprobs[row]);
    if (token == kNotFinite || !logprobs) {
      events.push_back({id_, kNotFinite, Finish::not_finite});
      break;
    }
    const bool is_kept = row < count && (simulated ? row < *simulated : token == drafts()[row]);
    kept += is_kept ? 1 : 0;
    events.push_back(deliver(is_kept ? drafts()[row] : token, std::move(*logprobs)));
    if (events.back().finish != Finish::no) {
      break;
    }
  }
  events[first_event].drafts = count;
  events[first_event].kept_drafts = kept;
  if (count > 0) {
    sequence_.position = length() - 1;  // No step is queued after one with drafts.
  }
  drafter_.note_head(std::exchange(head_drafts_, 0), kept);
  run_.clear();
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
