#include "text/markup.h"

namespace moerun {
namespace {

constexpr ElementTags kFunctionTags{.call_start = "<function=",
                                    .call_end = "</function>",
                                    .key_start = "<parameter=",
                                    .value_end = "</parameter>",
                                    .name_end = ">",
                                    .pads_values = true};

constexpr ElementTags kArgumentTags{.key_start = "<arg_key>",
                                    .key_end = "</arg_key>",
                                    .value_start = "<arg_value>",
                                    .value_end = "</arg_value>"};

constexpr ElementTags kInvokeTags{.call_start = "<invoke name=\"",
                                  .call_end = "</invoke>",
                                  .key_start = "<parameter name=\"",
                                  .value_end = "</parameter>",
                                  .name_end = "\">"};

// In the order of Markup.
constexpr std::array<Syntax, kMarkupCount> kSyntaxes{{
    {},
    {.signs = {"<tool_call>"},
     .block_starts = {"<tool_call>"},
     .block_end = "</tool_call>",
     .elements = &kFunctionTags},
    {.signs = {"<|tool_call|>"},
     .block_starts = {"<|tool_call|>", "<tool_call>"},
     .block_end = "</tool_call>",  // Only after the second start.
     .lists_calls = true},
    {.signs = {"<|tool_call_start|>", "<|tool_list_start|>"},
     .block_starts = {"<|tool_call_start|>"},
     .block_end = "<|tool_call_end|>",
     .lists_calls = true,
     .form = CallForm::python},
    {.signs = {"<|header_start|>", "<|start_header_id|>"},
     .block_starts = {"<|python_start|>", "<|python_tag|>"},
     .block_end = "<|python_end|>",
     .is_bare = true,
     .lists_calls = true,
     .form = CallForm::python},
    // A call is a message to NAME_PREFIX NAME, and its text is the arguments alone.
    {.signs = {"<|channel|>"},
     .reasoning_start = "<|channel|>",
     .reasoning_label = "analysis<|message|>",
     .reasoning_end = "<|end|>",
     .name_prefix = "functions.",
     .stop_tags = {"<|call|>", "<|return|>"}},
    {.signs = {"<parameter="},
     .block_starts = {"<tool_call>"},
     .block_end = "</tool_call>",
     .form = CallForm::elements,
     .elements = &kFunctionTags},
    {.signs = {"<arg_key>"},
     .reasoning_label = "",
     .block_starts = {"<tool_call>"},
     .block_end = "</tool_call>",
     .form = CallForm::elements,
     .elements = &kArgumentTags,
     .stop_tags = {"<|observation|>"}},
    {.signs = {"<minimax:tool_call>"},
     .block_starts = {"<minimax:tool_call>"},
     .block_end = "</minimax:tool_call>",
     .lists_calls = true,
     .form = CallForm::elements,
     .elements = &kInvokeTags},
    {.signs = {"<|tool_call>"},
     .reasoning_start = "<|channel>",
     .reasoning_label = "thought\n",
     .reasoning_end = "<channel|>",
     .block_starts = {"<|tool_call>"},
     .block_end = "<tool_call|>",
     .form = CallForm::braced,
     .name_prefix = "call:",
     .quote = "<|\"|>",
     .stop_tags = {"<|tool_response>"}},
}};

}  // namespace

const Syntax& syntax_of(Markup markup) {
  return kSyntaxes.at(static_cast<int>(markup));
}

}  // namespace moerun
