// What shapes a reply: the checkpoint's generation settings.
#include <gtest/gtest.h>

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/scratch_folder.h"
#include "runner/generation_config.h"

namespace moerun {
namespace {

class Settings : public testing::Test {
 protected:
  GenerationConfig read(const std::map<std::string, std::string>& files) {
    for (const auto& [name, text] : files) {
      folder_.write(name, text);
    }
    return read_generation_config(folder_.path(), [](std::string_view text) {
      return text == "<end>" ? std::optional(9) : std::nullopt;
    });
  }

  SamplingRule sampling(const std::string& text) {
    return read({{"generation_config.json", text}}).sampling;
  }

 private:
  fixtures::Folder folder_;
};

TEST_F(Settings, StopTokensComeFromAllThreeFiles) {
  EXPECT_TRUE(read({}).stop_tokens.empty());
  const GenerationConfig config = read({
      {"config.json", R"({"eos_token_id": 0, "text_config": {"eos_token_id": [4]}})"},
      {"generation_config.json", R"({"eos_token_id": [7, 0]})"},
      {"tokenizer_config.json", R"({"eos_token": "<end>"})"},
  });
  EXPECT_EQ(config.stop_tokens, (std::vector{0, 4, 7, 9}));
  const GenerationConfig old_style = read({
      {"config.json", R"({"eos_token_id": null, "text_config": null})"},
      {"generation_config.json", R"({"eos_token_id": -1})"},
      {"tokenizer_config.json", R"({"eos_token": {"__type": "AddedToken", "content": "<end>"}})"},
  });
  EXPECT_EQ(old_style.stop_tokens, std::vector{9});
}

TEST_F(Settings, SamplingIsGreedyUnlessAskedFor) {
  EXPECT_EQ(read({}).sampling.temperature, 0);
  EXPECT_EQ(sampling(R"({"temperature": 0.6})").temperature, 0);
  EXPECT_EQ(sampling(R"({"do_sample": true, "temperature": null})").temperature, 1);
  EXPECT_EQ(sampling(R"({"top_k": -1})").top_k, 0);
  const SamplingRule rule = sampling(R"({"do_sample": true, "temperature": 0.6, "top_k": 20.0,
      "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1})");
  EXPECT_EQ(rule.temperature, 0.6F);
  EXPECT_EQ(rule.top_k, 20);
  EXPECT_EQ(rule.top_p, 0.95F);
  EXPECT_EQ(rule.min_p, 0.05F);
  EXPECT_EQ(rule.repetition_penalty, 1.1F);
}

TEST_F(Settings, AnErrorNamesTheFileAndTheField) {
  const std::map<std::string, std::string> bad{
      {"top_p", "1.5"},   {"temperature", R"("hot")"}, {"top_k", "2.5"},
      {"do_sample", "3"}, {"repetition_penalty", "0"}, {"eos_token_id", "[1, 1e99]"},
  };
  for (const auto& [field, value] : bad) {
    try {
      sampling(std::string("{\"").append(field).append("\":").append(value).append("}"));
      ADD_FAILURE() << field << " was accepted";
    } catch (const Error& error) {
      const std::string_view message = error.what();
      EXPECT_TRUE(message.find("generation_config.json: " + field) != std::string_view::npos)
          << message;
    }
  }
}

}  // namespace
}  // namespace moerun
