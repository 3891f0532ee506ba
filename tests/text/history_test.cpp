// Histories as real clients send them, under every published template.
#include <gmock/gmock.h>

#include "text/chat_model.h"

namespace moerun {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

// Each call reads a file that is named after its id.
std::string calling(const Strings& ids, const std::string& content = "") {
  Strings calls;
  for (const std::string& id : ids) {
    calls.push_back(fmt::format(
        R"({{"id": "{0}", "function": {{"name": "read", "arguments": {{"path": "{0}.txt"}}}}}})",
        id));
  }
  return fmt::format(R"({{"role": "assistant", "content": "{}", "tool_calls": [{}]}})", content,
                     fmt::join(calls, ","));
}

std::string result(const std::string& id, const std::string& content) {
  return fmt::format(R"({{"role": "tool", "tool_call_id": "{}", "content": "{}"}})", id, content);
}

class Histories : public PublishedTemplates {
 protected:
  // Under every template, with tools and without, the prompt has these parts in this order.
  void check(const Strings& messages, const Strings& parts) const {
    for (const Published& published : all_published()) {
      const Model model = load(published);
      for (const char* tools : {"", published.markup == Markup::none ? "" : kTools}) {
        const std::string text = model.error(messages, tools);
        std::size_t at = 0;
        for (const std::string& part : parts) {
          at = text.find(part, at);
          ASSERT_NE(at, text.npos) << published.file << " lacks " << part << " in " << text;
        }
      }
    }
  }

  const std::string answer_a_ = result("a", "text of a");
  const std::string answer_b_ = result("b", "text of b");
};

TEST_F(Histories, PairResultsWithCallsById) {
  check({kHello, calling({"a", "b"}), answer_b_, answer_a_}, {"a.txt", "text of a", "text of b"});
  check({kHello, calling({"a"}), calling({"b"}), answer_b_, answer_a_},
        {"a.txt", "text of a", "b.txt", "text of b"});
  check({kHello, calling({"a", "b"}), answer_b_, message("user", "Hurry"), answer_a_},
        {"text of a", "text of b", "Hurry"});
  check({kHello, calling({"a"}), result("a", "first"), calling({"a"}), result("a", "second")},
        {"a.txt", "first", "a.txt", "second"});
}

TEST_F(Histories, PairOtherResultsByOrder) {
  check({kHello, calling({"a", "b"}), result("", "text of b"), answer_a_},
        {"text of a", "text of b"});
  check({kHello, calling({"", ""}), result("", "first"), result("?", "second")},
        {".txt", "first", "second"});
}

TEST_F(Histories, KeepAMissingResultsPlace) {
  check({kHello, calling({"a", "b"}), answer_b_}, {"has no result", "text of b"});
}

TEST_F(Histories, NameTheCallOfALateResult) {
  check({kHello, calling({"a"}), message("assistant", "Waiting"), answer_a_},
        {"Waiting", "Result of read", "a.txt", "text of a"});
}

TEST_F(Histories, NeedNoUser) {
  const std::string summary = message("system", "Summary");
  check({summary, calling({"a"}), answer_a_}, {"Summary", "text of a"});
  check({summary, calling({"a"}), answer_a_}, {"a.txt", "text of a"});
  check({summary}, {"Summary"});
  check({message("assistant", "Welcome"), kHello}, {"Welcome", "Hello"});
  check({message("user", "<tool_response>Rain</tool_response>")}, {"Rain"});
}

TEST_F(Histories, ShowAResultThatAnswersNoCall) {
  const std::string event = R"({"role": "tool", "name": "timer", "content": "Time is up"})";
  check({message("user", "Go"), event}, {"Go", "Time is up"});
  check({event}, {"Time is up"});
  check({kHello, message("assistant", "Done"), event}, {"Done", "Time is up"});
  check({kHello, calling({"a"}), event, answer_a_}, {"text of a", "Time is up"});
  check({kHello, calling({"a"}), event}, {"Result of timer", "Time is up"});
}

TEST_F(Histories, ShowACallWhoseArgumentsAreNoObject) {
  for (const std::string arguments : {R"({"path": "a.t)", R"(["a.t"])", R"("{\"p\": \"a.t\"}")"}) {
    const std::string call = fmt::format(
        R"({{"role": "assistant", "tool_calls": [{{"function": {{"name": "read", "arguments": {}}}}}]}})",
        reply::quote(arguments));
    check({kHello, call, result("", "Bad arguments")}, {"read", "a.t", "Bad arguments"});
  }
}

TEST_F(Histories, MayHaveOpenAisOtherForms) {
  check(
      {kHello, R"({"role": "assistant", "function_call": {"name": "read", "arguments": "{}"}})",
       R"({"role": "function", "name": "read", "content": "Read"})",
       R"({"role": "assistant", "tool_calls": [{"custom": {"name": "patch", "input": "+line"}}]})",
       result("", "Patched"), R"({"role": "assistant", "refusal": "I refuse"})",
       R"({"role": "user", "content": [{"type": "input_text", "text": "Why not"}]})"},
      {"Read", "+line", "Patched", "I refuse", "Why not"});
}

TEST_F(Histories, KeepWhatIsSaidBesideCalls) {
  const Strings round{kHello, calling({"a"}, "Looking"), answer_a_};
  for (const Strings& later : std::vector<Strings>{{},
                                                   {kHello},
                                                   {message("assistant", "Done"), kHello},
                                                   {kHello, message("assistant", "Done")}}) {
    Strings messages = round;
    messages.insert(messages.end(), later.begin(), later.end());
    check(messages, {"Looking"});
  }
  // With the content in its usual place, this template would end the model's turn.
  EXPECT_THAT(load(kGemma).text(round, kTools), EndsWith("<tool_response|>"));
}

TEST_F(Histories, KeepAnAnswerThatNamesReasoningTags) {
  const std::string answer = "Cut at </think> or <channel|>, after <think> or <|channel>.";
  check({kHello, message("assistant", answer), kHello}, {answer});
}

constexpr const char* kContinue = R"("continue_final_message": true)";

// The reply's reasoning and content, with a bar between them.
std::string read_reply(const Model& model, const ChatPrompt& prompt, const std::string& reply) {
  ReplyParser parser(model.tokenizer, prompt.reply, {});
  std::array<std::string, 2> texts;
  const auto add = [&](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      texts.at(event.kind == ReplyEvent::Kind::reasoning ? 0 : 1) += event.text;
    }
  };
  for (const TokenId token : model.tokenizer.encode(reply)) {
    add(parser.add(token));
  }
  add(parser.finish(ReplyEnd::natural));
  return texts[0] + '|' + texts[1];
}

TEST_F(Histories, EndInsideAMessageThatIsContinued) {
  for (const Published& published : all_published()) {
    SCOPED_TRACE(published.file);
    const Model model = load(published);
    for (const std::string start : {"It is", "A list:\n", "Hello", "Write <think>"}) {
      const ChatPrompt prompt = model.prompt(
          {message("system", "Be brief"), kHello, message("assistant", start)}, kContinue);
      EXPECT_THAT(model.decode(prompt.tokens), AllOf(HasSubstr("Be brief"), EndsWith(start)));
      EXPECT_EQ(read_reply(model, prompt, "\n<think> four"), "|\n<think> four");
      EXPECT_FALSE(prompt.snapshots.empty());
    }
    EXPECT_EQ(model.text({kHello, message("assistant", "")}, kContinue), model.text({kHello}));
    EXPECT_THAT(model.error({kHello}, kContinue), HasSubstr("'continue_final_message'"));
    EXPECT_THAT(model.error({kHello, calling({"a"})}, kContinue), HasSubstr("no tool calls"));
  }
  EXPECT_THAT(load(kQwen35).text({kHello, message("assistant", "It")}, kContinue),
              EndsWith("assistant\n<think>\n\n</think>\n\nIt"));
}

TEST_F(Histories, EndInsideReasoningThatIsContinued) {
  const std::string thought = R"({"role": "assistant", "reasoning_content": "So"})";
  for (const Published& published : {kQwen3, kQwen35, kMiniMax, kNemotron}) {
    const Model model = load(published);
    for (const std::string& last : {thought, message("assistant", "<think>\nSo")}) {
      const ChatPrompt prompt = model.prompt({kHello, last}, kContinue);
      EXPECT_THAT(model.decode(prompt.tokens), EndsWith("\n<think>\nSo"));
      EXPECT_EQ(read_reply(model, prompt, "\nfour</think>Four"), "\nfour|Four");
    }
  }
  const Model gpt = load(kGptOss);
  const ChatPrompt prompt = gpt.prompt({kHello, thought}, kContinue);
  EXPECT_THAT(gpt.decode(prompt.tokens), EndsWith("assistant<|channel|>analysis<|message|>So"));
  EXPECT_EQ(
      read_reply(gpt, prompt, " four<|end|><|start|>assistant<|channel|>final<|message|>Four"),
      " four|Four");
}

}  // namespace
}  // namespace moerun
