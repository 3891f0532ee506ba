// How models mark up their reasoning and calls, as data. README.md, here, shows each.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moerun {

enum class Markup : std::uint8_t {
  none,
  tagged,         // Qwen3, Qwen3-Next and Granite 4
  json_list,      // Granite 3
  tagged_python,  // LFM2
  bare,           // Llama 4
  harmony,        // gpt-oss
  function_tags,  // Qwen3-Coder, Qwen3.5 and later, and Nemotron 3
  argument_tags,  // GLM
  invoke_tags,    // MiniMax
  braced,         // Gemma 4
};

inline constexpr int kMarkupCount = static_cast<int>(Markup::braced) + 1;

// What a model is taught to write between a block's tags.
enum class CallForm : std::uint8_t {
  json,      // {"name": "f", "arguments": {"k": "v"}}
  python,    // f(k="v")
  braced,    // NAME_PREFIX f{k:QUOTE v QUOTE}
  elements,  // As ElementTags says, where a string has no quotes or escapes.
};

// A call is these, with a line break or none after each line:
//
//   CALL_START name NAME_END
//   KEY_START key NAME_END value VALUE_END         for each argument
//   CALL_END
//
// Without a `name_end`, the name stands alone, and an argument is:
//
//   KEY_START key KEY_END
//   VALUE_START value VALUE_END
struct ElementTags {
  std::string_view call_start{};
  std::string_view call_end{};
  std::string_view key_start{};
  std::string_view key_end{};
  std::string_view value_start{};
  std::string_view value_end{};
  std::string_view name_end{};
  bool pads_values = false;  // With a line break on each side.
};

// What a markup lacks is empty.
struct Syntax {
  // Texts that give the markup away, in a template or as tokens.
  std::array<std::string_view, 2> signs{};

  std::string_view reasoning_start = "<think>";
  std::string_view reasoning_label = "\n";  // Follows that tag.
  std::string_view reasoning_end = "</think>";

  // Around calls. The model is taught the first start, and may write the second.
  std::array<std::string_view, 2> block_starts{};
  std::string_view block_end{};
  bool is_bare = false;      // The model is taught to leave out these tags.
  bool lists_calls = false;  // One block holds all calls. JSON and Python ones are in brackets.

  CallForm form = CallForm::json;
  std::string_view name_prefix{};
  std::string_view quote{};
  // Also set where the form is another, if the model's relatives write these.
  const ElementTags* elements = nullptr;

  // Tokens that end a reply, besides the one that closes an assistant's message.
  std::array<std::string_view, 2> stop_tags{};
};

const Syntax& syntax_of(Markup markup);

}  // namespace moerun
