// What goes into the engine, and what comes out.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/logprobs.h"
#include "backend/sampling.h"
#include "engine/constraint.h"

namespace moerun {

struct Request {
  std::vector<TokenId> prompt;
  SamplingRule sampling;
  int max_tokens = std::numeric_limits<int>::max();
  std::vector<TokenId> stop_tokens{};

  // No stop token is among so many first tokens of the reply, unless a constraint allows no other.
  int min_tokens = 0;

  // One for a token at most. With the stop tokens that `min_tokens` bans, up to kMaxBiases.
  std::vector<TokenBias> biases{};

  // If set, every token is one that its constraint allows. It is called when the reply first
  // starts, on the thread that runs steps.
  ConstraintMaker make_constraint{};

  // Whether it may start from a cached prefix, and leave its own tokens in the cache. Repeated on
  // an idle engine that still has its prompt, it then reads the same values and runs the same
  // steps as before, and so draws the same tokens on any backend.
  bool reuse_prefix = false;

  // Requests share prefixes only if their scopes are equal.
  std::string cache_scope{};

  // Lengths of the prefixes at which a later prompt may branch off, in any order. Those outside the
  // prompt are ignored. A prompt that leaves this one anywhere else gets only whole pages of it.
  std::vector<int> message_ends{};

  // More such lengths, at which a model with recurrent or windowed layers also keeps its state.
  std::vector<int> snapshot_positions{};

  // If set, each token comes with its log-probability and that many of the likeliest tokens, up
  // to kMaxTopLogprobs.
  std::optional<int> top_logprobs{};

  // So does each token of the prompt, which is then computed whole.
  bool prompt_logprobs = false;

  // With `prompt_logprobs`, takes the [vocab_size] logits that follow each token of the prompt.
  // Then nothing is drawn: the only event says `max_tokens`, and has no token.
  std::function<void(int position, std::span<const float> logits)> read_prompt_logits{};

  // For `bench`: the first decode steps feed these, in place of the tokens that were drawn. Not for
  // a request that reuses prefixes.
  std::vector<TokenId> fed_tokens{};

  // For `bench`: each draft is kept with this probability, if those before it are.
  std::optional<double> simulated_acceptance{};
};

using RequestId = std::int64_t;

// A request got its turn. It comes once, before the request's tokens.
struct StartEvent {
  RequestId request = 0;
  int cached_tokens = 0;  // Of the prompt, and always fewer than all.
};

enum class Finish : std::uint8_t {
  no,
  stop_token,  // The event's token is the stop token, which is no part of the reply.
  max_tokens,
  context,
  dead_end,    // The constraint could not go on. The event's token is no part of the reply.
  not_finite,  // The logits held a NaN or an infinity, and the event has no token.
};

struct TokenEvent {
  RequestId request = 0;
  TokenId token = 0;
  Finish finish = Finish::no;  // Anything else is the request's last event.
  Logprobs logprobs{};         // If the request asked.

  // In the first event, if the request asked. The first token of a prompt has none, so entry i is
  // for token i + 1.
  std::vector<Logprobs> prompt_logprobs{};

  // In its first event of a step: the drafts that the step checked, and those that it kept. An
  // event follows for each of those, unless the reply ends with one.
  int drafts = 0;
  int kept_drafts = 0;
};

// Of one step. Read `started` first.
struct Events {
  std::vector<StartEvent> started;
  std::vector<TokenEvent> tokens;
};

struct EngineStatistics {
  int running = 0;
  int waiting = 0;        // Not started, or preempted.
  int pages_used = 0;     // By running requests, of Capacity::pages.
  int pages_cached = 0;   // By the prefix cache alone, which gives them up on need.
  int pages_on_host = 0;  // Cached too, of Capacity::host_pages.

  // Since the engine was made.
  std::int64_t prefilled_tokens = 0;  // Computed again after a preemption, they count again.
  std::int64_t reused_tokens = 0;     // The sum of StartEvent::cached_tokens.
  std::int64_t generated_tokens = 0;
  std::int64_t drafts = 0;
  std::int64_t kept_drafts = 0;
  std::int64_t preemptions = 0;
};

}  // namespace moerun
