// In every family and on every device, a request's reply does not depend on its company, on a
// preemption, on a cached prefix or on drafts: not at all on `reference`, and only by rounding
// elsewhere.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <string>
#include <tuple>

#include "backend/device.h"
#include "base/error.h"
#include "base/files.h"
#include "checkpoint/config.h"
#include "engine/prefix_tree.h"
#include "model/load.h"
#include "requests.h"
#include "scripted_head.h"

namespace moerun {
namespace {

constexpr int kReplyTokens = 10;

// Both give a windowed layer its rings.
constexpr Capacity kRoomy{.context = 256, .slots = 18, .pages = 64, .step_tokens = 32};
constexpr Capacity kTight{.context = 256, .slots = 2, .pages = 5, .step_tokens = 32};
constexpr int kHostPages = 12;
constexpr int kHostSlots = 4;

// Of values whose mean is taken away.
double root_mean_square(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double sum = 0;
  for (const double value : values) {
    sum += std::pow(value - mean, 2);
  }
  return std::sqrt(sum / count);
}

// Over the likeliest tokens that both have. Over the spread of all logits, it is the oracle's
// error.
double distance(const Logprobs& got, const Logprobs& expected) {
  std::vector<double> differences;
  for (const Candidate& candidate : got.top) {
    const auto same = std::ranges::find(expected.top, candidate.token, &Candidate::token);
    if (same != expected.top.end()) {
      differences.push_back(candidate.logprob - same->logprob);
    }
  }
  return 2 * differences.size() < got.top.size() ? INFINITY : root_mean_square(differences);
}

// Forbids every third token, and other ones after each.
class Sieve final : public Constraint {
 public:
  void fill_mask(std::span<MaskWord> mask) override {
    std::ranges::fill(mask, 0);
    for (TokenId token = 0; token < std::ssize(mask) * kMaskWordBits; ++token) {
      mask[token / kMaskWordBits] |= (allows(token) ? 1U : 0U) << token % kMaskWordBits;
    }
  }

  bool accept(TokenId token) override {
    const bool is_allowed = allows(token);
    accepted_ += is_allowed ? 1 : 0;
    return is_allowed;
  }

  void take_back(int tokens) override { accepted_ -= tokens; }

 private:
  [[nodiscard]] bool allows(TokenId token) const { return (token + accepted_) % 3 != 0; }

  int accepted_ = 0;
};

class Families : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [family, device_name] = GetParam();
    try {
      device_ = find_device(device_name, 1);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    std::filesystem::path folder = "tests/oracle/cases/" + family + "-mlx";
    if (!std::filesystem::exists(folder)) {
      folder = MOERUN_FAMILY_CASES "/" + family + "-hf";
    }
    folder_ = folder;
    model_ = load_checkpoint(folder, std::nullopt, kRoomy.context);
    std::ifstream listed(folder / "ids.txt");
    ids_.assign(std::istream_iterator<TokenId>(listed), {});
    const Config limits = Config(folder / "limits.json").section("short");
    limit_ =
        is_exact() ? 0 : limits.section(device_name == "cpu" ? "cpu" : "gpu").positive("worst");
    const KernelPolicy policy = make_policy(device_.kind, device_.best_tier, {});
    roomy_ = make_backend(device_, model_, kRoomy, policy);
    tight_ = make_backend(device_, model_, with_room_on_host(), policy);
    Request request = request_for(ids(62), 1);
    request.prompt_logprobs = true;
    request.read_prompt_logits = [this](int /*position*/, std::span<const float> logits) {
      spread_ = root_mean_square({logits.begin(), logits.end()});
    };
    alone(request);
  }

  [[nodiscard]] bool is_exact() const { return device_.kind == DeviceKind::reference; }

  // A host backend has no other memory, so further pages and slots stand in for it.
  [[nodiscard]] Capacity with_room_on_host() const {
    Capacity capacity = kTight;
    (is_gpu(device_.kind) ? capacity.host_pages : capacity.pages) += kHostPages;
    (is_gpu(device_.kind) ? capacity.host_slots : capacity.slots) += kHostSlots;
    return capacity;
  }

  // Each starts with an empty cache, and queues steps ahead as on a GPU.
  Engine roomy() { return {*roomy_, DeviceKind::cuda, kRoomy, model_, 16}; }
  Engine tight() { return {*tight_, DeviceKind::cuda, kTight, model_}; }

  [[nodiscard]] Tokens ids(int length) const { return {ids_.begin(), ids_.begin() + length}; }

  // The oracle's ids keep every router far from a tie.
  [[nodiscard]] Request probe(Tokens prompt, bool scored = true) const {
    Request request = reusing(request_for(std::move(prompt), kReplyTokens));
    request.sampling = {.temperature = 0.9F,
                        .top_k = 50,
                        .repetition_penalty = 1.2F,
                        .frequency_penalty = -1.5F,
                        .seed = 7};
    request.top_logprobs = scored ? std::optional(kMaxTopLogprobs) : std::nullopt;
    return request;
  }

  Reply alone(Request request) {
    Engine engine = roomy();
    request.reuse_prefix = false;
    return reply_to(engine, std::move(request));
  }

  // An older request takes the last page just before this one, of 62 tokens, needs its second.
  Reply preempted(const Request& request) { return preempted(request, tight()); }

  static Reply preempted(const Request& request, Engine engine) {
    Replies replies;
    const RequestId older = engine.add(request_for(counting(190), 20));
    while (replies[older].tokens.empty()) {
      advance(engine, replies);
    }
    const RequestId id = engine.add(request);
    replies = run_all(engine, replies);
    EXPECT_EQ(engine.statistics().preemptions, 1);
    return replies[id];
  }

  // Rounding may send a drawn token to another expert, or draw another token. So a fast device's
  // replies are compared while they are the same, and after the first token by their median.
  void expect_same(const Reply& got, const Reply& expected, const char* what) const {
    SCOPED_TRACE(what);
    ASSERT_EQ(std::ssize(got.tokens), kReplyTokens);
    if (is_exact()) {
      ASSERT_EQ(got.tokens, expected.tokens);
    }
    if (got.logprobs[0].top.empty()) {
      return;
    }
    std::vector<double> errors(
        std::min(common_length(got.tokens, expected.tokens) + 1, kReplyTokens));
    for (std::size_t index = 0; index < errors.size(); ++index) {
      errors[index] = distance(got.logprobs[index], expected.logprobs[index]) / spread_;
    }
    EXPECT_LE(errors[0], limit_);
    std::ranges::sort(errors);
    EXPECT_LE(is_exact() ? errors.back() : errors[(errors.size() - 1) / 2], limit_);
  }

  void check_company(const Reply& expected) {
    Engine engine = roomy();
    std::vector<RequestId> probes;
    for (int index = 0; index < 16; ++index) {
      if (index % 8 == 3) {
        Request request = probe(ids(62), probes.empty());
        request.reuse_prefix = false;
        probes.push_back(engine.add(request));
      } else {
        engine.add(reusing(request_for(counting(1 + index, 9 * index), 3 + index % 5)));
      }
    }
    Replies replies = run_all(engine);
    for (const RequestId id : probes) {
      expect_same(replies[id], expected, "among 15 others");
    }
  }

  void check_preemption(const Reply& expected) {
    expect_same(preempted(probe(ids(62))), expected, "resumed from the cache");
    // The penalty repeats the first token, unless the backend's sampler has forgotten it.
    Request request = request_for(ids(62), kReplyTokens);
    request.sampling.presence_penalty = -1000;
    const Tokens repeated = preempted(request).tokens;
    EXPECT_EQ(repeated, Tokens(kReplyTokens, repeated.at(0)));
    if (is_exact()) {
      request = probe(ids(62), false);
      request.reuse_prefix = false;
      expect_same(preempted(request), expected, "computed again");
    }
  }

  // The second request repeats the last steps of the first, on copies of its page and state. So
  // every device gives the same bits.
  Reply check_repetition() {
    Engine engine = roomy();
    Reply first = reply_to(engine, probe(ids(80)));
    const Reply second = reply_to(engine, probe(ids(80)));
    EXPECT_EQ(second.cached, 79);
    EXPECT_EQ(second.tokens, first.tokens);
    EXPECT_EQ(distance(second.logprobs.back(), first.logprobs.back()), 0);
    return first;
  }

  // The same holds after other requests have taken every page and slot.
  void check_return_from_host() {
    Capacity capacity = kTight;
    capacity.host_pages = kHostPages;
    capacity.host_slots = kHostSlots;
    Engine engine(*tight_, DeviceKind::cuda, capacity, model_);
    const Reply first = reply_to(engine, probe(ids(80)));
    engine.add(request_for(counting(130), 1));
    engine.add(request_for(counting(70), 1));
    run_all(engine);
    ASSERT_EQ(engine.statistics().pages_cached, 0);
    const Reply second = reply_to(engine, probe(ids(80)));
    EXPECT_EQ(second.cached, 79);
    EXPECT_EQ(second.tokens, first.tokens);
    EXPECT_EQ(distance(second.logprobs.back(), first.logprobs.back()), 0);
  }

  void check_branches(const Reply& expected) {
    Engine engine = roomy();
    reply_to(engine, reusing(request_for(joined(ids(70), counting(9, ids_[70] ^ 1)), 3), {70}));
    const Reply branch = reply_to(engine, probe(ids(80)));
    EXPECT_EQ(branch.cached, 70);
    expect_same(branch, expected, "from a cached prefix");
    if (is_exact()) {
      Request request = probe(ids(80), false);
      request.stop_tokens = {expected.tokens[4]};
      const Tokens next = joined(joined(ids(80), reply_to(engine, request).tokens), {1, 2});
      const Reply reply = reply_to(engine, probe(next));
      EXPECT_GE(reply.cached, std::ssize(next) - 2);
      expect_same(reply, alone(probe(next)), "from the end of a reply");
    }
  }

  // The oracle's ids, in steps that end in every number of wrong drafts.
  void check_logits_after_wrong_drafts() {
    const std::string file = read_file(folder_ / "logits.npy");
    const std::size_t width = model_.vocab_size;
    std::vector<float> oracle(ids_.size() * width);
    const std::size_t bytes = std::span(oracle).size_bytes();
    std::memcpy(oracle.data(), &file.at(file.size() - bytes), bytes);
    const Config limits = Config(folder_ / "limits.json").section("short");
    const double limit =
        limits.section(is_gpu(device_.kind) ? "gpu" : device_kind_name(device_.kind))
            .positive("worst");
    const std::vector pages{3, 1};
    for (int position = 0, round = 0; position + kMaxDrafts < std::ssize(ids_); ++round) {
      const int right = 1 + round % (kMaxDrafts + 1);
      Tokens fed = counting(kMaxDrafts + 1, position);
      std::copy_n(&ids_[position], right, fed.begin());
      const StepSequence part{1, position, fed, pages, StepOutput::logits, kMaxDrafts};
      roomy_->submit({&part, 1});
      const std::vector<float> logits = roomy_->collect().logits;
      for (int row = 0; row < right; ++row, ++position) {
        double squares = 0;
        double error = 0;
        for (std::size_t token = 0; token < width; ++token) {
          const double expected = oracle[position * width + token];
          squares += expected * expected;
          error += std::pow(logits[row * width + token] - expected, 2);
        }
        EXPECT_LE(std::sqrt(error / squares), limit) << "at position " << position;
      }
    }
  }

  // Drafts cost such an engine nothing, so it takes as many as it can.
  Engine drafting(ScriptedHead& head, const Capacity& capacity = kRoomy) {
    return {head, DeviceKind::cuda, capacity, model_, 16, {DraftMode::mtp, true}};
  }

  // The first wrong draft of a step comes at each place in turn, and at last there is none.
  void check_every_rejection(Request request) {
    constexpr int kTokens = 37;
    request.max_tokens = kTokens;
    const Reply expected = alone(request);
    ScriptedHead head(*roomy_, joined(request.prompt, expected.tokens),
                      {63, 65, 68, 72, 77, 83, 90});
    Engine engine = drafting(head);
    const Reply reply = reply_to(engine, request);
    const EngineStatistics counts = engine.statistics();
    ASSERT_EQ(std::ssize(reply.tokens), kTokens);
    if (is_exact()) {
      EXPECT_EQ(reply.tokens, expected.tokens);
      EXPECT_EQ(reply.logprobs.back().chosen, expected.logprobs.back().chosen);
      EXPECT_EQ(counts.kept_drafts, 28);
      EXPECT_TRUE(request.make_constraint || counts.drafts == 8 * kMaxDrafts) << counts.drafts;
    }
    const Reply repeat = reply_to(engine, request);
    EXPECT_EQ(repeat.cached, 61);
    EXPECT_EQ(repeat.tokens, reply.tokens);
  }

  void check_drafts_among_others() {
    const Request request = probe(ids(62));
    const Reply expected = alone(request);
    const Tokens text = joined(request.prompt, expected.tokens);
    {
      ScriptedHead head(*roomy_, text, {65, 66});
      Engine engine = drafting(head);
      engine.add(request_for(counting(3), 12));
      const RequestId id = engine.add(request);
      engine.add(request_for(counting(9), 5));
      expect_same(run_all(engine)[id], expected, "among others");
      // It stops among drafts that were right, and the next turn goes on from there.
      Request stopping = request;
      stopping.stop_tokens = {expected.tokens[6]};
      const Tokens next = joined(joined(ids(62), reply_to(engine, stopping).tokens), {1, 2});
      const Reply reply = reply_to(engine, probe(next));
      EXPECT_GE(reply.cached, std::ssize(next) - 3);
      if (is_exact()) {
        expect_same(reply, alone(probe(next)), "from the end of a reply");
      }
    }
    ScriptedHead head(*tight_, text, {67});
    expect_same(preempted(request, drafting(head, kTight)), expected, "after preemption");
  }

 private:
  Device device_;
  std::filesystem::path folder_;
  ModelDescription model_;
  Tokens ids_;
  double limit_ = 0;
  double spread_ = 0;  // Of the logits after a prompt.
  std::unique_ptr<Backend> roomy_;
  std::unique_ptr<Backend> tight_;
};

INSTANTIATE_TEST_SUITE_P(
    , Families,
    testing::Combine(testing::Values("gpt_oss", "granitemoe", "granitemoehybrid", "lfm2_moe",
                                     "llama", "llama4", "mixtral", "phimoe", "qwen3_5_moe",
                                     "qwen3_moe", "gemma4", "glm4_moe", "minimax_m2", "nemotron_h",
                                     "qwen3_next", "qwen4_exp"),
                     testing::Values("reference", "cpu", "cuda")),
    [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

TEST_P(Families, AReplyIsTheSameInCompanyAfterPreemptionAndFromACachedPrefix) {
  const Reply expected = alone(probe(ids(62)));
  check_company(expected);
  check_preemption(expected);
  check_branches(check_repetition());
  check_return_from_host();
}

TEST_P(Families, DraftsChangeNoReply) {
  check_logits_after_wrong_drafts();
  check_every_rejection(reusing(request_for(ids(62), 1)));
  Request constrained = probe(ids(62));
  constrained.make_constraint = [] { return std::make_unique<Sieve>(); };
  check_every_rejection(constrained);
  check_drafts_among_others();
}

// Tests on a GPU skip what it refuses, so this holds the list of those.
TEST(DeviceThatRuns, IsTheGpuForEveryConfig) {
  const Device card = imagined_device(std::int64_t{24} << 30);
  for (const auto& file : std::filesystem::directory_iterator("configs")) {
    const Device device = device_that_runs(load_synthetic(file.path(), 8), card);
    EXPECT_EQ(device.kind, card.kind) << file.path() << device.why_no_gpu;
  }
}

TEST(DeviceThatRuns, IsTheCpuForAShapeThatAGpuRefuses) {
  ModelDescription model = load_synthetic("configs/smollm2-135m-instruct.json", 1);
  std::get<Attention>(model.blocks[0].branches[0].operation).head_size = 80;
  const Device device = device_that_runs(model, imagined_device(std::int64_t{24} << 30));
  EXPECT_EQ(device.kind, DeviceKind::cpu);
  EXPECT_TRUE(device.why_no_gpu.ends_with("head_dim is 80")) << device.why_no_gpu;
}

}  // namespace
}  // namespace moerun
