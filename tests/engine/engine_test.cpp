// Scheduling: generation, teacher forcing and the size of the cache.
#include "engine/engine.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/size_text.h"
#include "engine/capacity.h"
#include "engine/teacher_forcing.h"
#include "fake_backend.h"
#include "model/load.h"
#include "requests.h"

namespace moerun {
namespace {

using Steps = std::vector<std::vector<int>>;

constexpr const char* kCheckpoint = "tests/oracle/cases/gpt_oss-mlx";

template <class Work>
void expect_error(const Work& work, std::string_view words) {
  try {
    work();
    ADD_FAILURE() << "no error about " << words;
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).find(words) != std::string_view::npos)
        << error.what();
  }
}

class Generation : public testing::TestWithParam<DeviceKind> {
 protected:
  static constexpr Capacity kCapacity{.context = 200, .slots = 3, .pages = 6, .step_tokens = 16};

  FakeBackend backend{kCapacity};
  Engine engine{backend, GetParam(), kCapacity, FakeBackend::model()};
};

INSTANTIATE_TEST_SUITE_P(Devices, Generation, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

TEST_P(Generation, SplitsThePromptAndNeverRunsPastMaxTokens) {
  const Reply reply = reply_to(engine, request_for(counting(37), 3));
  EXPECT_EQ(reply.tokens, backend.reply(counting(37), 3));
  EXPECT_EQ(reply.finish, Finish::max_tokens);
  EXPECT_EQ(backend.steps, (Steps{{16}, {16}, {5}, {1}, {1}}));
}

TEST_P(Generation, OnlyAGpuHasTheNextStepQueuedWhenATokenArrives) {
  engine.add(request_for(counting(4), 6));
  for (int token = 1; token <= 6; ++token) {
    EXPECT_EQ(engine.advance().tokens.size(), 1U);
    EXPECT_EQ(backend.queued(), GetParam() == DeviceKind::cuda && token < 6 ? 1 : 0);
  }
  EXPECT_FALSE(engine.busy());
}

TEST_P(Generation, NeitherAConstraintNorLogProbabilitiesKeepTheNextStepFromBeingQueued) {
  Request request = dictated(request_for(counting(4), 3), {70, 5, 33});
  request.top_logprobs = 1;
  engine.add(request);
  for (const TokenId token : {70, 5, 33}) {
    const TokenEvent event = engine.advance().tokens.at(0);
    EXPECT_EQ(event.token, token);
    EXPECT_FLOAT_EQ(event.logprobs.chosen, event.logprobs.top.at(0).logprob - 1);
    EXPECT_EQ(backend.queued(), GetParam() == DeviceKind::cuda && token != 33 ? 1 : 0);
  }
}

TEST_P(Generation, AReplyEndsWhereItsConstraintCannotGoOn) {
  const Reply reply = reply_to(engine, dictated(request_for(counting(4), 9, {0}), {70, 5}));
  EXPECT_EQ(reply.tokens.size(), 3U);
  EXPECT_EQ(reply.finish, Finish::dead_end);
}

TEST(Constraint, GivesTheMasksOfDraftsAndEndsWhereItStood) {
  Dictation constraint({1, 2, 3, 4});
  const Tokens drafts{1, 2, 9, 4};
  std::vector<MaskWord> masks(5);
  fill_masks(constraint, drafts, masks);
  EXPECT_EQ(masks, (std::vector<MaskWord>{2, 4, 8, ~0U, ~0U}));
  EXPECT_EQ(allowed_drafts(constraint, drafts), 2);
  EXPECT_TRUE(constraint.accept(1));
}

TEST_P(Generation, AFavouredStopTokenComesRightAfterMinTokens) {
  Request request = request_for(counting(5), 50, {7, 7});
  request.biases = {{7, 100}};
  request.min_tokens = 3;
  EXPECT_EQ(reply_to(engine, request).tokens, joined(backend.reply(counting(5), 3), {7}));
}

TEST_P(Generation, OnlyAHostScoresAPromptInSmallParts) {
  const Capacity capacity{.context = 2000, .slots = 1, .pages = 32, .step_tokens = 2000};
  const ModelDescription model = FakeBackend::model(1 << 14);
  FakeBackend wide(capacity, model);
  Engine scorer(wide, GetParam(), capacity, model);
  Request request = request_for(counting(1100), 1);
  request.prompt_logprobs = true;
  EXPECT_EQ(reply_to(scorer, request).prompt_logprobs.size(), 1099U);
  EXPECT_EQ(wide.steps, (GetParam() == DeviceKind::cuda ? Steps{{1100}} : Steps{{1024}, {76}}));
}

TEST_P(Generation, EndsAtTheContext) {
  for (const int length : {197, 200}) {
    const Reply reply = reply_to(engine, request_for(counting(length), 1000));
    EXPECT_EQ(reply.tokens, backend.reply(counting(length), 201 - length));
    EXPECT_EQ(reply.finish, Finish::context);
  }
}

TEST_P(Generation, EndsAtAStopTokenAndDropsTheStepAfterIt) {
  const Tokens expected = backend.reply(counting(5), 4);
  const Reply reply = reply_to(engine, request_for(counting(5), 50, {7, expected.back()}));
  EXPECT_EQ(reply.tokens, expected);
  EXPECT_EQ(reply.finish, Finish::stop_token);
  EXPECT_EQ(backend.queued(), 0);
}

TEST_P(Generation, ReportsLogitsThatAreNotFinite) {
  backend.damaged_token = backend.reply(counting(5), 2).back();
  const Reply reply = reply_to(engine, request_for(counting(5), 50));
  EXPECT_EQ(reply.tokens.size(), 3U);
  expect_error([&] { require_finite({0, reply.tokens.back(), reply.finish}); }, "not finite");
}

TEST_P(Generation, RefusesWhatCouldNeverRun) {
  expect_error([&] { engine.add(request_for({}, 1)); }, "empty");
  expect_error([&] { engine.add(request_for(counting(201), 1)); }, "context");
  expect_error([&] { engine.add(request_for({1, -1}, 1)); }, "vocabulary");
  expect_error([&] { engine.add(request_for({FakeBackend::kVocabulary}, 1)); }, "vocabulary");
  expect_error([&] { engine.add(request_for({1}, 0)); }, "at least one token");
  EXPECT_FALSE(engine.busy());
}

TEST_P(Generation, ALongPromptDoesNotStallADecodingSequence) {
  engine.add(request_for(counting(2), 4));
  engine.add(request_for(counting(50), 1));
  run_all(engine);
  EXPECT_EQ(backend.steps, (Steps{{2, 14}, {1, 15}, {1, 15}, {1, 6}}));
}

TEST_P(Generation, WithExpertsOnTheHostAReplyGoesOnBetweenThePartsOfAPrompt) {
  Capacity capacity{.context = 9000, .slots = 3, .pages = 200, .step_tokens = 4000};
  capacity.stages = {{{0, 1}, 4}};
  FakeBackend wide(capacity);
  Engine shared(wide, GetParam(), capacity, FakeBackend::model());
  shared.add(request_for({1}, 40));
  shared.add(request_for(counting(9000), 1));
  run_all(shared);
  Steps expected{{1, 3999}, {1, 2048}};
  expected.insert(expected.end(), 32, {1});
  expected.push_back({1, 2048});
  expected.insert(expected.end(), 5, {1});
  expected.push_back({905});
  EXPECT_EQ(wide.steps, expected);
}

TEST_P(Generation, AShortPromptPassesALongOneWhichKeepsAQuarter) {
  engine.add(request_for(counting(60), 1));
  engine.add(request_for(counting(20), 1));
  run_all(engine);
  EXPECT_EQ(backend.steps, (Steps{{4, 12}, {8, 8}, {16}, {16}, {16}}));
}

TEST_P(Generation, APromptTakesWholeStepsOnlyWhileNothingDecodes) {
  const Capacity capacity{.context = 9000, .slots = 2, .pages = 200, .step_tokens = 4000};
  FakeBackend wide(capacity);
  Engine shared(wide, GetParam(), capacity, FakeBackend::model());
  shared.add(request_for({1}, 2));
  shared.add(request_for(counting(9000), 1));
  run_all(shared);
  const int prompt_tokens = GetParam() == DeviceKind::cuda ? 1024 : 64;
  EXPECT_EQ(wide.steps[1], (std::vector{1, prompt_tokens}));
  EXPECT_EQ(wide.steps[2], std::vector{std::min(4000, 5001 - prompt_tokens)});
}

TEST_P(Generation, TakesPagesAsRepliesGrowAndPreemptsTheYoungest) {
  for (int first = 0; first < 3; ++first) {
    engine.add(request_for({first}, 200));
  }
  Replies replies;
  advance(engine, replies);
  EXPECT_EQ(engine.statistics().running, 3);
  EXPECT_EQ(engine.statistics().pages_used, 3);
  while (engine.statistics().preemptions == 0) {
    advance(engine, replies);
  }
  EXPECT_EQ(engine.statistics().waiting, 1);
  EXPECT_EQ(replies[2].tokens.size(), 128U);
  for (const auto& [id, reply] : run_all(engine, replies)) {
    EXPECT_EQ(reply.tokens, backend.reply(Tokens{static_cast<TokenId>(id)}, 200));
  }
  EXPECT_EQ(engine.statistics().generated_tokens, 600);
}

TEST_P(Generation, ARequestWithManyChoicesGivesUpPlacesToOthers) {
  engine.add_choices(std::vector(20, request_for({1}, 50)));
  Replies replies;
  advance(engine, replies);
  EXPECT_EQ(engine.statistics().running, 3);
  const RequestId first = engine.add(request_for({2}, 5));
  const RequestId second = engine.add(request_for({3}, 5));
  for (int step = 0; step < 7; ++step) {
    advance(engine, replies);
  }
  EXPECT_EQ(replies[first].tokens, backend.reply(Tokens{2}, 5));
  EXPECT_EQ(replies[second].tokens, backend.reply(Tokens{3}, 5));
  replies = run_all(engine, replies);
  for (RequestId id = 0; id < first; ++id) {
    EXPECT_EQ(replies[id].tokens, backend.reply(Tokens{1}, 50));
  }
}

TEST_P(Generation, RequestsTakeTurnsAtOnePlace) {
  Engine narrow(backend, GetParam(), kCapacity, FakeBackend::model(), 1);
  narrow.add_choices(std::vector(3, request_for({1}, 2)));
  narrow.add_choices(std::vector(2, request_for({2}, 2)));
  narrow.add(request_for({3}, 2));
  run_all(narrow);
  EXPECT_EQ(backend.prompts, (std::vector<Tokens>{{1}, {2}, {3}, {1}, {2}, {1}}));
}

Device reference_device(std::int64_t free_bytes = std::int64_t{1} << 40) {
  Device device;
  device.free_bytes = free_bytes;
  return device;
}

// Checks every row, and returns the steps.
Steps force(const std::vector<int>& lengths, const ForcingSchedule& schedule) {
  std::vector<Tokens> sequences;
  sequences.reserve(lengths.size());
  for (const int length : lengths) {
    sequences.push_back(counting(length, length));
  }
  ModelDescription model;
  model.max_context = 2000;
  constexpr int kVocabulary = 50;
  const Capacity capacity =
      plan_capacity(reference_device(), model, forcing_demand(sequences, schedule));
  FakeBackend backend(capacity, FakeBackend::model(kVocabulary));
  std::vector<int> seen(lengths.size());
  force_tokens(backend, capacity, kVocabulary, sequences, schedule,
               [&](int sequence, int position, std::span<const float> logits) {
                 EXPECT_EQ(position, seen[sequence]++);
                 const auto history = std::span(sequences[sequence]).first(position + 1);
                 EXPECT_EQ(logits[backend.reply(history, 1)[0]], 1);
                 return true;
               });
  EXPECT_EQ(seen, lengths);
  return backend.steps;
}

TEST(TeacherForcing, FeedsExactlyTheWidthsAskedFor) {
  EXPECT_EQ(force({14}, {.prefill = 7, .width = 3}), (Steps{{7}, {3}, {3}, {1}}));
  EXPECT_EQ(force({5}, {.prefill = 9}), (Steps{{5}}));
  EXPECT_EQ(force({1100}, {.prefill = 600, .width = 499}), (Steps{{512}, {88}, {499}, {1}}));
}

TEST(TeacherForcing, TheNextSequenceTakesTheSlotOfOneThatEnds) {
  EXPECT_EQ(force({150, 70, 130}, {.width = 60, .batch = 2}),
            (Steps{{60, 60}, {60, 10}, {30, 60}, {60}, {10}}));
  EXPECT_EQ(force({400, 301}, {.width = 300, .batch = 8}), (Steps{{300}, {100, 300}, {1}}));
}

TEST(CapacityPlan, TakesNoMoreThanTheJobNeeds) {
  const ModelDescription model = load_checkpoint(kCheckpoint);
  const Capacity capacity = plan_capacity(
      reference_device(), model, {.positions = {100, 10}, .growth = 30, .step_tokens = 110});
  EXPECT_EQ(capacity.context, 130);
  EXPECT_EQ(capacity.slots, 2);
  EXPECT_EQ(capacity.pages, 4);
  EXPECT_EQ(capacity.step_tokens, 110);
}

TEST(CapacityPlan, TheContextIsTheUsersOrTheModelsOrWhatFits) {
  const ModelDescription model = load_checkpoint(kCheckpoint);
  Demand demand{.positions = {10}, .growth = kMaxContext};
  const Capacity full = plan_capacity(reference_device(), model, demand);
  EXPECT_EQ(full.context, model.max_context);

  const Device small = reference_device(memory_need(reference_device(), model, full).total() / 2);
  const Capacity fitted = plan_capacity(small, model, demand);
  EXPECT_GT(fitted.context, model.max_context / 4);
  EXPECT_NO_THROW(require_memory(small, model, fitted));

  demand.context = model.max_context;
  expect_error([&] { require_memory(small, model, plan_capacity(small, model, demand)); },
               size_text(small.free_bytes) + " free");
  demand.context = 9;
  expect_error([&] { plan_capacity(small, model, demand); }, "context of 9");
}

TEST(CapacityPlan, AServerGetsOnePoolAndSlotsForSnapshotsIfItsModelNeedsThem) {
  const ModelDescription windowed = load_checkpoint(kCheckpoint);
  Demand demand = serving_demand(4);
  demand.context = 6400;
  const Capacity roomy = plan_capacity(reference_device(), windowed, demand);
  EXPECT_EQ(roomy.context, 6400);
  EXPECT_EQ(roomy.pages, 500);
  EXPECT_EQ(roomy.slots, 24);
  const ModelDescription plain = load_checkpoint("tests/oracle/cases/qwen3_moe-mlx");
  EXPECT_EQ(plan_capacity(reference_device(), plain, demand).slots, 4);
}

TEST(CapacityPlan, AServerOnAHostLeavesMemoryToOtherPrograms) {
  const ModelDescription model = load_checkpoint("tests/oracle/cases/qwen3_5_moe-mlx");
  for (const std::int64_t free_bytes : {std::int64_t{100} << 20, std::int64_t{1} << 40}) {
    const Device device = reference_device(free_bytes);
    const Capacity capacity = plan_capacity(device, model, serving_demand(8));
    EXPECT_GE(capacity.pages * kPageTokens, capacity.context);
    EXPECT_GE(capacity.slots, 10);
    EXPECT_EQ(capacity.context == model.max_context, free_bytes > 1e9);
    EXPECT_LE(memory_need(device, model, capacity).total(), std::min(0.55 * free_bytes, 2.2e9));
  }
}

TEST(CapacityPlan, RecurrentStatesLeaveRoomForAContext) {
  const ModelDescription model = load_checkpoint("tests/oracle/cases/qwen3_5_moe-mlx");
  const Device device = reference_device(100 << 20);
  const Capacity capacity = plan_capacity(device, model, serving_demand(100'000));
  EXPECT_GT(capacity.context, 1000);
  EXPECT_GT(capacity.slots, 8);
  EXPECT_NO_THROW(require_memory(device, model, capacity));
}

}  // namespace
}  // namespace moerun
