// The input is a chat template, which is parsed and then given a conversation.
#include <cassert>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/chat/variables.h"
#include "text/jinja/template.h"
#include "text/utf8.h"

namespace moerun {
namespace {

// Far below the real limit, so that endless loops do not take the run's time.
constexpr std::int64_t kSteps = 50'000;

constexpr std::string_view kRequest = R"({
  "messages": [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Grüße, 世界 <b>"},
    {"role": "assistant", "reasoning": "Hm", "tool_calls": [
      {"function": {"name": "f", "arguments": {"a": [1, -2.5e300, null, true]}}}]},
    {"role": "tool", "content": "18446744073709551615"}],
  "tools": [{"function": {"name": "f", "parameters": {"maximum": 18446744073709551615}}}]})";

void render(std::string_view source) {
  static const Json request = parse_json(kRequest, "the request");
  jinja::Dict variables;
  chat::add_request(variables, request);
  try {
    const std::string prompt = jinja::Template(source, "the input").render(variables, kSteps);
    assert(valid_prefix(prompt) == prompt.size());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the right answer to a bad template.
  }
}

}  // namespace
}  // namespace moerun

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  moerun::render({reinterpret_cast<const char*>(data), size});
  return 0;
}
