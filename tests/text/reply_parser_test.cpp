#include "text/reply_parser.h"

#include <gtest/gtest.h>

#include <random>

#include "text/replies.h"

namespace moerun {
namespace {

TEST(PlainReply, ShowsEverything) {
  check_stays_text({}, "\n<think>é😀</think><tool_call>{}<|end|>\n\n");
  EXPECT_EQ(streamed({}, "a\n"), "«c:a\n»");
  EXPECT_EQ(parse({}, ""), "");
}

TEST(PlainReply, ReplacesWhatIsNotUtf8) {
  EXPECT_EQ(streamed({}, "a\xf0\x9f\x98"), "«c:a»");
  check({}, "a\xf0\x9f\x98", "«c:a�»");
  check({}, "\x80\xff\xc0\xaf", "«c:����»");
  check({}, "\xe2\x82x\xed\xa0\x80", "«c:�x���»");  // The last is a surrogate.
  check_stays_text({}, "अ\U0010FFFF" + std::string(1, '\0'));
}

TEST(StopStrings, EndTheContent) {
  check({}, "é 1 →停止 2 END 3", "«c:é 1 »", {"END", "", "→停止"});
  check({}, "aaabc", "«c:a»", {"ab", "aab"});
  check({}, "a ENx EN", "«c:a ENx EN»", {"END"});
  EXPECT_EQ(streamed({}, "a ENx EN", {"END"}), "«c:a ENx »");
  check(format_of(Markup::tagged), "<think>a.b</think>c.<tool_call>{\"name\": \"g\"}",
        "«r:a.b»«c:c»", {"."});
  check(format_of(Markup::tagged), "E<tool_call>{\"name\": \"g\"}", "«c:E»«g:{}»", {"END"});
}

TEST(StopStrings, AreReported) {
  ReplyParser parser(byte_tokenizer(), {}, {"x", "ab"});
  parser.add('a');
  EXPECT_FALSE(parser.stopped());
  parser.add('b');
  EXPECT_TRUE(parser.stopped());
  parser.add('x');
  EXPECT_EQ(parser.stop_string(), "ab");
}

TEST(Reasoning, IsTakenFromThinkTags) {
  const ReplyFormat qwen = format_of(Markup::tagged);
  check(qwen, "\n<think>\nHm,\n\né.\n</think>\n\n  Yes.\n", "«r:Hm,\n\né.»«c:  Yes.\n»");
  check(qwen, "<think>\n\n</think>\n\nYes", "«c:Yes»");
  check(qwen, "<think>\nCut </thi", "«r:Cut </thi»");
  check(thinking_format(), "Hm\n</think>\n\nYes</think>", "«r:Hm»«c:Yes</think>»");
  check_stays_text(qwen, " Write <think> and </think>.");
  check_stays_text(qwen, " <thin");
  EXPECT_EQ(streamed(qwen, "<think>\nHm"), "«r:Hm»");
}

TEST(TaggedCalls, ParseAsJson) {
  const ReplyFormat qwen = format_of(Markup::tagged);
  check(
      qwen,
      "<think>\nHm\n</think>\n\nI will.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": "
      "\"é\", \"n\": [1, -2.5e3, null]}}\n</tool_call>\n<tool_call>\n{\"arguments\": {}, "
      "\"name\": \"g\"}\n</tool_call>\nDone",
      R"(«r:Hm»«c:I will.»«f:{"text":"é","n":[1,-2.5e3,null]}»«g:{}»«c:Done»)");
  check(qwen, R"(<tool_call>{"name": "f", "arguments": {"a": "\"}}</tool_call>\\"}}</tool_call>)",
        R"(«f:{"a":"\"}}</tool_call>\\"}»)");
  check(qwen, R"(<tool_call>{"name": "f", "arguments": "{\"a\": \"\"}"})", R"(«f:{"a":""}»)");
  check(qwen, "<tool_call>{'name': 'f', 'arguments': {'a': 'x\ny', 'b': True,}}</tool_call>",
        R"(«f:{"a":"x\ny","b":true}»)");
  check(qwen, R"(<tool_call>{"name": "f", "arguments": {"a": "\ud83d\ude00\ud83d\u00e9\/\d"}})",
        R"(«f:{"a":"😀�é/\\d"}»)");
  EXPECT_EQ(streamed(qwen, R"(<tool_call>{"name": "g"}</tool_call>)"), "«g:{}»");
}

TEST(TaggedCalls, ThatDoNotParseAreText) {
  const ReplyFormat qwen = format_of(Markup::tagged);
  for (const char* reply : {
           "Use\n<tool_call> tags.",
           "<tool_call>\n</tool_call>",
           "<tool_call>",
           "<tool_call>[]</tool_call>",
           R"(<tool_call> {"name": "f", "arguments": {"a": "cut)",
           R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)",
           R"(<tool_call>{"name": "f", "text": "a"}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"a": 1e999}}</tool_call>)",
           R"(<tool_call>{"arguments": {}}</tool_call>)",
           "<tool_call>\n<function=f>\n<parameter=text>\ncut",
       }) {
    check_stays_text(qwen, reply);
  }
  check(qwen, R"(<tool_call>{"name": </tool_call><tool_call><tool_call>{"name": "g"})",
        R"(«c:<tool_call>{"name": </tool_call>»«g:{}»)");
  check_stays_text(format_of(Markup::tagged, false), R"(<tool_call>{"name": "g"}</tool_call>)");
  EXPECT_EQ(streamed(qwen, "<tool_call> is"), "«c:<tool_call> is»");
}

TEST(TaggedCalls, WithStrayBytesInANumberAreText) {
  for (const std::string& number : {std::string("1\0x", 3), std::string("\uFEFF1")}) {
    check_stays_text(format_of(Markup::tagged),
                     R"(<tool_call>{"name": "f", "arguments": {"a": )" + number + "}}");
  }
}

TEST(TaggedCalls, MayNestAHundredLevels) {
  const auto arguments = [](int lists) {
    return R"({"a":)" + std::string(lists, '[') + std::string(lists, ']') + "}";
  };
  const std::string start = R"(<tool_call>{"name": "f", "arguments": )";
  const std::string too_deep = start + arguments(101) + "}";
  const ReplyFormat qwen = format_of(Markup::tagged);
  EXPECT_EQ(parse(qwen, start + arguments(100) + "}"), "«f:" + arguments(100) + "»");
  EXPECT_EQ(parse(qwen, too_deep), "«c:" + too_deep + "»");
}

std::string xml_call(const std::vector<std::pair<std::string, std::string>>& parameters) {
  std::string text = "<tool_call>\n<function=f>\n";
  for (const auto& [name, value] : parameters) {
    text += fmt::format("<parameter={}>\n{}\n</parameter>\n", name, value);
  }
  return text + "</function>\n</tool_call>";
}

TEST(XmlCalls, AreTypedByTheSchema) {
  const ReplyFormat qwen = thinking_format();
  check(qwen,
        "Hm\n</think>\n\nOk.\n\n" +
            xml_call({{"text", "12"}, {"count", "12"}, {"flag", "True"}, {"maybe", "None"}}) +
            "\n" + xml_call({}),
        R"(«r:Hm»«c:Ok.»«f:{"text":"12","count":12,"flag":true,"maybe":null}»«f:{}»)");
  check(qwen,
        "</think>" + xml_call({{"list", "['a', {\"b\": 1}]"}, {"maybe", "1"}, {"choice", "2"}}),
        R"(«f:{"list":["a",{"b":1}],"maybe":"1","choice":"2"}»)");
  check(qwen, "</think>" + xml_call({{"count", "many"}, {"new", "7"}, {"id", "007"}, {"text", ""}}),
        R"(«f:{"count":"many","new":7,"id":"007","text":""}»)");
  check(qwen, "</think>" + xml_call({{"text", "\n \"a\" </parameter> </tool_call>\n"}}),
        R"(«f:{"text":"\n \"a\" </parameter> </tool_call>\n"}»)");
}

TEST(XmlCalls, InReasoningCountOnlyIfItNeverCloses) {
  const std::string call = xml_call({});
  check(thinking_format(), "Hm\n" + call + "\n", "«r:Hm»«f:{}»");
  check(thinking_format(), "Try " + call + "\n</think>No", "«r:Try " + call + "»«c:No»");
  check(thinking_format(), "Try " + call + " or", "«r:Try " + call + " or»");
}

TEST(ListedCalls, ParseAsGranite3WritesThem) {
  const ReplyFormat granite = format_of(Markup::json_list);
  check(granite, R"(Ok <|tool_call|>[{"name": "f", "arguments": {"a": "]"}}, {"name": "g"}])",
        R"(«c:Ok »«f:{"a":"]"}»«g:{}»)");
  check(granite, R"(<tool_call>[{"arguments": {}, "name": "g"}])", "«g:{}»");
  check(granite, R"(<|tool_call|>[{"name": "g"}, {"name)", R"(«g:{}»«c:{"name»)");
}

TEST(PythonCalls, ParseAsLfm2WritesThem) {
  const ReplyFormat lfm = format_of(Markup::tagged_python);
  check(lfm,
        R"(<|tool_call_start|>[f(a='it\'s', b=(1, .5), c={"d": None}), g(e=false)])"
        "<|tool_call_end|>Checking.",
        R"(«f:{"a":"it's","b":[1,0.5],"c":{"d":null}}»«g:{"e":false}»«c:Checking.»)");
  check(lfm, R"x(<|tool_call_start|>[f(a="""p("]<") ""x""", b='', c="\x41")]<|tool_call_end|>)x",
        R"x(«f:{"a":"p(\"]<\") \"\"x","b":"","c":"A"}»)x");
  check(lfm, R"(<|tool_call_start|>[{"name": "g", "arguments": {}}]<|tool_call_end|>)", "«g:{}»");
  check_stays_text(lfm, "<|tool_call_start|>[f(1)]<|tool_call_end|>");
  check_stays_text(lfm, "<|tool_call_start|>[f(a=b)]<|tool_call_end|>");
}

TEST(BareCalls, NameAnOfferedTool) {
  const ReplyFormat llama = format_of(Markup::bare);
  check(llama, R"([f(text="a"), g()])", R"(«f:{"text":"a"}»«g:{}»)");
  check(llama, "It's [1].\n[g()]", "«c:It's [1].»«g:{}»");
  check(llama, R"({"type": "function", "name": "f", "parameters": {"a": 1}} {"name": "g"})",
        R"(«f:{"a":1}»«c: »«g:{}»)");
  check(llama, "<|python_start|>[g()]<|python_end|>", "«g:{}»");
  for (const char* reply : {"[1, 2] it's", "[h()]", R"({"name": "Ann"})", "[it's", "a [f(x) b]"}) {
    check_stays_text(llama, reply);
  }
  check_stays_text(format_of(Markup::bare, false), "[g()]");
}

constexpr const char* kAnalysis = "<|channel|>analysis<|message|>Hm é<|end|><|start|>assistant";

TEST(Harmony, SortsMessagesByChannel) {
  const ReplyFormat gpt = format_of(Markup::harmony);
  const std::string analysis = kAnalysis;
  check(gpt, analysis + "<|channel|>final<|message|>Yes <|b", "«r:Hm é»«c:Yes <|b»");
  check(gpt, analysis + analysis + "<|channel|>final<|message|>Yes<|return|>more",
        "«r:Hm é\n\nHm é»«c:Yes»");
  EXPECT_EQ(streamed(gpt, "<|channel|>final<|message|>Y"), "«c:Y»");
}

TEST(Harmony, FindsTheRecipientOnEitherSideOfTheChannel) {
  const ReplyFormat gpt = format_of(Markup::harmony);
  const std::string analysis = kAnalysis;
  for (const char* header : {
           " to=functions.f<|channel|>commentary json<|message|>",
           "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
           "<|channel|>analysis to=functions.f<|channel|>commentary?<|message|>",
           "<|channel|>commentary to=functions.f json ",
       }) {
    check(gpt, analysis + header + R"({"a": 1})", R"(«r:Hm é»«f:{"a":1}»)");
  }
  check(gpt,
        "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant to=functions.g"
        "<|channel|>commentary<|message|>{}<|call|>more",
        "«c:On it.»«g:{}»");
  const std::string call = "<|channel|>commentary to=functions.f<|message|>";
  check(gpt, call + R"({"a": )", R"(«c:{"a": »)");
  check(format_of(Markup::harmony, false), call + "{}", "«c:{}»");
}

TEST(Harmony, SurvivesMalformedHeaders) {
  const ReplyFormat gpt = format_of(Markup::harmony);
  const std::string answer = "<|channel|>final<|message|>Yes";
  check(gpt, "<|channel|>We need<|end|><|start|>assistant" + answer, "«r:We need»«c:Yes»");
  check(gpt, "<|channel|>commentary to=assistant<|channel|>?<|message|>Yes", "«c:Yes»");
  check(gpt, "<|channel|>analysis<|message|>Hm" + answer, "«r:Hm»«c:Yes»");
  check(gpt, "<|channel|>analysis<|message|>Hm<|end|>" + answer, "«r:Hm»«c:Yes»");
  check(gpt, "<|channel|>final Yes", "«c:Yes»");
  check(gpt, std::string(kAnalysis) + "<|channel|>fin", "«r:Hm é»");
  check_stays_text(gpt, "final answer: go to=x");
  const std::string long_text = fmt::format("{}", fmt::join(Strings(200, "é"), ""));
  EXPECT_EQ(streamed(gpt, long_text), "«c:" + long_text + "»");
  // Such a recipient is cut where headers end, which may be at either byte of a character.
  for (const char* start : {"to=", " to="}) {
    EXPECT_TRUE(parse(gpt, start + long_text).starts_with("«c:éé"));
  }
}

TEST(AnyReply, OfJumbledMarkupGivesWellFormedEvents) {
  const Strings pieces{"<think>",
                       "</think>",
                       "<tool_call>",
                       "</tool_call>",
                       "<|tool_call|>",
                       "<|tool_call_start|>",
                       "<|tool_call_end|>",
                       "<|channel|>",
                       "<|message|>",
                       "<|end|>",
                       "<|start|>",
                       " to=functions.f",
                       "analysis",
                       "<function=f>",
                       "</function>",
                       "<parameter=text>",
                       "</parameter>",
                       R"({"name": "f")",
                       R"(, "arguments": {)",
                       "[f(",
                       "a=",
                       ")]",
                       "{",
                       "}",
                       "\"",
                       "'",
                       "\\",
                       "\\u",
                       "\n",
                       " ",
                       "<",
                       "é",
                       "\xc3",
                       "1"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same replies each run.
  for (int markup = 1; markup < kMarkupCount; ++markup) {
    const ReplyFormat format = format_of(static_cast<Markup>(markup));
    for (int round = 0; round < 1500; ++round) {
      std::string reply;
      for (int count = round % 12; count >= 0; --count) {
        reply += pieces[random() % pieces.size()];
      }
      ASSERT_NO_THROW(parse(format, reply, {"é1"})) << reply;
    }
  }
}

// Quadratic work on these would not end within the test's time.
TEST(AnyReply, ThatIsHugeOrDeepComesBackAsText) {
  for (const auto& [start, piece] :
       {std::pair("<tool_call>", "["),
        {"<tool_call>{\"name\": \"f\", \"arguments\": ", "{\"a\":"},
        {"<tool_call><function=f><parameter=a>", "</tool_call>."},
        {"<tool_call><function=f><parameter=list>[", "'</parameter>]',"},
        {"<tool_call>{'name': 'f', 'arguments': {'a': [", "1, 'a', "},
        {"", "{\"name\": "},
        {"", "<function=f>"},
        {"", "<tool_call>"},
        {"", "\n"}}) {
    std::string reply = start;
    while (reply.size() < 300'000) {
      reply += piece;
    }
    EXPECT_TRUE(parse(format_of(Markup::tagged), reply) == "«c:" + reply + "»") << piece;
  }
}

}  // namespace
}  // namespace moerun
