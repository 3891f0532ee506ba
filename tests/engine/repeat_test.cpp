// A request that is repeated on an idle engine gets the same tokens, on a backend whose values
// depend on the shapes of the steps that computed them.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "generators.h"
#include "rig.h"

namespace moerun {
namespace {

constexpr int kContext = 5 * kPageTokens;

// Requests that share much of their text, and branch off near the ends of pages and of each other.
class Requests {
 public:
  Request any() {
    Tokens prompt = *rc::gen::elementOf(texts_);
    if (*one_in(2)) {
      const int page_end = *from_to(0, 4) * kPageTokens + *from_to(-1, 1);
      const int length = *one_in(2) ? page_end : *from_to(0, kContext);
      prompt.resize(std::clamp<int>(length, 0, std::ssize(prompt)));
    }
    const int more = prompt.empty() || *one_in(2) ? *from_to(1, 90) : 0;
    prompt = joined(prompt, counting(more, *from_to(0, 1)));
    prompt.resize(std::min<int>(std::ssize(prompt), kContext));
    Request request = reusing(request_for(prompt, *from_to(1, 140)));
    for (int count = *from_to(0, 3); count > 0; --count) {
      request.snapshot_positions.push_back(std::ssize(prompt) - *from_to(0, 70));
      request.message_ends.push_back(*from_to(0, kContext));
    }
    request.stop_tokens = counting(*from_to(0, 30));
    request.top_logprobs = *one_in(8) ? std::optional(0) : std::nullopt;
    request.prompt_logprobs = *one_in(12);
    // Under this rounding no draft would be right.
    request.simulated_acceptance = *one_in(2) ? std::optional(0.7) : std::nullopt;
    texts_.push_back(prompt);
    return request;
  }

  void note_reply(const Request& request, const Tokens& reply) {
    texts_.push_back(joined(request.prompt, reply));
  }

 private:
  std::vector<Tokens> texts_{counting(kContext)};
};

// Leaves the cache as overlapping, cancelled and preempted requests do.
void fill_cache(Engine& engine, Requests& requests) {
  std::map<RequestId, Request> sent;
  Replies replies;
  for (int count = *from_to(0, 8); count > 0; --count) {
    const Request request = requests.any();
    const RequestId id = engine.add(request);
    sent[id] = request;
    for (int steps = *from_to(0, 6); steps > 0; --steps) {
      advance(engine, replies);
    }
    if (*one_in(4)) {
      engine.cancel(id);
    }
  }
  for (const auto& [id, reply] : run_all(engine, replies)) {
    requests.note_reply(sent[id], reply.tokens);
  }
}

std::vector<Tokens> replies_to(Engine& engine, const Request& request, int copies = 1) {
  engine.add_choices(std::vector(copies, request));
  std::vector<Tokens> choices;
  for (const auto& [id, reply] : run_all(engine)) {
    choices.push_back(reply.tokens);
  }
  return choices;
}

Rig any_rig(int parallel, int spare_slots, int pages, int host_pages = 0, int host_slots = 0) {
  const DeviceKind device = *one_in(4).as("on a CPU") ? DeviceKind::cpu : DeviceKind::cuda;
  const bool recurrent = *one_in(2).as("recurrent");
  const Capacity capacity{.context = kContext,
                          .slots = parallel + spare_slots,
                          .pages = pages,
                          .step_tokens = *from_to(10, 200).as("step tokens"),
                          .host_pages = host_pages,
                          .host_slots = host_slots};
  return {device, recurrent, capacity, parallel, any_drafts()};
}

TEST(Repeat, TheFakeBackendTellsStepsOfOtherShapesApart) {
  const auto reply_in_steps_of = [](int tokens) {
    Rig rig(DeviceKind::cuda, false, {kContext, 1, 5, tokens}, 1);
    rig.backend.rounds_by_shape = true;
    return reply_to(rig.engine, request_for(counting(100), 5)).tokens;
  };
  EXPECT_EQ(reply_in_steps_of(60), reply_in_steps_of(60));
  EXPECT_NE(reply_in_steps_of(60), reply_in_steps_of(70));
}

TEST(Repeat, GetsTheSameTokensWhateverWasCachedAndHoweverTightTheMemory) {
  EXPECT_TRUE(rc::check([] {
    // A model that needs snapshots is always planned with spare slots.
    Rig rig = any_rig(*from_to(1, 3), *from_to(1, 4), *from_to(5, 14),
                      std::max(*from_to(-8, 16), 0), *from_to(0, 3));
    rig.backend.rounds_by_shape = true;
    Requests requests;
    for (int round = 0; round < 4; ++round) {
      fill_cache(rig.engine, requests);
      const Request request = requests.any();
      const std::vector<Tokens> first = replies_to(rig.engine, request);
      RC_ASSERT(replies_to(rig.engine, request) == first);
      RC_ASSERT(replies_to(rig.engine, request) == first);
      requests.note_reply(request, first.front());
    }
  }));
}

TEST(Repeat, SoDoSeveralRequestsWithSeveralChoicesWhileTheCacheHoldsThem) {
  EXPECT_TRUE(rc::check([] {
    const bool is_card_small = *one_in(2);
    Rig rig = is_card_small ? any_rig(3, 3, 20, 300, 200) : any_rig(3, 120, 200);
    rig.backend.rounds_by_shape = true;
    Requests requests;
    fill_cache(rig.engine, requests);
    std::vector<std::tuple<Request, int, std::vector<Tokens>>> firsts;
    for (int count = 0; count < 5; ++count) {
      const Request request = requests.any();
      const int copies = *from_to(1, 4);
      firsts.emplace_back(request, copies, replies_to(rig.engine, request, copies));
    }
    for (const auto& [request, copies, first] : firsts) {
      RC_ASSERT(replies_to(rig.engine, request, copies) == first);
    }
  }));
}

}  // namespace
}  // namespace moerun
