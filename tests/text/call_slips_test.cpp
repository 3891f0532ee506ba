// Calls as models really write them: with slips, in the wrong place, or cut off.
#include <gtest/gtest.h>

#include "text/replies.h"

namespace moerun {
namespace {

const ReplyFormat kQwen = format_of(Markup::function_tags);
const ReplyFormat kGranite = format_of(Markup::tagged);
const ReplyFormat kLfm = format_of(Markup::tagged_python);
const ReplyFormat kGlm = format_of(Markup::argument_tags);
const ReplyFormat kMiniMax = format_of(Markup::invoke_tags);
const ReplyFormat kGemma = format_of(Markup::braced);

// Each of a reply's words is a line of it.
std::string lines(std::string text) {
  std::ranges::replace(text, ' ', '\n');
  return text;
}

const std::string kRun =
    lines("<tool_call> <function=run> <parameter=cmd> ls </parameter> </function> </tool_call>");
const std::string kRan = R"(«run:{"cmd":"ls"}»)";
const std::string kWrote = R"(«write:{"path":"a.txt","text":"hi"}»)";

std::string qwen_call(const std::string& tool, const std::string& middle) {
  return fmt::format("<tool_call>\n<function={}>\n{}\n</function>\n</tool_call>", tool, middle);
}

std::string qwen_write(const std::string& text) {
  return qwen_call("write", lines("<parameter=path> a.txt </parameter> <parameter=text> ") + text +
                                "\n</parameter>");
}

TEST(ElementCalls, MayLackATag) {
  check(kQwen, qwen_call("write", lines("<parameter=path> a.txt <parameter=text> hi </parameter>")),
        kWrote);
  check(
      kQwen,
      lines("<tool_call> <function=read> <parameter=path> a.txt </parameter> </function> ") + kRun,
      R"(«read:{"path":"a.txt"}»)" + kRan);
  check(kQwen, qwen_call("read", lines("<parameter=path> a.txt </parameter> <parameter=lines> 20")),
        R"(«read:{"path":"a.txt","lines":20}»)");
  for (const ReplyFormat& format : {kQwen, kGranite}) {
    check(format, "I will look.\n\n" + kRun.substr(kRun.find("<function")),
          "«c:I will look.»" + kRan);
  }
  check(kQwen, qwen_call("run", lines("ls </parameter>")), kRan);
  check(kGlm, "Well.\nrun\n<arg_key>cmd</arg_key>\n<arg_value>ls</arg_value>\n</tool_call>",
        "«c:Well.»" + kRan);
  check(kGlm,
        "<tool_call>write<arg_key>path</arg_key><arg_value>a.txt<arg_key>text<arg_value>hi</"
        "tool_call>",
        kWrote);
  check(kMiniMax,
        "<invoke name=\"run\">\n<parameter name=\"cmd\">ls\n</invoke>\n</minimax:tool_call>", kRan);
}

TEST(ElementCalls, MayLackSeveral) {
  const std::string start = lines("<tool_call> <function=run> <parameter=cmd> ls");
  check(kQwen, qwen_call("write", lines("<parameter=path> a.txt <parameter=text> hi")), kWrote);
  check(kQwen, start + "\n</tool_call>", kRan);
  check(kQwen, start + "\n</parameter>", kRan);
  check(kQwen, start + "\n</parameter>\n" + kRun, kRan + kRan);
  check(kQwen, start + "\n</parameter>\n</function>\n" + kRun.substr(kRun.find("<function")),
        kRan + kRan);
  check(kQwen, lines("<function=run> <parameter=cmd> ls </parameter> </function> Done"),
        kRan + "«c:Done»");
}

TEST(ElementCalls, MayMisspellATag) {
  const std::string whole = qwen_write("hi");
  for (const auto& [tag, slips] : std::vector<std::pair<std::string, Strings>>{
           {"<function=write>",
            {"<function name=\"write\">", "<funtion=write>", "<function=write", "function=write>"}},
           {"<parameter=text>",
            {"<parameter name='text'>", "<paramter=text>", "<parameter text>",
             "<parameter=\"text\">", "<parameter=text", "<param=text>", "<text>"}},
           {"</parameter>",
            {"</parameters>", "</Parameter>", "</parameter", "</path>", "</ parameter>",
             "</parameter=path>"}},
           {"</function>", {"</function_call>", "</func>"}},
           {"</tool_call>", {"</tool_calls>", "</toolcall>", "</tool_call"}}}) {
    for (const std::string& slip : slips) {
      EXPECT_EQ(parse(kQwen, std::string(whole).replace(whole.find(tag), tag.size(), slip)), kWrote)
          << slip;
    }
  }
}

TEST(ElementCalls, KeepMarkupThatAValueHolds) {
  for (const std::string& text :
       {kRun, fmt::format("{0}\n{0}", kRun), "Say:\n" + kRun + "\nand wait.\n",
        lines("a </parameter> </function> </tool_call> b"), lines("a </parameter> b"),
        lines("a </function> </tool_call>"), lines("a </parameter> <parameter=path> b"),
        lines("a <parameter=other> b"), lines("<tool_call> <function=run> <parameter=cmd> ls"),
        lines("<parameter=a> 1 </parameter> <parameter=b> 2 </parameter>"),
        lines("<svg> <path> </text> </param> ."),
        lines("a </parameter> b </parameter> <param=text> c"),
        std::string("It ends at </parameter>")}) {
    const std::string wrote = R"(«write:{"path":"a.txt","text":)" + reply::quote(text) + "}»";
    EXPECT_EQ(parse(kQwen, qwen_write(text)), wrote);
    EXPECT_EQ(parse(kQwen, fmt::format("{0}{1}{0}", kRun, qwen_write(text))),
              fmt::format("{0}{1}{0}", kRan, wrote));
  }
  check(kQwen, qwen_call("read", lines("<parameter=path> a <parameter=lines> many </parameter>")),
        R"(«read:{"path":"a\n<parameter=lines>\nmany"}»)");
}

TEST(ElementCalls, WithTwoReadingsAreContent) {
  check_stays_text(kQwen, qwen_call("run", lines("<parameter=cmd> ls </parameter> </parameter>")));
  check_stays_text(kQwen, qwen_call("write", lines("a.txt </parameter>")));
  check_stays_text(kQwen, qwen_call("run", "<parameter=cmd>\nls\n"));
}

TEST(ElementCalls, AreNotFoundInProse) {
  for (const char* prose : {"Write `<function=run>`, then `<parameter=cmd>` and `</function>`.",
                            "Open <function=run><parameter=cmd> and close with </function>.",
                            "<function=other>\n</function>\n</tool_call>"}) {
    check_stays_text(kQwen, prose);
  }
  EXPECT_EQ(streamed(kQwen, "See <function=run> for"), "«c:See <function=run> for»");
  check(kQwen, kRun + "\nI closed it with </tool_call>",
        kRan + "«c:I closed it with </tool_call>»");
}

TEST(ElementCalls, ArePassedOnOnceNoValueCanRunOn) {
  EXPECT_EQ(streamed(kQwen, "Well.\n" + kRun), "«c:Well.»");
  EXPECT_EQ(streamed(kQwen, kRun + lines(" <tool_call> <function=run> <parameter=cmd>")), kRan);
  EXPECT_EQ(streamed(kQwen, qwen_call("g", "") + "Next"), "«g:{}»«c:Next»");
}

TEST(Values, GetTheirSchemasTypes) {
  const std::string typed =
      R"(«plan:{"id":"7","loop":7,"steps":[{"id":"8","days":2}],"size":"1.5","extra":{"a":"1"}}»)";
  check(kQwen,
        qwen_call(
            "plan",
            lines("<parameter=id> 7 </parameter> <parameter=loop> 7 </parameter> <parameter=steps> "
                  "[{'id':8,'days':'2'}] </parameter> <parameter=size> 1.5 </parameter> "
                  "<parameter=extra> {'a':'1'} </parameter>")),
        typed);
  check(kGranite, R"(<tool_call>{"name": "plan", "arguments": {"id": 7, "loop": 7,
      "steps": "[{\"id\": 8, \"days\": 2}]", "size": 1.5, "extra": {"a": "1"}}}</tool_call>)",
        typed);
}

std::string json_call(const std::string& text) {
  return "<tool_call>\n" + text + "\n</tool_call>";
}

std::string python_call(const std::string& text) {
  return "<|tool_call_start|>" + text + "<|tool_call_end|>";
}

TEST(LiteralCalls, MayHaveASlipOfSyntax) {
  for (const char* text : {R"({"name": "run", "arguments": {"cmd": "ls"}}})",
                           R"({"name": "run", "arguments": {"cmd": "ls"})",
                           R"({"name": "run", "arguments": {"cmd": "ls")",
                           R"({{"name": "run", "arguments": {"cmd": "ls"}}})",
                           R"({"name": "run" "arguments": {"cmd" "ls"}})",
                           R"({"name": "run", "arguments": {"cmd": "ls"]})",
                           R"({"name": "run", "arguments": {"cmd": "ls}})",
                           R"({"arguments": {"cmd": "ls"}}, "name": "run"})",
                           R"({name: "run", arguments: {cmd: "ls"}},)"}) {
    check(kGranite, json_call(text), kRan);
  }
  for (const char* text :
       {"run(cmd='ls')", "[run(cmd='ls')", "[run(cmd='ls']", "[run(cmd: 'ls'))]"}) {
    check(kLfm, python_call(text), kRan);
  }
  check(kGranite, R"(Ok. {"name": "run", "arguments": {"cmd": "ls"}}</tool_call>)",
        "«c:Ok. »" + kRan);
  check(kGranite, R"(<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</toolcall>)", kRan);
  check(kGranite, json_call(R"({"name": "g"} {"name": "g"})"), "«g:{}»«g:{}»");
  check(kGemma, R"(<|tool_call>call:run{cmd:<|"|>ls<|"|><tool_call|>)", kRan);
  check(format_of(Markup::harmony),
        R"( to=functions.run<|channel|>commentary<|message|>{"cmd": "ls"}})", kRan);
  check(kLfm, python_call(R"([run(cmd='dir C:\users')])"), R"(«run:{"cmd":"dir C:\\users"}»)");
}

TEST(LiteralCalls, MayLeaveQuotesUnescaped) {
  check(kLfm, python_call("[run(cmd='grep 'main' a.c')]"), R"(«run:{"cmd":"grep 'main' a.c"}»)");
  check(kLfm, python_call("[write(path='it's', text='p('a', b='c')'), run(cmd='ls')]"),
        R"x(«write:{"path":"it's","text":"p('a', b='c')"}»)x" + kRan);
  check(kGranite, json_call(R"({"name": "run", "arguments": {"cmd": "echo "a" > "b""}})"),
        R"(«run:{"cmd":"echo \"a\" > \"b\""}»)");
}

TEST(LiteralCalls, WithTwoReadingsAreContent) {
  for (const char* text : {"[run(cmd='echo 'a'), run(cmd='b')]", "[run(cmd='a', cmd='b')]",
                           "[run(cmd='a', 'b')]", "[write(path='a.txt, text='hi')]"}) {
    check_stays_text(kLfm, python_call(text));
  }
  for (const char* text : {R"({"name": "plan", "arguments": {"extra": {"a": 1, "id": "x"}})",
                           R"({"name": "write", "arguments": {"path": "a.txt, "text": "hi"}})"}) {
    check_stays_text(kGranite, json_call(text));
  }
  // Here the schema leaves one.
  check(kGranite, json_call(R"({"name": "plan", "arguments": {"steps": [{"days": 1], "size": 2}})"),
        R"(«plan:{"steps":[{"days":1}],"size":2}»)");
  check_stays_text(kGranite, R"(<tool_call>{"name": "run", "arguments": {"cmd": "ls")");
  check_stays_text(kGranite, R"(Send {"name": "run", "arguments": {"cmd": "ls"}} to it.)");
}

// A call of `run`, and one of `write`, as each markup has them in one reply.
struct Pair {
  Markup markup;
  std::string run;
  std::string write;
};

std::vector<Pair> pairs() {
  const std::string run = R"({"name": "run", "arguments": {"cmd": "ls"}})";
  const std::string arguments = R"({"path": "a.txt", "text": "hi"})";
  const std::string write = R"({"name": "write", "arguments": )" + arguments + "}";
  const std::string python = R"(write(path="a.txt", text="hi")])";
  return {
      {Markup::tagged, json_call(run), json_call(write)},
      {Markup::json_list, "<|tool_call|>[" + run + ", ", write + "]"},
      {Markup::tagged_python, R"(<|tool_call_start|>[run(cmd="ls"), )",
       python + "<|tool_call_end|>"},
      {Markup::bare, R"([run(cmd="ls"), )", python},
      {Markup::harmony, R"( to=functions.run<|channel|>commentary<|message|>{"cmd": "ls"}<|end|>)",
       "<|start|>assistant to=functions.write<|channel|>commentary<|message|>" + arguments},
      {Markup::function_tags, kRun, qwen_write("hi")},
      {Markup::argument_tags,
       "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>",
       "<tool_call>write<arg_key>path</arg_key><arg_value>a.txt</arg_value>"
       "<arg_key>text</arg_key><arg_value>hi</arg_value></tool_call>"},
      {Markup::invoke_tags,
       R"(<minimax:tool_call><invoke name="run"><parameter name="cmd">ls</parameter></invoke>)",
       R"(<invoke name="write"><parameter name="path">a.txt</parameter>)"
       R"(<parameter name="text">hi</parameter></invoke></minimax:tool_call>)"},
      {Markup::braced, R"(<|tool_call>call:run{cmd:<|"|>ls<|"|>}<tool_call|>)",
       R"(<|tool_call>call:write{path:<|"|>a.txt<|"|>,text:<|"|>hi<|"|>}<tool_call|>)"}};
}

TEST(AnyMarkup, GivesTheWholeCallsOfAReplyThatIsCut) {
  for (const auto& [markup, run, write] : pairs()) {
    check(format_of(markup), run + write, kRan + kWrote);
    for (std::size_t length = 0; length <= write.find("hi") + 2; ++length) {
      const std::string part = write.substr(0, length);
      const std::string events = parse(format_of(markup), run + part, {}, ReplyEnd::cut);
      ASSERT_TRUE(events.starts_with(kRan) && events.find("«write") == events.npos) << events;
      if (markup != Markup::harmony && length > write.find("a.txt")) {
        EXPECT_EQ(events.substr(kRan.size()), "«c:" + part + "»");
      }
    }
  }
  const std::string example = qwen_write(kRun + "\nand more");
  const std::string part = example.substr(0, example.find("more"));
  EXPECT_EQ(parse(kQwen, part, {}, ReplyEnd::cut), "«c:" + part + "»");
}

TEST(AnyMarkup, GivesACallToAToolThatWasNotOfferedAsContent) {
  for (const auto& [markup, run, write] : pairs()) {
    std::string reply = run + write;
    reply.replace(reply.find("write"), 5, "erase");
    const std::string events = parse(format_of(markup), reply);
    EXPECT_TRUE(events.starts_with(kRan + "«c:") && events.find("a.txt") != events.npos) << events;
    reply.replace(reply.find("run"), 3, "del");
    if (markup != Markup::harmony) {
      check_stays_text(format_of(markup), reply);
    }
  }
  std::string quoting = qwen_write(kRun);
  check_stays_text(kQwen, quoting.replace(quoting.find("write"), 5, "erase"));
}

TEST(AnyMarkup, CountsCallsThatEndTheReasoning) {
  for (const auto& [markup, run, write] : pairs()) {
    if (markup == Markup::harmony) {
      continue;
    }
    const ReplyFormat format = thinking_format(markup);
    const std::string calls = run + write;
    const std::string thought = "List it.\n" + calls;
    const std::string end = fmt::format("\n{}\n\n", syntax_of(markup).reasoning_end);
    const std::string meant = fmt::format("»{}{}", kRan, kWrote);
    EXPECT_EQ(parse(format, thought), "«r:List it." + meant);
    EXPECT_EQ(parse(format, thought + end), "«r:List it." + meant);
    EXPECT_EQ(parse(format, fmt::format("{} Yes:\n{}{}", thought, calls, end)),
              fmt::format("«r:{} Yes:{}", thought, meant));
    EXPECT_EQ(parse(format, fmt::format("{} Or not.{}", thought, end)),
              "«r:" + thought + " Or not.»");
    EXPECT_EQ(parse(format, thought + end + "No."), "«r:" + thought + "»«c:No.»");
    EXPECT_EQ(parse(format, thought, {}, ReplyEnd::cut), "«r:" + thought + "»");
  }
}

// What stands between « and » is spelled out in ordinary tokens.
std::string parse_tokens(const ReplyFormat& format, std::string_view text) {
  static const Tokenizer tokenizer = scratch_tokenizer(
      {"<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|tool_call_start|>",
       "<|tool_call_end|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"},
      {}, {"<think>", "</think>", "<tool_call>", "</tool_call>"});
  std::vector<TokenId> tokens;
  for (bool is_spelled = false; !text.empty(); is_spelled = !is_spelled) {
    const std::string_view part = text.substr(0, text.find(is_spelled ? "»" : "«"));
    std::ranges::copy((is_spelled ? byte_tokenizer() : tokenizer).encode(part),
                      std::back_inserter(tokens));
    text.remove_prefix(std::min(text.size(), part.size() + std::string_view("«").size()));
  }
  return parse(tokenizer, format, tokens);
}

TEST(TagsWithTokens, AreTextWhereTheyAreSpelledOut) {
  EXPECT_EQ(
      parse_tokens(thinking_format(), "The tag is «</think>», so cut there.\n</think>\n\nDone."),
      "«r:The tag is </think>, so cut there.»«c:Done.»");
  EXPECT_EQ(parse_tokens(kQwen, "«<think>» opens it"), "«c:<think> opens it»");
  EXPECT_EQ(parse_tokens(format_of(Markup::harmony),
                         R"(<|channel|>commentary to=functions.write json<|message|>)"
                         R"({"path":"t.py","text":"END = '«<|end|>»'"}<|call|>)"),
            R"(«write:{"path":"t.py","text":"END = '<|end|>'"}»)");
  EXPECT_EQ(parse_tokens(kGemma,
                         "<|channel>thought\nAt «<channel|>».\n<channel|>"
                         R"(<|tool_call>call:run{cmd:<|"|>«<|"|>}<tool_call|>»<|"|>}<tool_call|>)"),
            R"(«r:At <channel|>.»«run:{"cmd":"<|\"|>}<tool_call|>"}»)");
  const std::string quoted = python_call("[run(cmd='ls')]");
  EXPECT_EQ(parse_tokens(kLfm, "«" + quoted + "»"), "«c:" + quoted + "»");
}

TEST(TagsWithTokens, TellAValueFromTheNextCall) {
  const std::string between = lines(
      "a </parameter> </function> «</tool_call> <tool_call>» <function=run> <parameter=cmd> b");
  EXPECT_EQ(parse_tokens(kQwen, qwen_write(between)).find("«run"), std::string::npos);
  EXPECT_EQ(parse_tokens(kQwen, qwen_write("</think>") + kRun),
            R"(«write:{"path":"a.txt","text":"</think>"}»)" + kRan);
  // Models do spell these, as Granite 3 shows.
  EXPECT_EQ(parse_tokens(kQwen, "«" + kRun + "»"), kRan);
}

}  // namespace
}  // namespace moerun
