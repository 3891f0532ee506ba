// What the engine's tests share: making requests, and gathering their events.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "engine/engine.h"

namespace moerun {

using Tokens = std::vector<TokenId>;

inline Tokens counting(int length, TokenId first = 0) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline Tokens joined(Tokens left, const Tokens& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

inline Request request_for(Tokens prompt, int max_tokens, Tokens stops = {}) {
  return {std::move(prompt), {}, max_tokens, std::move(stops)};
}

inline Request reusing(Request request, std::vector<int> snapshot_positions = {}) {
  request.reuse_prefix = true;
  request.snapshot_positions = std::move(snapshot_positions);
  return request;
}

// Allows only the next token of a script, and nothing after its last.
class Dictation final : public Constraint {
 public:
  explicit Dictation(Tokens script) : script_(std::move(script)) {}

  void fill_mask(std::span<MaskWord> mask) override {
    const TokenId next = done_ < script_.size() ? script_[done_] : 0;
    std::ranges::fill(mask, 0);
    mask[next / kMaskWordBits] = MaskWord{1} << next % kMaskWordBits;
  }

  bool accept(TokenId token) override {
    const bool is_next = done_ < script_.size() && script_[done_] == token;
    done_ += is_next ? 1 : 0;
    return is_next;
  }

  void take_back(int tokens) override { done_ -= tokens; }

 private:
  Tokens script_;
  std::size_t done_ = 0;
};

inline Request dictated(Request request, const Tokens& script) {
  request.make_constraint = [script] { return std::make_unique<Dictation>(script); };
  return request;
}

struct Reply {
  std::optional<int> cached;  // Once it has started.
  Tokens tokens;
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
  Finish finish = Finish::no;
};

using Replies = std::map<RequestId, Reply>;

inline void advance(Engine& engine, Replies& replies) {
  const Events events = engine.advance();
  for (const StartEvent& event : events.started) {
    EXPECT_FALSE(replies[event.request].cached) << "a request started twice";
    replies[event.request].cached = event.cached_tokens;
  }
  for (const TokenEvent& event : events.tokens) {
    Reply& reply = replies[event.request];
    EXPECT_TRUE(reply.cached) << "a token came before the start";
    EXPECT_EQ(reply.finish, Finish::no) << "an event came after the last";
    if (reply.tokens.empty()) {
      reply.prompt_logprobs = event.prompt_logprobs;
    }
    reply.tokens.push_back(event.token);
    reply.logprobs.push_back(event.logprobs);
    reply.finish = event.finish;
  }
}

inline Replies run_all(Engine& engine, Replies replies = {}) {
  while (engine.busy()) {
    advance(engine, replies);
  }
  return replies;
}

inline Reply reply_to(Engine& engine, Request request) {
  const RequestId id = engine.add(std::move(request));
  return run_all(engine)[id];
}

}  // namespace moerun
