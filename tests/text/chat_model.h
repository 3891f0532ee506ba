// Chat templates to test with: any source, and the published ones.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/scratch_folder.h"
#include "text/chat_format.h"
#include "text/scratch_tokenizer.h"

namespace moerun {

using Strings = std::vector<std::string>;

inline constexpr const char* kChatMl =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

inline constexpr const char* kTools =
    R"("tools": [{"type": "function", "function": {"name": "weather",
    "parameters": {"type": "object", "properties": {"days": {"enum": [1, 2], "default": 1}}}}}])";

inline std::string message(const char* role, const std::string& content) {
  return fmt::format(R"({{"role": "{}", "content": {}}})", role, reply::quote(content));
}

// A template, with a tokenizer of bytes in which each <|tag|> of the template is a special token.
class Model {
 public:
  explicit Model(const std::string& source)
      : tokenizer(scratch_tokenizer(tags_of(source), {}, {"<think>", "</think>"})) {
    folder_.write("chat_template.jinja", source);
    folder_.write("tokenizer_config.json", R"({"bos_token": "^", "eos_token": "$"})");
    format_ = ChatFormat::load(folder_.path(), tokenizer);
  }

  [[nodiscard]] ChatPrompt prompt(const Strings& messages, const std::string& more = "") const {
    return format_->prompt(request(messages, more));
  }

  [[nodiscard]] std::string text(const Strings& messages, const std::string& more = "") const {
    return decode(prompt(messages, more).tokens);
  }

  // With no normalisation, as transformers gives them.
  [[nodiscard]] std::vector<TokenId> exact_ids(const Strings& messages) const {
    return tokenizer.encode(ChatTemplate::load(folder_.path()).render(request(messages, "")));
  }

  [[nodiscard]] std::string error(const Strings& messages, const std::string& more = "") const {
    try {
      return "no error: " + text(messages, more);
    } catch (const Error& error) {
      return error.what();
    }
  }

  [[nodiscard]] std::string decode(std::span<const TokenId> tokens) const {
    return tokenizer.decode(tokens);
  }

  [[nodiscard]] int count_special(const ChatPrompt& prompt) const {
    return static_cast<int>(
        std::ranges::count_if(prompt.tokens, [&](TokenId id) { return tokenizer.is_special(id); }));
  }

  [[nodiscard]] Strings prefixes(const ChatPrompt& prompt) const {
    Strings texts;
    for (const int length : prompt.snapshots) {
      texts.push_back(decode(std::span(prompt.tokens).first(length)));
    }
    return texts;
  }

  const Tokenizer tokenizer;

 private:
  static std::set<std::string> tags_of(const std::string& source) {
    std::set<std::string> tags;
    for (std::size_t at = source.find('<'); at != source.npos; at = source.find('<', at + 1)) {
      const std::size_t end = source.find_first_of("<> \n'", at + 1);
      const std::string tag = source.substr(at, end + 1 - at);
      if (tag.ends_with('>') && (tag.starts_with("<|") || tag.ends_with("|>"))) {
        tags.insert(tag);
      }
    }
    for (const char* tag : {"]~!b[", "]~b]", "[e~["}) {  // MiniMax's.
      if (source.find(tag) != source.npos) {
        tags.insert(tag);
      }
    }
    return tags;
  }

  static Json request(const Strings& messages, const std::string& more) {
    return parse_json(fmt::format(R"({{"messages": [{}]{}{}}})", fmt::join(messages, ","),
                                  more.empty() ? "" : ",", more),
                      "the request");
  }

  fixtures::Folder folder_;
  std::optional<ChatFormat> format_;
};

inline const std::string kHello = message("user", "Hello");

struct Published {
  const char* file;
  Markup markup;
  const char* header;
  const char* stop_tokens;
};

inline constexpr Published kQwen3{"templates/Qwen-Qwen3-0.6B", Markup::tagged,
                                  "<|im_start|>assistant\n", "<|im_end|>"};
inline constexpr Published kQwen35{"templates/Qwen3.5-4B", Markup::function_tags,
                                   "<|im_start|>assistant\n<think>\n", "<|im_end|>"};
inline constexpr Published kLfm2{"templates/LFM2-8B-A1B", Markup::tagged_python,
                                 "<|im_start|>assistant\n", "<|im_end|>"};
inline constexpr Published kGranite3{"templates/ibm-granite-granite-3.3-2B-Instruct",
                                     Markup::json_list, "<|start_of_role|>assistant<|end_of_role|>",
                                     "<|end_of_text|>"};
inline constexpr Published kGranite4{"templates/ibm-granite-granite-4.0", Markup::tagged,
                                     kGranite3.header, "<|end_of_text|>"};
inline constexpr Published kGptOss{"templates/openai-gpt-oss-120b", Markup::harmony,
                                   "<|start|>assistant", "<|call|><|return|>"};
inline constexpr Published kLlama{"templates/meta-llama-Llama-3.1-8B-Instruct", Markup::bare,
                                  "<|start_header_id|>assistant<|end_header_id|>\n\n",
                                  "<|eot_id|>"};
inline constexpr Published kPhi{"templates/microsoft-Phi-3.5-mini-instruct", Markup::none,
                                "<|assistant|>\n", "<|end|>"};
inline constexpr Published kMistral{"templates/mistralai-Mistral-Nemo-Instruct-2407", Markup::none,
                                    "", ""};
inline constexpr Published kGemma{"next-templates/google-gemma-4-31B-it", Markup::braced,
                                  "<|turn>model\n<|channel>thought\n<channel|>",
                                  "<turn|><|tool_response>"};
inline constexpr Published kGlm{"next-templates/GLM-4.6", Markup::argument_tags, "<|assistant|>",
                                "<|user|><|observation|>"};
inline constexpr Published kMiniMax{"next-templates/MiniMax-M2", Markup::invoke_tags,
                                    "]~b]ai\n<think>\n", "[e~["};
inline constexpr Published kNemotron{"next-templates/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
                                     Markup::function_tags, kQwen35.header, "<|im_end|>"};
inline constexpr Published kCoder{"next-templates/Qwen3-Coder", Markup::function_tags,
                                  kQwen3.header, "<|im_end|>"};
inline constexpr Published kGranite41{"next-templates/ibm-granite-granite-4.1", Markup::tagged,
                                      kGranite3.header, "<|end_of_text|>"};

inline constexpr std::array kWithTools{kQwen3,    kQwen35, kLfm2,     kGranite3, kGranite4,
                                       kGptOss,   kLlama,  kGemma,    kGlm,      kMiniMax,
                                       kNemotron, kCoder,  kGranite41};

inline std::vector<Published> all_published() {
  std::vector<Published> all(kWithTools.begin(), kWithTools.end());
  all.insert(all.end(), {kPhi, kMistral});
  return all;
}

class PublishedTemplates : public testing::Test {
 protected:
  void SetUp() override {
    if (folder_ == nullptr || *folder_ == '\0') {
      GTEST_SKIP() << "set MOERUN_TEST_DATA to a folder that holds templates/";
    }
  }

  [[nodiscard]] std::string source(const Published& published) const {
    return read_file(fmt::format("{}/{}.jinja", folder_, published.file));
  }

  [[nodiscard]] Model load(const Published& published) const { return Model(source(published)); }

  // As a coding agent sends it, with results in another order than their calls.
  const Strings agent_ = {
      message("system", "S1"),
      message("developer", "S2"),
      R"({"role": "user", "content": [{"type": "text", "text": "U1"}]})",
      R"({"role": "assistant", "content": "A1", "reasoning_content": "R1", "tool_calls": [
          {"id": "a",
           "function": {"name": "weather", "arguments": "{\"city\":\"Oslo\",\"hot\":true}"}},
          {"id": "b", "function": {"name": "clock", "arguments": ""}}]})",
      R"({"role": "tool", "tool_call_id": "b", "content": "T2"})",
      R"({"role": "tool", "tool_call_id": "a", "content": "T1"})",
      message("system", "S3"),
      R"({"role": "assistant", "content": "A2", "reasoning_content": "R2", "tool_calls": []})",
      message("user", "U2"),
  };

  [[nodiscard]] Strings agent_until(int count) const {
    return {agent_.begin(), agent_.begin() + count};
  }

 private:
  const char* folder_ = std::getenv("MOERUN_TEST_DATA");
};

}  // namespace moerun
