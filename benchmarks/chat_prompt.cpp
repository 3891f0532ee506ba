// Times the way from a coding agent's request to its prompt's tokens.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/fail.h"
#include "text/chat_format.h"

namespace moerun {
namespace {

constexpr const char* kUsage = R"(usage: chat_prompt FOLDER TEXT [TEMPLATE]

Times ChatFormat::prompt with the folder's tokenizer, on a conversation of 16,000 tokens: 20 tools,
and calls whose results are lines of the text file.
)";

constexpr std::size_t kTokens = 16'000;
constexpr int kTools = 20;
constexpr int kRuns = 51;

// The text's lines, round and round.
class Lines {
 public:
  explicit Lines(const std::string& text) : stream_(text + '\n') {}

  std::string take(std::size_t bytes) {
    std::string text;
    for (std::string line; text.size() < bytes; text += line + '\n') {
      if (!std::getline(stream_, line)) {
        stream_.clear();
        stream_.seekg(0);
      }
    }
    return text;
  }

 private:
  std::istringstream stream_;
};

Json make_request(const ChatFormat& format, Lines lines) {
  Json request;
  for (int index = 0; index < kTools; ++index) {
    Json& function = request["tools"][index]["function"];
    function["name"] = fmt::format("tool_{}", index);
    function["description"] = lines.take(400);
    for (const char* name : {"path", "pattern", "mode"}) {
      function["parameters"]["properties"][name]["type"] = "string";
    }
  }
  const auto add = [&](const char* role, std::size_t bytes) -> Json& {
    Json& message = request["messages"].emplace_back();
    message["role"] = role;
    message["content"] = lines.take(bytes);
    return message;
  };
  add("system", 8000);
  add("user", 300);
  while (format.prompt(request).tokens.size() < kTokens) {
    Json& function = add("assistant", 100)["tool_calls"][0]["function"];
    function["name"] = "tool_0";
    function["arguments"] = R"({"path": "src/main.cpp"})";
    add("tool", 1000);
  }
  return request;
}

void run(const ChatFormat& format, const Json& request) {
  std::vector<std::chrono::duration<double, std::milli>> times;
  std::size_t tokens = 0;
  for (int index = 0; index < kRuns; ++index) {
    const auto start = std::chrono::steady_clock::now();
    tokens = format.prompt(request).tokens.size();
    times.emplace_back(std::chrono::steady_clock::now() - start);
  }
  const auto first = times.front();
  std::ranges::sort(times);
  fmt::print("{} messages, {} tokens: {:.1f} ms at first, then a median of {:.1f} ms\n",
             request["messages"].size(), tokens, first.count(), times[kRuns / 2].count());
}

}  // namespace
}  // namespace moerun

int main(int argc, char** argv) {
  using namespace moerun;
  if (argc != 3 && argc != 4) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  try {
    const auto load = [&] {
      return ChatFormat::load(argv[1], Tokenizer::load(argv[1]),
                              argc == 4 ? std::optional(argv[3]) : std::nullopt);
    };
    const Json request = make_request(load(), Lines(read_file(argv[2])));
    run(load(), request);  // With a tokenizer that has seen none of the text.
  } catch (const std::exception& error) {
    std::fprintf(stderr, "chat_prompt: %s\n", error.what());
    return 1;
  }
  return 0;
}
