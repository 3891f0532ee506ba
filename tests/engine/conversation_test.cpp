// A recurrent model under Qwen3.5's published template, which rewrites earlier turns.
#include <gtest/gtest.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "backend/device.h"
#include "engine/capacity.h"
#include "model/load.h"
#include "requests.h"
#include "text/chat_format.h"

namespace moerun {
namespace {

constexpr const char* kCheckpoint = "tests/oracle/cases/qwen3_5_moe-mlx";

constexpr const char* kConversation = R"({"messages": [
  {"role": "system", "content": "Be brief."},
  {"role": "user", "content": "Which is the longest river of Europe?"},
  {"role": "assistant", "reasoning_content": "Not the Danube.", "content": "The Volga."},
  {"role": "user", "content": "And of Asia?"}]})";

TEST(Conversation, TheSecondTurnOfQwen35IsComputedFromTheFirstAssistantHeaderOn) {
  const char* const data = std::getenv("MOERUN_TEST_DATA");
  if (data == nullptr) {
    GTEST_SKIP() << "MOERUN_TEST_DATA names no folder of published templates";
  }
  const Tokenizer tokenizer = Tokenizer::load(kCheckpoint);
  const ChatFormat format = ChatFormat::load(
      kCheckpoint, tokenizer, std::filesystem::path(data) / "templates/Qwen3.5-4B.jinja");
  Json conversation = parse_json(kConversation, "the conversation");
  const ChatPrompt second = format.prompt(conversation);
  conversation["messages"].erase(3);
  conversation["messages"].erase(2);
  const ChatPrompt first = format.prompt(conversation);

  const ModelDescription model = load_checkpoint(kCheckpoint);
  const Device device = find_device("reference", 1);
  Demand demand = serving_demand(1);
  demand.context = 256;
  const Capacity capacity = plan_capacity(device, model, demand);
  const auto backend = make_backend(device, model, capacity, {});
  Engine engine(*backend, device.kind, capacity, model, 1);
  reply_to(engine, reusing(request_for(first.tokens, 8), first.snapshots));
  const std::int64_t prefilled = engine.statistics().prefilled_tokens;
  const Reply reply = reply_to(engine, reusing(request_for(second.tokens, 8), second.snapshots));

  const std::int64_t header_start =
      std::ssize(first.tokens) - std::ssize(tokenizer.encode("<|im_start|>assistant\n<think>\n"));
  EXPECT_EQ(reply.cached, header_start);
  EXPECT_EQ(engine.statistics().prefilled_tokens - prefilled,
            std::ssize(second.tokens) - header_start);
  EXPECT_EQ(reply.tokens, reply_to(engine, request_for(second.tokens, 8)).tokens);
}

}  // namespace
}  // namespace moerun
