// The C interface, through the shared library, on one of the oracle's tiny checkpoints.
#include <gmock/gmock.h>
#include <moerun.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <future>
#include <string>
#include <thread>
#include <vector>

namespace {

using testing::HasSubstr;

constexpr const char* kCase = "tests/oracle/cases/qwen3_moe-mlx";
constexpr int kContext = 96;

using Listener = std::function<int(const moerun_event&)>;

struct Outcome {
  moerun_status status = MOERUN_OK;
  std::string text;
  int events = 0;
  moerun_event last{};  // Its pointers dangle.
  Listener listener;
};

int record(const moerun_event* event, void* user) {
  auto& outcome = *static_cast<Outcome*>(user);
  outcome.text.append(event->text, event->length);
  outcome.last = *event;
  ++outcome.events;
  return outcome.listener ? outcome.listener(*event) : 0;
}

moerun_load_options load_options() {
  moerun_load_options options{};
  options.size = sizeof options;
  options.device = "reference";
  options.threads = 1;
  options.context = kContext;
  return options;
}

void expect_refusal(moerun_status status, const char* cause) {
  EXPECT_EQ(status, MOERUN_BAD_ARGUMENT) << cause;
  EXPECT_THAT(moerun_last_error(), HasSubstr(cause));
}

class Api : public testing::Test {
 protected:
  void SetUp() override {
    const moerun_load_options load = load_options();
    ASSERT_EQ(moerun_load(kCase, &load, &model_), MOERUN_OK) << moerun_last_error();
    options_.size = sizeof options_;
    ASSERT_EQ(moerun_default_options(model_, &options_), MOERUN_OK);
    options_.max_tokens = 24;
    options_.temperature = 5;
    options_.seed = 2;
  }
  void TearDown() override { moerun_free(model_); }

  Outcome generate(const char* prompt = "Hello", moerun_prompt_kind kind = MOERUN_PROMPT_RAW,
                   Listener listener = {}) const {
    Outcome outcome;
    outcome.listener = std::move(listener);
    outcome.status = moerun_generate(model_, kind, prompt, &options_, record, &outcome);
    return outcome;
  }
  Outcome generate(Listener listener) const {
    return generate("Hello", MOERUN_PROMPT_RAW, std::move(listener));
  }

  moerun_model* model_ = nullptr;
  moerun_generate_options options_{};
};

TEST_F(Api, DescribesTheModel) {
  const moerun_info* info = moerun_model_info(model_);
  EXPECT_STREQ(info->name, "qwen3_moe-mlx");
  EXPECT_THAT(info->device, testing::StartsWith("reference: "));
  EXPECT_STREQ(info->why_no_gpu, "");
  EXPECT_EQ(info->context, kContext);
}

TEST_F(Api, HoldsTheAnswerToASchema) {
  options_.schema = R"({"enum": ["a b"]})";
  const Outcome outcome = generate();
  EXPECT_EQ(outcome.text, R"("a b")");
  EXPECT_EQ(outcome.last.finish, MOERUN_FINISH_STOP);
  options_.schema = R"({"type": 3})";
  expect_refusal(generate().status, "schema: type is 3");
}

TEST_F(Api, TokenizesAndDetokenizesWithinTheRoomGiven) {
  std::array<int32_t, 6> tokens{};
  tokens.fill(-7);
  std::size_t count = 0;
  ASSERT_EQ(moerun_tokenize(model_, "né ok", 0, tokens.data(), 2, &count), MOERUN_OK);
  EXPECT_EQ(count, 6);
  EXPECT_EQ(tokens[2], -7);
  ASSERT_EQ(moerun_tokenize(model_, "né ok", 0, tokens.data(), 6, &count), MOERUN_OK);

  std::array<char, 7> text{};
  text.fill('x');
  std::size_t length = 0;
  ASSERT_EQ(moerun_detokenize(model_, tokens.data(), 6, text.data(), 4, &length), MOERUN_OK);
  EXPECT_EQ(length, 6);
  EXPECT_STREQ(text.data(), "né");
  EXPECT_EQ(text[4], 'x');
  ASSERT_EQ(moerun_detokenize(model_, tokens.data(), 6, text.data(), 7, &length), MOERUN_OK);
  EXPECT_STREQ(text.data(), "né ok");
}

TEST_F(Api, EndsAReplyWithItsCountsAndReusesItsPrompt) {
  const Outcome first = generate();
  EXPECT_EQ(first.status, MOERUN_OK);
  EXPECT_EQ(first.last.kind, MOERUN_EVENT_END);
  EXPECT_EQ(first.last.finish, MOERUN_FINISH_MAX_TOKENS);
  EXPECT_EQ(first.last.prompt_tokens, 5);
  EXPECT_EQ(first.last.cached_tokens, 0);
  EXPECT_EQ(first.last.reply_tokens, 24);
  const Outcome second = generate();
  EXPECT_EQ(second.text, first.text);
  EXPECT_EQ(second.last.cached_tokens, 4);
  EXPECT_EQ(generate(std::string(kContext - 2, 'a').c_str()).last.finish, MOERUN_FINISH_CONTEXT);
}

TEST_F(Api, DrawsANewSeedForEachCallByDefault) {
  ASSERT_EQ(moerun_default_options(model_, &options_), MOERUN_OK);
  options_.temperature = 100;
  options_.max_tokens = 24;
  EXPECT_NE(generate().text + generate().text, generate().text + generate().text);
}

TEST_F(Api, EndsBeforeAStopString) {
  const std::string whole = generate().text;
  const std::size_t letter = whole.find_first_of("abcdefghijklmnopqrstuvwxyz");
  ASSERT_NE(letter, whole.npos);
  const std::string stop = whole.substr(letter, 1);
  const std::array<const char*, 3> stops{"never", stop.c_str(), nullptr};
  options_.stops = stops.data();
  const Outcome outcome = generate();
  EXPECT_EQ(outcome.text, whole.substr(0, letter));
  EXPECT_EQ(outcome.last.finish, MOERUN_FINISH_STOP);
}

TEST_F(Api, AMessageIsAChatOfOneTurn) {
  const Outcome message = generate("Say \"hi\"", MOERUN_PROMPT_MESSAGE);
  const char* request = R"({"messages": [{"role": "user", "content": "Say \"hi\""}]})";
  EXPECT_EQ(message.status, MOERUN_OK);
  EXPECT_GT(message.last.prompt_tokens, 8);
  EXPECT_EQ(generate(request, MOERUN_PROMPT_CHAT).text, message.text);
}

TEST_F(Api, ScoresAreTheLogSoftmaxOfTheLogits) {
  const std::array<int32_t, 4> tokens{5, 99, 17, 42};
  const int vocab_size = moerun_model_info(model_)->vocab_size;
  std::vector<float> logits(tokens.size() * vocab_size + 1, -7);
  std::array<float, 4> logprobs{0, 0, 0, -7};
  ASSERT_EQ(moerun_score(model_, tokens.data(), 4, logprobs.data(), logits.data()), MOERUN_OK);
  for (int row = 0; row < 3; ++row) {
    double mass = 0;
    for (int token = 0; token < vocab_size; ++token) {
      mass += std::exp(double{logits[row * vocab_size + token]});
    }
    EXPECT_NEAR(logprobs[row], logits[row * vocab_size + tokens[row + 1]] - std::log(mass), 1e-5);
  }
  EXPECT_EQ(logprobs.back(), -7);
  EXPECT_EQ(logits.back(), -7);
  EXPECT_NE(logits[logits.size() - 2], -7);
}

TEST_F(Api, ACallbackOrAnotherThreadCancelsOneCallAlone) {
  const std::string whole = generate().text;
  const Listener refuse = [](const moerun_event&) { return 1; };
  const Listener cancel = [&](const moerun_event&) {
    std::thread(moerun_cancel, model_).join();
    return 0;
  };
  for (const Listener& listener : {refuse, cancel}) {
    const Outcome outcome = generate(listener);
    EXPECT_EQ(outcome.status, MOERUN_CANCELLED);
    EXPECT_EQ(outcome.events, 1);
    EXPECT_EQ(generate().text, whole);
  }
}

TEST_F(Api, AnExceptionFromACallbackDoesNotCross) {
  EXPECT_EQ(generate([](const moerun_event&) -> int { throw 1; }).status, MOERUN_FAILED);
  EXPECT_EQ(generate().status, MOERUN_OK);
}

TEST_F(Api, ThreadsAndCallbacksShareAModel) {
  const std::string whole = generate().text;
  auto other = std::async(std::launch::async, [&] { return generate().text; });
  std::string inner;
  const Outcome outer = generate([&](const moerun_event&) {
    inner = inner.empty() ? generate().text : inner;
    return 0;
  });
  EXPECT_EQ(other.get(), whole);
  EXPECT_EQ(inner, whole);
  EXPECT_EQ(outer.text, whole);
}

TEST_F(Api, TakesTheStructsOfEarlierAndLaterReleases) {
  struct {
    moerun_generate_options known;
    std::uint64_t added;
  } later{{}, 99};
  later.known.size = sizeof later;
  ASSERT_EQ(moerun_default_options(model_, &later.known), MOERUN_OK);
  later.known.max_tokens = 2;
  Outcome outcome;
  const auto run = [&] {
    return moerun_generate(model_, MOERUN_PROMPT_RAW, "Hi", &later.known, record, &outcome);
  };
  EXPECT_EQ(run(), MOERUN_OK);
  later.added = 1;
  expect_refusal(run(), "an option is set");

  later.known.size = offsetof(moerun_generate_options, temperature);
  later.known.temperature = -1;
  ASSERT_EQ(moerun_default_options(model_, &later.known), MOERUN_OK);
  EXPECT_EQ(later.known.temperature, -1);
  later.known.max_tokens = 3;
  EXPECT_EQ(run(), MOERUN_OK);
  EXPECT_EQ(outcome.last.reply_tokens, 3);
  later.known.size = 0;
  expect_refusal(run(), "size");
}

TEST_F(Api, NamesABadArgumentAndGoesOn) {
  expect_refusal(generate(nullptr, MOERUN_PROMPT_RAW).status, "prompt is NULL");
  expect_refusal(generate("").status, "empty");
  expect_refusal(generate("\xFF").status, "UTF-8");
  expect_refusal(generate("\xFF", MOERUN_PROMPT_MESSAGE).status, "UTF-8");
  expect_refusal(generate(std::string(kContext + 1, 'a').c_str()).status, "context");
  expect_refusal(generate("{", MOERUN_PROMPT_CHAT).status, "JSON");
  expect_refusal(generate("{}", MOERUN_PROMPT_CHAT).status, "messages");
  expect_refusal(generate("[]", MOERUN_PROMPT_CHAT).status, "");
  expect_refusal(generate("a", static_cast<moerun_prompt_kind>(3)).status, "kind");
  expect_refusal(moerun_generate(model_, MOERUN_PROMPT_RAW, "a", nullptr, nullptr, nullptr),
                 "callback");
  const int32_t token = -1;
  expect_refusal(moerun_score(model_, &token, 1, nullptr, nullptr), "vocabulary");
  expect_refusal(moerun_score(model_, nullptr, 1, nullptr, nullptr), "tokens is NULL");
  expect_refusal(moerun_score(nullptr, &token, 1, nullptr, nullptr), "model is NULL");
  options_.top_p = NAN;
  expect_refusal(generate().status, "top_p");
  options_.top_p = 1;
  EXPECT_EQ(generate().status, MOERUN_OK);
}

TEST(Load, FailsWithTheCauseForItsThreadAlone) {
  moerun_model* model = nullptr;
  moerun_load_options options = load_options();
  options.quantize = "q9";
  expect_refusal(moerun_load(kCase, &options, &model), "q9");
  options = load_options();
  options.cache_type = "q4";
  expect_refusal(moerun_load(kCase, &options, &model), "bf16 or q8");
  options = load_options();
  options.gpu_memory = -1;
  expect_refusal(moerun_load(kCase, &options, &model), "gpu_memory");
  EXPECT_EQ(moerun_load("/no/such/folder", nullptr, &model), MOERUN_FAILED);
  EXPECT_THAT(moerun_last_error(), HasSubstr("/no/such/folder"));
  EXPECT_EQ(model, nullptr);
  std::thread([] { EXPECT_STREQ(moerun_last_error(), ""); }).join();
}

TEST(Load, CanBeCancelledAmongTheWeights) {
  int questions = 0;
  moerun_load_options options = load_options();
  options.device = "cpu";
  options.user = &questions;
  options.is_cancelled = [](void* user) { return ++*static_cast<int*>(user) == 5 ? 1 : 0; };
  moerun_model* model = nullptr;
  EXPECT_EQ(moerun_load(kCase, &options, &model), MOERUN_CANCELLED);
  EXPECT_EQ(model, nullptr);
  EXPECT_EQ(questions, 5);
}

}  // namespace
