// One request on its way through the engine: what it feeds next, and what its results mean.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "engine/drafter.h"
#include "engine/prefix_tree.h"
#include "engine/request.h"
#include "engine/sequence.h"

namespace moerun {

// Throws an Error if the prompt is empty, too long, or has an id outside the vocabulary.
void check_prompt(std::span<const TokenId> prompt, int context, int vocab_size);

// What a step returned for one sequence.
struct SequenceResult {
  std::span<const TokenId> sampled;
  std::span<std::optional<Logprobs>> sampled_logprobs;  // Of each of those, if it asked.
  std::span<std::optional<Logprobs>> scores;
  std::span<const float> logits;  // [rows, vocab_size]
};

class Job {
 public:
  // Throws an Error if the request could never run.
  Job(RequestId id, Request request, int context, int vocab_size);

  [[nodiscard]] RequestId id() const { return id_; }
  [[nodiscard]] const Request& request() const { return request_; }

  // The prompt, and then the reply as far as it has been delivered.
  [[nodiscard]] std::span<const TokenId> tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int prompt_length() const { return static_cast<int>(request_.prompt.size()); }
  [[nodiscard]] TokensSoFar so_far() const;
  [[nodiscard]] std::span<const TokenBias> biases() const { return request_.biases; }
  [[nodiscard]] Transcript transcript() const { return {request_.cache_scope, tokens_, ends_}; }

  // An end is the length at which one of its messages, its prompt or a page ends. Each query
  // returns the nearest one, which may be the position itself. Past its last message, every
  // position is one.
  void add_end(int end);
  [[nodiscard]] int end_before(int position) const;
  [[nodiscard]] int end_after(int position) const;

  // How many of the first tokens it needs no logits of, so that a cached prefix can stand for them.
  [[nodiscard]] int skippable() const;

  // Whether it may yet feed another token, and need another page.
  [[nodiscard]] bool may_feed() const { return position() < positions_; }
  [[nodiscard]] bool may_grow() const;

  // Runs in this sequence from now on. After a preemption, its reply is fed like its prompt.
  void start(Sequence sequence);
  [[nodiscard]] bool has_started() const { return has_started_; }
  [[nodiscard]] Sequence& sequence() { return sequence_; }
  [[nodiscard]] int position() const { return sequence_.position; }

  // Whether it has had finite logits after its whole prompt.
  [[nodiscard]] bool has_replied() const { return tokens_.size() > request_.prompt.size(); }

  // Whether its sequence may have taken pages from the prefix cache, or given it some.
  [[nodiscard]] bool may_share() const { return may_share_; }

  // From now on it neither takes nor gives any.
  void leave_cache() { request_.reuse_prefix = false; }

  // Whether it caches its prompt as it goes, with a mark before the last token, which then runs in
  // a step of its own. A scored prompt is cached only at the end: its repeat computes it whole, and
  // would differ if either had exchanged a page for the cache's.
  [[nodiscard]] bool shares_prompt() const {
    return request_.reuse_prefix && !request_.prompt_logprobs;
  }

  // Whether it has fed its prompt, and feeds one token a step.
  [[nodiscard]] bool decodes() const { return decodes_; }

  // A step of its prefill ends at each cut that it has not passed.
  void add_cut(int position) { cuts_.insert(position); }
  [[nodiscard]] bool is_at_cut() const { return cuts_.contains(position()); }

  // The most tokens that it can feed in the next step.
  [[nodiscard]] int ready() const;

  // Whether that step scores those tokens, and whether it returns their logits too.
  [[nodiscard]] bool wants_scores() const;
  [[nodiscard]] bool wants_logits() const { return wants_scores() && request_.read_prompt_logits; }

  // For a job that decodes, and feeds no token at `end_position` or after it.
  DraftOffer offer_drafts(Drafters drafters, int end_position);

  // Each adds drafts to its next step, up to the first that could not be drawn. All that it has
  // drawn must have been delivered, and it must have their pages.
  void draft_from_ngrams(int count);
  void draft_from_head(std::span<const TokenId> drafts);

  // Its part of the next step: that many of the tokens that are ready, and then any drafts.
  StepSequence feed(int count);

  // Writes the masks of the token after all that it has been delivered, and after each draft.
  void fill_masks(std::span<MaskWord> masks);

  // Takes what a step returned for it. A part of a prompt has no event.
  void read(const SequenceResult& result, std::vector<TokenEvent>& events);

 private:
  void ban_early_stops();
  void read_logits(std::span<const float> logits) const;
  [[nodiscard]] std::span<const TokenId> drafts() const {
    return std::span(run_).subspan(run_.empty() ? 0 : 1);
  }
  void set_drafts(std::span<const TokenId> drafts);
  std::optional<TokenEvent> read_scores(std::span<std::optional<Logprobs>> scores);
  void read_samples(const SequenceResult& result, std::vector<TokenEvent>& events);
  TokenEvent deliver(TokenId token, Logprobs logprobs);
  [[nodiscard]] Finish finish_after(TokenId token) const;

  RequestId id_;
  Request request_;
  int vocab_size_;
  int positions_ = 0;  // The most that it feeds: the last token of a reply is never fed.
  std::vector<TokenId> tokens_;
  std::vector<Logprobs> prompt_logprobs_;   // Until the first event.
  std::unique_ptr<Constraint> constraint_;  // After the reply as far as it has been delivered.
  Sequence sequence_;
  Drafter drafter_;
  std::vector<TokenId> run_;  // Its last token and the drafts, until their step has been read.
  int head_drafts_ = 0;       // That the head made for that step, the dropped ones included.
  std::vector<int> ends_;     // Rising.
  std::set<int> cuts_;
  bool has_started_ = false;
  bool may_share_ = false;
  bool decodes_ = false;
};

}  // namespace moerun
