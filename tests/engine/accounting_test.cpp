// The accounts of pages and slots under random arrivals, cancellations, shared prefixes and damaged
// tokens, in tight pools.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <ostream>

#include "generators.h"
#include "rig.h"

namespace moerun {
namespace {

constexpr int kContext = 5 * kPageTokens;
constexpr TokenId kDamaged = Rig::kVocabulary - 1;

// A request, and what happens before the next one.
struct Arrival {
  int source = 0;  // Its prompt starts as the prompt and reply of this many requests back.
  int shared_tokens = 0;
  int own_tokens = 0;
  int first_own_token = 0;
  int reply_tokens = 0;
  int snapshot = 0;  // None if 0.
  bool ends_at_stop_token = false;
  bool shuns_cache = false;
  bool scores_reply = false;
  bool scores_prompt = false;
  bool is_damaged = false;
  int steps = 0;
  bool cancels = false;
  int victim = 0;  // This many choices back.
  int copies = 0;
  bool is_constrained = false;
};

std::ostream& operator<<(std::ostream& out, const Arrival& arrival) {
  const auto& [source, shared, own, first, reply, snapshot, stops, shuns, scores_reply,
               scores_prompt, is_damaged, steps, cancels, victim, copies, is_constrained] = arrival;
  return out << testing::PrintToString(std::tie(source, shared, own, first, reply, snapshot, stops,
                                                shuns, scores_reply, scores_prompt, is_damaged,
                                                steps, cancels, victim, copies, is_constrained));
}

rc::Gen<Arrival> any_arrival() {
  return rc::gen::construct<Arrival>(from_to(0, 3), from_to(0, 260), from_to(1, 60), from_to(0, 2),
                                     from_to(1, 150), from_to(0, 300), one_in(2), one_in(5),
                                     one_in(20), one_in(20), one_in(12), from_to(0, 12), one_in(4),
                                     from_to(0, 2), from_to(-3, 4), one_in(6));
}

class Crowd {
 public:
  Crowd(DeviceKind device, bool recurrent, const Capacity& capacity, int parallel)
      : rig_(device, recurrent, capacity, parallel, any_drafts()),
        capacity_(capacity),
        parallel_(parallel) {
    rig_.backend.damaged_token = kDamaged;
  }

  void admit(const Arrival& arrival) {
    const RequestId id = add_request(arrival);
    for (int count = 0; count < arrival.steps; ++count) {
      step();
    }
    if (const RequestId victim = id - arrival.victim; arrival.cancels && victim >= 0) {
      rig_.engine.cancel(victim);
      due_[victim].tokens.resize(
          std::min(due_[victim].tokens.size(), replies_[victim].tokens.size()));
    }
  }

  void check_replies() {
    while (rig_.engine.busy()) {
      step();
    }
    for (const auto& [id, due] : due_) {
      const Reply& reply = replies_[id];
      RC_ASSERT(reply.tokens == due.tokens);
      if (!due.tokens.empty() && due.tokens.front() != kNotFinite) {
        RC_ASSERT(std::ssize(reply.prompt_logprobs) == due.prompt_scores);
      }
    }
  }

  // Requests that need every slot and every page all start at once.
  void check_nothing_lost() {
    const EngineStatistics idle = statistics();
    RC_ASSERT(idle.running + idle.waiting + idle.pages_used == 0);
    for (int index = 0; index < parallel_; ++index) {
      const int pages = (capacity_.pages + index) / parallel_;
      rig_.engine.add(request_for(counting(pages * kPageTokens), 1));
    }
    RC_ASSERT(std::ssize(rig_.engine.advance().started) == parallel_);
    RC_ASSERT(statistics().pages_cached == 0);
  }

  [[nodiscard]] EngineStatistics statistics() const { return rig_.engine.statistics(); }
  [[nodiscard]] int pages_from_host() const { return rig_.backend.pages_from_host; }

 private:
  struct Due {
    Tokens tokens;
    int prompt_scores = 0;
  };

  void step() {
    advance(rig_.engine, replies_);
    const EngineStatistics now = statistics();
    RC_ASSERT(now.running <= parallel_);
    RC_ASSERT(now.pages_used >= now.running);
    RC_ASSERT(now.pages_used <= now.running * pages_for(kContext));
    RC_ASSERT(now.pages_cached >= 0);
    RC_ASSERT(now.pages_used + now.pages_cached <= capacity_.pages);
    RC_ASSERT(now.pages_on_host <= capacity_.host_pages);
  }

  [[nodiscard]] Tokens prompt_of(const Arrival& arrival) const {
    Tokens prompt = texts_[std::max<int>(std::ssize(texts_) - 1 - arrival.source, 0)];
    prompt.resize(std::min<int>(std::ssize(prompt), arrival.shared_tokens));
    prompt.erase(std::ranges::find(prompt, kDamaged), prompt.end());
    prompt = joined(prompt, counting(arrival.own_tokens, arrival.first_own_token));
    if (arrival.is_damaged) {
      prompt[prompt.size() - 1 - arrival.own_tokens / 2] = kDamaged;
    }
    return prompt;
  }

  // The reply alone, up to the first logits that follow a damaged token.
  static Tokens as_damage_allows(const Tokens& prompt, Tokens reply) {
    const Tokens text = joined(prompt, reply);
    const auto good = std::ranges::find(text, kDamaged) - text.begin();
    if (good + 1 < std::ssize(text)) {
      reply.resize(std::max<int>(good + 1 - std::ssize(prompt), 0));
      reply.push_back(kNotFinite);
    }
    return reply;
  }

  RequestId add_request(const Arrival& arrival) {
    const Tokens prompt = prompt_of(arrival);
    const int length = static_cast<int>(prompt.size());
    Tokens reply =
        rig_.backend.reply(prompt, std::min(arrival.reply_tokens, kContext + 1 - length));
    if (arrival.is_constrained) {
      reply = counting(static_cast<int>(reply.size()), 300);
    }
    Request request = request_for(prompt, arrival.reply_tokens);
    if (arrival.ends_at_stop_token) {
      request = request_for(prompt, 999, {reply.back()});
      reply.erase(std::ranges::find(reply, reply.back()) + 1, reply.end());
    }
    if (arrival.is_constrained) {
      request = dictated(request, reply);
    }
    request.reuse_prefix = !arrival.shuns_cache;
    request.snapshot_positions.assign(arrival.snapshot > 0 ? 1 : 0, arrival.snapshot);
    request.top_logprobs = arrival.scores_reply ? std::optional(0) : std::nullopt;
    request.prompt_logprobs = arrival.scores_prompt;
    request.message_ends = {arrival.shared_tokens};
    const int copies = std::max(arrival.copies, 1);
    const RequestId first = rig_.engine.add_choices(std::vector(copies, request));
    for (RequestId id = first; id < first + copies; ++id) {
      due_[id] = {as_damage_allows(prompt, reply), arrival.scores_prompt ? length - 1 : 0};
    }
    texts_.push_back(joined(prompt, reply));
    return first + copies - 1;
  }

  Rig rig_;
  Capacity capacity_;
  int parallel_;
  std::vector<Tokens> texts_{{}};
  std::map<RequestId, Due> due_;
  Replies replies_;
};

TEST(Accounting, ACrowdInTightMemoryGetsTheRepliesItWouldAloneAndLosesNoPageOrSlot) {
  EngineStatistics totals;
  int pages_from_host = 0;
  EXPECT_TRUE(rc::check([&] {
    const DeviceKind device = *one_in(2).as("on a GPU") ? DeviceKind::cuda : DeviceKind::cpu;
    const bool recurrent = *one_in(2).as("recurrent");
    const int parallel = *from_to(3, 5).as("parallel");
    const Capacity capacity{.context = kContext,
                            .slots = parallel + *from_to(0, 3).as("spare slots"),
                            .pages = *from_to(5, 15).as("pages"),
                            .step_tokens = *from_to(10, 110).as("step tokens"),
                            .host_pages = std::max(*from_to(-8, 16).as("host pages"), 0),
                            .host_slots = *from_to(0, 3).as("host slots")};
    Crowd crowd(device, recurrent, capacity, parallel);
    const auto arrivals = rc::gen::container<std::vector<Arrival>>(any_arrival());
    for (const Arrival& arrival : *rc::gen::scale(0.5, arrivals)) {
      crowd.admit(arrival);
    }
    crowd.check_replies();
    totals.preemptions += crowd.statistics().preemptions;
    totals.reused_tokens += crowd.statistics().reused_tokens;
    totals.kept_drafts += crowd.statistics().kept_drafts;
    pages_from_host += crowd.pages_from_host();
    crowd.check_nothing_lost();
  }));
  EXPECT_GT(totals.preemptions, 20);
  EXPECT_GT(totals.reused_tokens, 1000);
  EXPECT_GT(totals.kept_drafts, 1000);
  EXPECT_GT(pages_from_host, 20);
}

}  // namespace
}  // namespace moerun
