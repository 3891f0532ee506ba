// Shows whether the time and memory of the text layer grow linearly with its input.
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <new>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/chat_format.h"

namespace {

std::size_t heap_bytes = 0;
std::size_t peak_heap_bytes = 0;

}  // namespace

// The resident size would not do: it hides what the allocator reuses.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = std::malloc(bytes);
  if (memory == nullptr) {
    throw std::bad_alloc();
  }
  heap_bytes += malloc_usable_size(memory);
  peak_heap_bytes = std::max(peak_heap_bytes, heap_bytes);
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  heap_bytes -= malloc_usable_size(memory);
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  operator delete(memory);
}

namespace moerun {
namespace {

constexpr const char* kUsage = R"(usage: text_growth FOLDER [TEMPLATE]

Prints processor time (the least of three runs) and peak heap, at one size and at ten times it:
of the folder's tokenizer or, given a template, of conversations and of replies in every markup.
)";

constexpr int kRuns = 3;

void measure(const std::function<void()>& work) {
  const std::size_t before = peak_heap_bytes = heap_bytes;
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < kRuns; ++run) {
    const std::clock_t start = std::clock();
    work();
    least = std::min(least, std::clock() - start);
  }
  fmt::print("{:9.1f} ms {:7.1f} MiB", 1e3 * least / CLOCKS_PER_SEC,
             static_cast<double>(peak_heap_bytes - before) / (1 << 20));
}

// An input that grows by repeating its middle.
struct Input {
  const char* name;
  std::string start;
  std::string middle;
  std::string end;
};

void compare(const Input& input, int repeats, const std::function<void(const std::string&)>& work) {
  fmt::print("{:7} {:26}", repeats, input.name);
  for (const int count : {repeats, 10 * repeats}) {
    std::string text = input.start;
    for (int index = 0; index < count; ++index) {
      text += input.middle;
    }
    text += input.end;
    measure([&] { work(text); });
  }
  fmt::print("\n");
}

void compare_texts(const Tokenizer& tokenizer) {
  const auto encode = [&](const std::string& text) { std::ignore = tokenizer.encode(text); };
  compare(
      {"sentences of 50 bytes", "", "The ferry left at 6:45, and they had missed it.\n\n\n", ""},
      2000, encode);
  for (const auto& [name, character] : {std::pair("spaces", " "),
                                        {"newlines", "\n"},
                                        {"letters", "a"},
                                        {"capitals", "A"},
                                        {"digits", "7"},
                                        {"punctuation marks", "!"},
                                        {"CJK characters", "中"},
                                        {"combining marks", "\u0301"}}) {
    compare({name, "", character, ""}, 100'000, encode);
  }
}

void compare_conversations(const ChatFormat& format) {
  const std::string user = R"({"role": "user", "content": "What is the weather in Oslo?"})";
  const std::string reply = R"(, {"role": "assistant", "content": "It is raining."}, )";
  const std::string call = R"(, {"role": "assistant", "tool_calls": [
      {"function": {"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}}]},
      {"role": "tool", "content": "Rain"})";
  const std::string tool = R"({"function": {"name": "weather", "description": "The weather",
      "parameters": {"properties": {"city": {"type": "string"}}}}})";
  const std::string start = R"({"messages": [)" + user;
  const auto prompt = [&](const std::string& text) {
    std::ignore = format.prompt(parse_json(text, "the request"));
  };
  compare({"turns", start, reply + user, "]}"}, 500, prompt);
  compare({"tools", start + R"(], "tools": [)" + tool, "," + tool, "]}"}, 100, prompt);
  compare({"calls with results", start, call, R"(], "tools": [)" + tool + "]}"}, 150, prompt);
}

void compare_replies() {
  const Tokenizer bytes = Tokenizer::of_bytes();
  const auto tools = std::make_shared<const Json>(parse_json(R"({"f": null})", "the tools"));
  const std::string line = "A line of a reply, with <b> and [é] in it.\n";
  const std::string call =
      "<tool_call><function=f><parameter=a>b</parameter></function></tool_call>";
  for (const auto& [markup, input] : std::vector<std::pair<Markup, Input>>{
           {Markup::tagged, {"lines of reasoning", "<think>", line, "</think>"}},
           {Markup::bare, {"lines of content", "", line, ""}},
           {Markup::tagged,
            {"lines in a JSON call", R"(<tool_call>{"name": "f", "arguments": {"a": ")", line,
             R"("}})"}},
           {Markup::function_tags,
            {"lines in an XML call", "<tool_call><function=f><parameter=a>", line,
             "</parameter></function>"}},
           {Markup::function_tags,
            {"XML calls in one's value", "<tool_call><function=f><parameter=a>", call,
             "</parameter></function>"}},
           {Markup::function_tags, {"XML calls", "", call, ""}},
           {Markup::tagged_python, {"Python calls", "<|tool_call_start|>[", "f(a='b'), ", "]"}},
           {Markup::json_list, {"broken calls", "", R"(<|tool_call|>[{"name"]])", ""}},
           {Markup::harmony,
            {"Harmony messages", "", "<|channel|>final<|message|>Yes<|end|>", ""}}}) {
    const ReplyFormat format{.markup = markup, .may_think = true, .tools = tools};
    compare(input, 2000, [&](const std::string& text) {
      ReplyParser parser(bytes, format, {"END"});
      for (const unsigned char byte : text) {
        parser.add(byte);
      }
      parser.finish(ReplyEnd::natural);
    });
  }
}

}  // namespace
}  // namespace moerun

int main(int argc, char** argv) {
  using namespace moerun;
  if (argc != 2 && argc != 3) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  try {
    const Tokenizer tokenizer = Tokenizer::load(argv[1]);
    if (argc == 2) {
      fmt::print("{:34}", "Loading");
      measure([&] { Tokenizer::load(argv[1]); });
      fmt::print("\n");
      compare_texts(tokenizer);
    } else {
      compare_conversations(ChatFormat::load(argv[1], tokenizer, argv[2]));
      compare_replies();
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "text_growth: %s\n", error.what());
    return 1;
  }
  return 0;
}
