// From configs and checkpoints to descriptions. The oracle checks what those compute.
#include "model/load.h"
#include "model/facts.h"
#include "model/ngram_rows.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/files.h"
#include "checkpoint/fixtures.h"

namespace moerun::fixtures {
namespace {

const Attention& attention_of(const ModelDescription& model, int layer = 0) {
  return std::get<Attention>(model.blocks.at(2 * layer).branches[0].operation);
}

const RoutedExperts& experts_of(const ModelDescription& model, int layer = 0) {
  return std::get<RoutedExperts>(model.blocks.at(2 * layer + 1).branches[0].operation);
}

// Those of the head, the queries, the router and the experts.
std::string formats_of(const ModelDescription& model) {
  const RoutedExperts& routed = experts_of(model);
  return format_name(model.head.weight->format()) + " " +
         format_name(attention_of(model).query.weight->format()) + " " +
         format_name(routed.router.weight->format()) + " " +
         format_name(routed.experts.down.weight->format());
}

std::filesystem::path oracle_case(const std::string& name) {
  const std::filesystem::path folder = "tests/oracle/cases/" + name;
  return exists(folder) ? folder : std::filesystem::path(MOERUN_FAMILY_CASES) / name;
}

// An oracle case with changes. A null in `changes` is written as null.
class Edited : public ::testing::Test {
 protected:
  void write_config(const std::string& name, std::string_view changes) const {
    Json config = read_json_file(oracle_case(name) / "config.json");
    Json& text = config.contains("text_config") ? config["text_config"] : config;
    text.update(parse_json(changes, "the changes"));
    folder.write("config.json", config.dump());
  }

  [[nodiscard]] ModelDescription describe(const std::string& name, std::string_view changes) const {
    write_config(name, changes);
    return load_synthetic(folder.path() / "config.json");
  }

  ModelDescription load(
      const std::string& name, std::string_view changes,
      const std::function<void(TestTensors&)>& edit = [](TestTensors&) {}) const {
    TestTensors tensors;
    for (const auto& [key, tensor] : open_tensors(oracle_case(name))) {
      tensors[key] = {tensor.type, tensor.shape, tensor.data.head(tensor.data.size())};
    }
    edit(tensors);
    folder.write("model.safetensors", safetensors_file(tensors));
    write_config(name, changes);
    return load_checkpoint(folder.path());
  }

  Folder folder;
};

TEST(Load, QuantizesFloatsAndKeepsRoutersAtEightBits) {
  const Format q4 = Format::affine(4);
  EXPECT_EQ(formats_of(load_checkpoint(oracle_case("gpt_oss-hf"))), "bf16 bf16 bf16 mxfp4");
  EXPECT_EQ(formats_of(load_checkpoint(oracle_case("gpt_oss-hf"), q4)), "q4 q4 q8 mxfp4");
  EXPECT_EQ(formats_of(load_checkpoint(oracle_case("mixtral-mlx"), Format::mxfp4())),
            "q4 q4 q4 q4");
  const auto granite = load_checkpoint(oracle_case("granitemoe-hf/"), Format::affine(4, 128));
  EXPECT_EQ(formats_of(granite), "q4g128 q4g128 q8 bf16");
  EXPECT_EQ(granite.head.weight, granite.embedding);
  EXPECT_EQ(granite.name, "granitemoe-hf");
}

TEST(Load, SyntheticFormats) {
  EXPECT_EQ(formats_of(load_synthetic("configs/mixtral-8x7b.json")), "q4 q4 q8 q4");
  EXPECT_EQ(formats_of(load_synthetic("configs/gpt-oss-20b.json")), "q4 q4 q8 mxfp4");
  EXPECT_EQ(formats_of(load_synthetic("configs/gpt-oss-20b-MXFP4-Q4.json")), "q4 q4 q8 mxfp4");
  const auto model = load_synthetic("configs/gpt-oss-20b.json", 3, Format::affine(8));
  EXPECT_EQ(formats_of(model), "q8 q8 q8 q8");
  EXPECT_EQ(model.layers(), 3);
  EXPECT_EQ(model.name, "gpt-oss-20b");
  EXPECT_TRUE(fails_with([] { load_synthetic("configs/gpt-oss-20b.json", 25); }, {"is 24", "25"}));
}

TEST(Load, CountsBytes) {
  const Format bf16 = Format::floats(FloatType::bf16);
  const auto granite = load_synthetic("configs/granite-3.1-1b-a400m.json", 0, bf16);
  constexpr std::int64_t kInMatrices = 1'334'628'352 - 49 * 1024;  // Less the norms.
  EXPECT_EQ(weight_bytes(granite), 2 * kInMatrices);
  EXPECT_EQ(weight_bytes_per_token(granite), 2 * (kInMatrices - 24LL * 24 * 3 * 512 * 1024));
  const auto mixtral = load_synthetic("configs/mixtral-8x7b.json", 0, bf16);
  EXPECT_EQ(weight_bytes(mixtral), 2 * (46'702'792'704 - 65 * 4096));
}

// Each total is the model's count of parameters, less those of its norms, biases and convolutions.
TEST(Load, HybridAndLaterConfigsHaveThePublishedSizes) {
  const std::map<std::string, std::int64_t> totals = {
      {"granite-4.0-h-tiny", 6'939'037'248 - 81LL * 1536 - 36LL * (3072 + 5 * 3328 + 3 * 48)},
      {"lfm2-8b-a1b", 8'339'930'560 - 49LL * 2048 - 18LL * 3 * 2048 - 6LL * 128 - 22LL * 32},
      {"llama-4-scout-17b-16e", 107'769'861'120 - 97LL * 5120},
      {"phi-3.5-moe", 41'873'153'344 - 130LL * 4096 - 32LL * 10240 - 32064},
      {"qwen3.5-35b-a3b", 34'660'610'688 - 81LL * 2048 - 30LL * (4 * 8192 + 192) - 10LL * 512},
  };
  for (const auto& [name, total] : totals) {
    const auto model =
        load_synthetic("configs/" + name + ".json", 0, Format::floats(FloatType::bf16));
    EXPECT_EQ(weight_bytes(model), 2 * total) << name;
  }
}

TEST(Load, LongRopeChoosesItsFactorsByTheContext) {
  const auto first_frequency = [](int context) {
    return attention_of(load_synthetic("configs/phi-3.5-moe.json", 1, {}, context))
        .rope->frequencies.at(0);
  };
  EXPECT_FLOAT_EQ(first_frequency(4096), 1);
  EXPECT_FLOAT_EQ(first_frequency(4097), 1 / 1.02F);
  EXPECT_FLOAT_EQ(first_frequency(0), 1 / 1.02F);
}

TEST(Load, ViewsOfRowsKeepTheirFormat) {
  const auto model = load_checkpoint(oracle_case("qwen3_5_moe-hf"), Format::affine(4));
  EXPECT_EQ(attention_of(model, 1).query.weight->format(), Format::affine(4));
  const Linear gate = attention_of(model, 1).gate.value_or(Linear{});
  EXPECT_EQ(gate.weight->format(), Format::affine(4));
  const SharedExpert shared = experts_of(model).shared.value_or(SharedExpert{});
  EXPECT_EQ(shared.gate.value_or(Linear{}).weight->format(), Format::affine(8));
}

TEST_F(Edited, Llama4sTemperatureIsANumberOrATruthValue) {
  for (const auto& [value, expected] : {std::pair("4", 0.1F), {"true", 0.1F}, {"false", 0.0F}}) {
    const auto changes = std::string(R"({"attn_temperature_tuning": )") + value + "}";
    EXPECT_EQ(attention_of(describe("llama4-hf", changes), 3).temperature, expected) << value;
  }
}

TEST_F(Edited, AConvolutionMustMatchItsConfig) {
  EXPECT_TRUE(fails_with([&] { load("lfm2_moe-hf", R"({"conv_L_cache": 4})"); },
                         {"conv.conv.weight has shape [128, 1, 3]", "calls for [128, 1, 4]"}));
  EXPECT_TRUE(fails_with([&] { load("granitemoehybrid-hf", R"({"mamba_conv_bias": false})"); },
                         {"conv1d.bias has no place"}));
}

TEST_F(Edited, ATiedMatrixMayBeStoredUnderEitherNameOrBoth) {
  const auto expected = values_of(*load("llama-hf", "{}").embedding);
  for (const bool both : {false, true}) {
    const ModelDescription model = load("llama-hf", "{}", [both](TestTensors& tensors) {
      tensors["lm_head.weight"] = tensors.at("model.embed_tokens.weight");
      tensors["model.layers.1.self_attn.rotary_emb.inv_freq"] = counting({32});
      if (!both) {
        tensors.erase("model.embed_tokens.weight");
      }
    });
    EXPECT_EQ(model.head.weight, model.embedding);
    EXPECT_EQ(values_of(*model.embedding), expected);
  }
}

TEST_F(Edited, DequantizedGptOssHasTheSameExperts) {
  const ModelDescription original = load_checkpoint(oracle_case("gpt_oss-hf"));
  const GatedMlp& expected = experts_of(original, 1).experts;
  const auto transpose = [](const std::vector<MatrixPtr>& interleaved) {
    const Matrix& first = *interleaved[0];
    const std::int64_t outputs = first.rows() * std::ssize(interleaved);
    std::vector<float> floats(first.experts() * first.columns() * outputs);
    std::vector<float> row(first.columns());
    for (int expert = 0; expert < first.experts(); ++expert) {
      for (int output = 0; output < outputs; ++output) {
        interleaved[output % interleaved.size()]->read_values(expert, output / interleaved.size(),
                                                              row);
        for (int column = 0; column < first.columns(); ++column) {
          floats[(expert * first.columns() + column) * outputs + output] = row[column];
        }
      }
    }
    return tensor_of("F32", {first.experts(), first.columns(), outputs}, floats);
  };
  const auto model = load("gpt_oss-hf", R"({"quantization_config": null})", [&](auto& tensors) {
    const std::string prefix = "model.layers.1.mlp.experts.";
    std::erase_if(tensors, [&](const auto& entry) {
      return entry.first.starts_with(prefix) && !entry.first.ends_with("_bias");
    });
    tensors[prefix + "gate_up_proj"] = transpose({expected.gate.weight, expected.up.weight});
    tensors[prefix + "down_proj"] = transpose({expected.down.weight});
  });
  for (const auto part : {&GatedMlp::gate, &GatedMlp::up, &GatedMlp::down}) {
    const Linear& got = experts_of(model, 1).experts.*part;
    EXPECT_EQ(values_of(*got.weight, 4), values_of(*(expected.*part).weight, 4));
    EXPECT_EQ(got.bias, (expected.*part).bias);
  }
}

TEST_F(Edited, AConfigMustMatchItsWeights) {
  const std::map<std::string_view, std::string_view> complaints = {
      {R"({"num_hidden_layers": 1})", "model.layers.1."},
      {R"({"num_hidden_layers": 3})", "calls for tensor model.layers.2."},
      {R"({"vocab_size": 260})", "model.embed_tokens.weight has shape [259, 128]"},
      {R"({"tie_word_embeddings": false})", "lm_head.weight"},
      {R"({"mlp_bias": true})", ".bias"},
  };
  for (const auto& edit : complaints) {
    EXPECT_TRUE(fails_with([&] { load("llama-hf", edit.first); }, {"config.json", edit.second}));
  }
}

TEST_F(Edited, BadAndUnsupportedFieldsAreNamed) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"llama", R"({"model_type": "bert"})", R"(model_type is "bert", but the supported)"},
      {"llama", R"({"hidden_size": null})", "hidden_size is missing"},
      {"llama", R"({"hidden_size": "128"})", "hidden_size"},
      {"llama", R"({"hidden_size": 1.5})", "hidden_size"},
      {"llama", R"({"vocab_size": 1e12})", "vocab_size"},
      {"llama", R"({"num_attention_heads": 0})", "num_attention_heads"},
      {"llama", R"({"num_key_value_heads": 3})", "num_key_value_heads"},
      {"llama", R"({"head_dim": 63})", "head_dim"},
      {"llama", R"({"head_dim": 16777216})", "head_dim"},
      {"llama", R"({"rms_norm_eps": -1})", "rms_norm_eps"},
      {"llama", R"({"hidden_act": "gelu"})", "hidden_act"},
      {"llama", R"({"sliding_window": 16})", "sliding_window"},
      {"llama", R"({"layer_types": ["full_attention", "mamba"]})", "layer 1 cannot be mamba"},
      {"llama", R"({"rope_interleaved": true})", "rope_interleaved"},
      {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {"llama", R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "rope_scaling.type"},
      {"llama", R"({"rope_scaling": {"factor": 2}})", "rope_scaling.type is missing"},
      {"llama", R"({"rope_parameters": {"rope_type": "linear"}})", "rope_parameters.factor"},
      {"llama", R"({"rope_parameters": {"full_attention": {}}})", "differs by layer"},
      {"mixtral", R"({"num_experts_per_tok": 5})", "only 4 experts"},
      {"qwen3_moe", R"({"use_sliding_window": true})", "use_sliding_window"},
      {"granitemoe", R"({"logits_scaling": 0})", "logits_scaling"},
      {"granitemoehybrid", R"({"mamba_n_groups": 2})", "mamba_n_groups is 2"},
      {"granitemoehybrid", R"({"time_step_limit": [0, 100]})", "time_step_limit is [0,100]"},
      {"granitemoehybrid", R"({"time_step_limit": [0.1, {"__float__": "Infinity"}]})", "time_step"},
      {"granitemoehybrid", R"({"mamba_d_head": 16777216})", "mamba_d_head"},
      {"granitemoehybrid", R"({"num_local_experts": -1})", "num_local_experts"},
      {"granitemoehybrid", R"({"position_embedding_type": "alibi"})", "rope or nope"},
      {"granitemoehybrid", R"({"layer_types": ["mamba", "conv"]})", "layer 1 cannot be conv"},
      {"lfm2_moe", R"({"layer_types": null})", "layer_types is missing"},
      {"lfm2_moe", R"({"norm_topk_prob": false})", "norm_topk_prob"},
      {"lfm2_moe", R"({"conv_L_cache": 0})", "conv_L_cache"},
      {"llama4", R"({"no_rope_layers": [1]})", "text_config.no_rope_layers"},
      {"llama4", R"({"attn_temperature_tuning": "yes"})", "attn_temperature_tuning"},
      {"phimoe", R"({"num_experts_per_tok": 3})", "num_experts_per_tok"},
      {"phimoe", R"({"router_jitter_noise": -1})", "router_jitter_noise"},
      {"phimoe", R"({"head_dim": 32})", "rope_scaling.long_factor"},
      {"qwen3_5_moe", R"({"linear_num_key_heads": 3})", "text_config.linear_num_key_heads"},
      {"qwen3_5_moe", R"({"attn_output_gate": false})", "attn_output_gate"},
      {"qwen3_5_moe", R"({"partial_rotary_factor": 2})", "partial_rotary_factor"},
      {"gpt_oss", R"({"layer_types": ["full_attention"]})", "there are 2 layers"},
      {"gpt_oss", R"({"sliding_window": null})", "sliding_window is missing"},
      {"qwen3_5", R"({"output_gate_type": "sigmoid"})", "output_gate_type"},
      {"qwen3_next", R"({"use_sliding_window": true})", "use_sliding_window"},
      {"qwen3_vl_moe", R"({"norm_topk_prob": false})", "norm_topk_prob"},
      {"granite", R"({"position_embedding_type": "nope"})", "position_embedding_type"},
      {"glm4_moe", R"({"n_group": 5})", "n_group is 5"},
      {"glm4_moe", R"({"norm_topk_prob": false})", "norm_topk_prob"},
      {"glm4_moe", R"({"n_shared_experts": 16777216})", "n_shared_experts"},
      {"glm4_moe", R"({"use_qk_norm": false, "rope_scaling": {"type": "yarn", "factor": 4}})",
       "rope_scaling"},
      {"minimax_m2", R"({"attn_type_list": [1, 0]})", "attn_type_list"},
      {"minimax_m2", R"({"qk_norm_type": "per_head"})", "qk_norm_type"},
      {"minimax_m2", R"({"scoring_func": "softmax"})", "scoring_func"},
      {"minimax_m2", R"({"shared_intermediate_size": 64})", "shared_intermediate_size"},
      {"minimax_m2", R"({"rotary_dim": 66})", "rotary_dim"},
      {"gemma4", R"({"hidden_size_per_layer_input": 256})", "hidden_size_per_layer_input"},
      {"gemma4", R"({"num_kv_shared_layers": 1})", "num_kv_shared_layers"},
      {"gemma4", R"({"use_bidirectional_attention": "all"})", "use_bidirectional_attention"},
      {"gemma4", R"({"hidden_activation": "gelu"})", "hidden_activation"},
      {"gemma4", R"({"num_global_key_value_heads": 4})", "num_global_key_value_heads"},
      {"gemma4", R"({"global_head_dim": 511})", "global_head_dim"},
      {"gemma4", R"({"top_k_experts": 5})", "top_k_experts"},
      {"gemma4", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer 1 cannot"},
      {"gemma4", R"({"per_layer_config": {"1": {"sliding_window": 4}}})", "1.sliding_window"},
      {"nemotron_h", R"({"n_group": 5})", "n_group is 5"},
      {"nemotron_h", R"({"n_groups": 3})", "n_groups is 3"},
      {"nemotron_h", R"({"hybrid_override_pattern": "MX"})", "hybrid_override_pattern"},
      {"nemotron_h", R"({"hybrid_override_pattern": ""})", "hybrid_override_pattern"},
      {"nemotron_h", R"({"layers_block_type": ["conv"]})", "layer 0 cannot be conv"},
      {"nemotron_h", R"({"mlp_hidden_act": "silu"})", "mlp_hidden_act"},
      {"nemotron_h", R"({"mamba_hidden_act": "gelu"})", "mamba_hidden_act"},
      {"nemotron_h", R"({"time_step_limit": [0, 1]})", "time_step_limit"},
      {"nemotron_h", R"({"sliding_window": 8})", "sliding_window"},
      {"qwen4_exp", R"({"hc_count": 1})", "hc_count"},
      {"qwen4_exp", R"({"output_gate_type": "gelu"})", "output_gate_type"},
      {"qwen4_exp", R"({"indexer_kv_heads": 2})", "indexer_kv_heads"},
      {"qwen4_exp", R"({"indexer_head_dim": 16})", "indexer_head_dim"},
      {"qwen4_exp", R"({"indexer_compress_ratio": 3})", "indexer_compress_ratio"},
      {"qwen4_exp", R"({"indexer_budget": 18})", "indexer_budget"},
      {"qwen4_exp", R"({"ple_layer_ids": [0]})", "ple_layer_ids"},
      {"qwen4_exp", R"({"ple_embed_dim": 642})", "ple_embed_dim"},
      {"qwen4_exp", R"({"ngram_size": 1})", "ngram_size"},
      {"qwen4_exp", R"({"eos_token_id": []})", "eos_token_id"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(fails_with([&] { (void)describe(test[0] + std::string("-hf"), test[1]); },
                           {"config.json: ", test[2]}))
        << test[1];
  }
}

TEST_F(Edited, AnyFieldOfAWrongTypeIsNamedOrUnread) {
  for (const std::string family :
       {"gpt_oss", "granitemoe", "granitemoehybrid", "lfm2_moe", "llama", "llama4", "mixtral",
        "phimoe", "qwen3_5_moe", "qwen3_moe", "gemma4", "gemma4_dense", "glm4_moe", "minimax_m2",
        "nemotron_h", "qwen3_next", "qwen4_exp"}) {
    const Json config = read_json_file(oracle_case(family + "-hf") / "config.json");
    const Json text = config.value("text_config", config);
    for (const auto& field : text.items()) {
      try {
        (void)describe(family + "-hf", Json{{field.key(), Json::array({Json::array()})}}.dump());
      } catch (const Error& error) {
        EXPECT_NE(std::string_view(error.what()).find(field.key()), std::string_view::npos)
            << error.what();
      }
    }
  }
}

// All parameters, and those that a token reads, which here include the head's.
TEST(Load, TheNewerConfigsHaveTheirPublishedSizes) {
  const std::map<std::string, std::pair<double, double>> billions = {
      {"qwen3.5-27b", {27, 26}},
      {"qwen3-next-80b-a3b", {80, 3.5}},
      {"glm-4.5-air", {107, 12.8}},
      {"minimax-m2.7", {229, 10.4}},
      {"gemma-4-26b-a4b", {25.2, 3.8}},
      {"gemma-4-31b", {30.7, 30.7}},
      {"nemotron-3-nano-30b-a3b", {31.6, 3.2}},
      {"nemotron-3-super-120b-a12b", {120.6, 12.1}},
      {"qwen3.8-flash-next", {125, 6.7}}};
  for (const auto& [name, counts] : billions) {
    const auto model =
        load_synthetic("configs/" + name + ".json", 0, Format::floats(FloatType::bf16));
    EXPECT_NEAR(weight_bytes(model) / 2e9 / counts.first, 1, 0.02) << name;
    EXPECT_NEAR(weight_bytes_per_token(model) / 2e9 / counts.second, 1, 0.03) << name;
  }
}

TEST_F(Edited, GemmasEmbeddingScaleIsRoundedToItsType) {
  EXPECT_EQ(load_synthetic("configs/gemma-4-26b-a4b.json", 1).embedding_scale, 53);
  EXPECT_EQ(load_synthetic("configs/gemma-4-31b.json", 1).embedding_scale, 73.5);
  EXPECT_EQ(describe("gemma4-hf", R"({"dtype": "float32"})").embedding_scale, std::sqrt(128.0F));
}

TEST_F(Edited, GemmasRopeHasDefaults) {
  const ModelDescription given = describe("gemma4-hf", "{}");
  const ModelDescription usual = describe("gemma4-hf", R"({"rope_parameters": null})");
  for (const int layer : {0, 1}) {
    EXPECT_EQ(attention_of(usual, layer).rope->frequencies,
              attention_of(given, layer).rope->frequencies);
  }
}

// The cases' sigmoids are too large to show it.
TEST_F(Edited, NewerSigmoidRoutersHaveNoEpsilonToSpeakOf) {
  for (const char* name : {"glm4_moe-hf", "minimax_m2-hf", "nemotron_h-hf"}) {
    const ModelDescription model = describe(name, "{}");
    EXPECT_EQ(std::get<RoutedExperts>(*model.operations().back()).sum_epsilon, 1e-20F) << name;
  }
}

const NgramEmbedding& ngrams_of(const ModelDescription& model) {
  return std::get<NgramEmbedding>(model.blocks.at(2).branches[0].operation);
}

TEST(Load, TheNgramTableHasGroupsOf32AndIsNoWeightToLoad) {
  for (const Quantization quantization : {Quantization(Format::affine(4)), Quantization::q4m()}) {
    const auto model = load_synthetic("configs/qwen3.8-flash-next.json", 2, quantization);
    const Matrix& table = *ngrams_of(model).table;
    EXPECT_EQ(table.format(), Format::affine(4, 32));
    EXPECT_NEAR(table.rows(), 320e6, 1e4);
    EXPECT_LT(weight_bytes(model), table.bytes() / 4);
    EXPECT_EQ(ngrams_of(load_checkpoint(oracle_case("qwen4_exp-hf"), quantization)).table->format(),
              table.format());
  }
}

TEST(NgramRows, AreCutAtASeparatorAndWrapAsInTorch) {
  const NgramHash hash{{1, 16, 256}, {{2, 0, 4099}, {3, 5000, 4099}}, 9};
  EXPECT_EQ(ngram_rows(hash, std::vector{1, 2, 3}), (std::vector{0x21, 5000 + 0x321}));
  EXPECT_EQ(ngram_rows(hash, std::vector{9, 2, 3}), (std::vector{0x29, 5000 + 0x329}));
  EXPECT_EQ(ngram_rows(hash, std::vector{1, 9, 3}), (std::vector{0x91, 5000 + 0x991}));
  EXPECT_EQ(ngram_rows(hash, std::vector{1, 2}), (std::vector{0x21, 5000 + 0x921}));
  const NgramHash wrapping{{std::numeric_limits<std::int64_t>::max(), 0}, {{2, 0, 7}}, 0};
  EXPECT_EQ(ngram_rows(wrapping, std::vector{2, 1}), std::vector{5});
}

constexpr std::string_view kNgrams = "model.language_model.layers.1.ple.ple_embedding.";

TEST_F(Edited, AHashThatLeavesItsTableIsRefused) {
  const auto with = [&](const char* tensor, const std::vector<std::int64_t>& values) {
    load("qwen4_exp-hf", "{}", [&](TestTensors& tensors) {
      tensors.at(std::string(kNgrams) + tensor) = tensor_of("I64", {std::ssize(values)}, values);
    });
  };
  EXPECT_TRUE(
      fails_with([&] { with("ngram_heads_vocab_sizes", {53, 0, 61, 67}); }, {"sizes holds 0"}));
  EXPECT_TRUE(
      fails_with([&] { with("ngram_heads_offsets", {0, -1, 2, 3}); }, {"offsets holds -1"}));
  EXPECT_TRUE(fails_with([&] { with("ngram_heads_offsets", {0, 1, 2, 300}); }, {"shard_3"}));
}

TEST_F(Edited, TheShardsOfAnFp8TableShareOneScale) {
  const auto model = load("qwen4_exp-hf", "{}", [&](TestTensors& tensors) {
    const std::string table = std::string(kNgrams) + "ngram_embedding.";
    for (int shard = 0; shard < 3; ++shard) {
      TestTensor& rows = tensors.at(fmt::format("{}shard_{}.weight", table, shard));
      const auto code = static_cast<char>(e4m3_below(static_cast<float>(shard + 1)));
      rows = {"F8_E4M3", rows.shape, std::string(rows.bytes.size() / 2, code)};
    }
    tensors[table + "weight_scale"] = tensor_of("F32", {1}, std::vector{0.25F});
  });
  const std::vector<float> values = values_of(*ngrams_of(model).table);
  EXPECT_EQ(values.front(), 0.25F);
  EXPECT_EQ(values[values.size() / 2], 0.5F);
  EXPECT_EQ(values.back(), 0.75F);
}

// With a width of half the hidden size, the shape of gate and up alone does not tell.
TEST_F(Edited, SquareStacksOfExpertsLieAsTheirNeighboursDo) {
  for (const bool transposed : {false, true}) {
    const auto model = load("qwen3_vl_moe-hf", R"({"moe_intermediate_size": 64})", [&](auto& all) {
      for (auto& [name, tensor] : all) {
        if (name.ends_with("gate_up_proj")) {
          tensor = counting({4, 128, 128});
        } else if (name.ends_with("experts.down_proj")) {
          tensor = counting(transposed ? TensorShape{4, 64, 128} : TensorShape{4, 128, 64});
        }
      }
    });
    EXPECT_EQ(values_of(*experts_of(model).experts.gate.weight)[1], transposed ? 128 : 1);
  }
}

TEST_F(Edited, OptionalFeatures) {
  EXPECT_EQ(attention_of(describe("mixtral-hf", R"({"sliding_window": 9.0})"), 1).window, 9);
  EXPECT_EQ(attention_of(describe("llama4-hf", R"({"attention_chunk_size": null})")).segment, 0);
  const auto gpt_oss = describe("gpt_oss-hf", R"({"layer_types": null})");
  EXPECT_EQ(attention_of(gpt_oss, 0).window, 16);
  EXPECT_EQ(attention_of(gpt_oss, 1).window, 0);
  const auto qwen = describe("qwen3_moe-hf", R"({"num_hidden_layers": 4, "decoder_sparse_step": 2,
                                                 "mlp_only_layers": [1],
                                                 "norm_topk_prob": false})");
  for (const int layer : {0, 1, 2}) {
    EXPECT_EQ(std::get<GatedMlp>(qwen.blocks[2 * layer + 1].branches[0].operation).width(), 6144);
  }
  EXPECT_EQ(experts_of(qwen, 3).rule, RouterRule::softmax_of_all);
}

// The expected values are those of transformers, at indices 1, 12, 16 and 31 of 32.
TEST_F(Edited, RopeScalings) {
  struct Case {
    const char* changes;
    std::array<float, 4> frequencies;
    float amplitude = 1;
    int context = 8192;
  };
  const std::vector<Case> cases = {
      {R"({"rope_theta": null})", {0.7498942F, 0.031622779F, 0.0099999998F, 0.00013335215F}},
      {R"({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})",
       {0.66360128F, 0.0072926651F, 0.0014142134F, 3.0138581e-06F}},
      {R"({"rope_scaling": {"type": "linear", "factor": 4.0}})",
       {0.17445764F, 0.0033338037F, 0.00079056947F, 3.5825317e-06F}},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
           "high_freq_factor": 4.0, "original_max_position_embeddings": 4096}})",
       {0.69783056F, 0.013335215F, 0.0013743249F, 1.7912658e-06F}},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0,
           "high_freq_factor": 1.0, "original_max_position_embeddings": 4096}})",
       {0.69783056F, 0.013335215F, 0.0031622779F, 8.9563292e-07F}},
      {R"({"rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": null,
           "original_max_position_embeddings": 4096}})",
       {0.69783056F, 0.0096983379F, 0.001437399F, 3.5825317e-06F},
       1.1386294F,
       16384},
      {R"({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "truncate": false,
           "mscale": 1.0, "mscale_all_dim": 0.5, "original_max_position_embeddings": 4096}})",
       {0.69783056F, 0.010828046F, 0.0019111807F, 7.1650634e-06F},
       1.0334965F},
      {R"({"rope_scaling": {"type": "yarn", "factor": null, "attention_factor": 1.5,
           "original_max_position_embeddings": 2048}})",
       {0.69783056F, 0.0078798998F, 0.0010061793F, 3.5825317e-06F},
       1.5F},
  };
  for (const Case& test : cases) {
    SCOPED_TRACE(test.changes);
    const ModelDescription model = describe("llama-hf", test.changes);
    const auto* expected = test.frequencies.data();
    for (const int index : {1, 12, 16, 31}) {
      EXPECT_NEAR(attention_of(model).rope->frequencies.at(index) / *expected++, 1, 1e-6) << index;
    }
    EXPECT_NEAR(attention_of(model).rope->amplitude, test.amplitude, 1e-6);
    EXPECT_EQ(model.max_context, test.context);
  }
}

}  // namespace
}  // namespace moerun::fixtures
