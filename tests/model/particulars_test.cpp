// Leaving out any one particular of a family fails its case, even by the loosest device's limits.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <iterator>
#include <numeric>

#include "backend/reference/reference.h"
#include "checkpoint/config.h"
#include "checkpoint/fixtures.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun::fixtures {
namespace {

using Change = std::function<void(ModelDescription&)>;

struct Particular {
  const char* name;
  std::vector<std::string> cases;
  Change leave_out;
  // Otherwise it is smaller than the fast devices' rounding, and only the reference must miss it.
  bool shows_everywhere = true;
};

Change in_blocks(const std::function<void(Block&)>& change) {
  return [=](ModelDescription& model) { std::ranges::for_each(model.blocks, change); };
}

Change in_branches(const std::function<void(Branch&)>& change) {
  return in_blocks([=](Block& block) { std::ranges::for_each(block.branches, change); });
}

template <class Kind>
Change in(const std::function<void(Kind&)>& change) {
  return in_branches([=](Branch& branch) {
    if (auto* own = std::get_if<Kind>(&branch.operation)) {
      change(*own);
    }
  });
}

Change in_mlps(const std::function<void(GatedMlp&)>& change) {
  return in_branches([=](Branch& branch) {
    if (const GatedMlp* mlp = mlp_of(branch.operation)) {
      change(const_cast<GatedMlp&>(*mlp));
    }
  });
}

Change in_indexers(const std::function<void(Indexer&)>& change) {
  return in<Attention>([=](Attention& block) { change(block.indexer.value()); });
}

Change in_mixes(const std::function<void(StreamMix&)>& change) {
  return in_branches([=](Branch& branch) {
    if (branch.mix) {
      change(*branch.mix);
    }
  });
}

Change in_ropes(const std::function<void(Rope&)>& change) {
  return in<Attention>([=](Attention& block) {
    Rope rope = *block.rope;
    change(rope);
    block.rope = std::make_shared<Rope>(rope);
  });
}

void silence(Linear& linear) {
  const Matrix& weight = *linear.weight;
  linear.weight = synthetic_matrix("zeros", {weight.experts(), weight.rows(), weight.columns()},
                                   Format::floats(FloatType::f32), {0, 0});
}

void flatten(Norm& norm) {
  const float sum = std::accumulate(norm.gain.begin(), norm.gain.end(), 0.0F);
  std::ranges::fill(norm.gain, sum / static_cast<float>(norm.gain.size()));
}

// Spreads the same range of frequencies over all the pairs.
void turn_all_pairs(Rope& rope) {
  std::vector<float>& frequencies = rope.frequencies;
  const float slowest =
      std::pow(frequencies[1], static_cast<float>(std::ranges::count_if(
                                   frequencies, [](float frequency) { return frequency != 0; })));
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = std::pow(slowest, static_cast<float>(pair) / frequencies.size());
  }
}

std::vector<Particular> trunk_particulars() {
  const std::vector<std::string> gemmas{"gemma4", "gemma4_dense"};
  const std::vector<std::string> qwen4s{"qwen4_exp", "qwen4_moe", "qwen4"};
  return {
      {"the embedding's scale",
       {"granite", "gemma4"},
       [](auto& model) { model.embedding_scale = 1; }},
      {"the logits' scale", {"granite"}, [](auto& model) { model.logit_scale = 1; }},
      {"the logits' cap", gemmas, [](auto& model) { model.logit_cap = 0; }},
      {"the blocks' scale", {"granite"}, in_blocks([](auto& block) { block.scale = 1; })},
      {"the layer's scalar", gemmas, in_blocks([](auto& block) { block.stream_scale = 1; })},
      {"norms after blocks", gemmas, in_blocks([](auto& block) { block.after.reset(); })},
      {"norms after branches", {"gemma4"}, in_branches([](auto& branch) { branch.after.reset(); })},
      {"each branch's own norm", {"gemma4"}, in_blocks([](auto& block) {
         block.branches.back().norm = block.branches[0].norm;
       })},
      {"each stream's own norm", {"qwen4_exp", "qwen4_moe"}, in_branches([](auto& branch) {
         branch.norm.groups = 1;
       })},
      {"the streams' shares", qwen4s, in_mixes([](auto& mix) { silence(mix.up); })},
      {"the streams' weights", qwen4s, in_mixes([](auto& mix) { silence(mix.inject); })},
      {"the last mix", qwen4s, [](auto& model) { silence(model.final_mix.value().up); }},
  };
}

std::vector<Particular> attention_particulars() {
  const std::vector<std::string> gemmas{"gemma4", "gemma4_dense"};
  const std::vector<std::string> qwen4s{"qwen4_exp", "qwen4_moe", "qwen4"};
  const auto change = in<Attention>;
  return {
      {"the scores' scale", {"granite", "gemma4"}, change([](auto& block) {
         block.scale = 1 / std::sqrt(static_cast<float>(block.head_size));
       })},
      {"biases", {"granite", "glm4_moe"}, change([](auto& block) { block.value.bias.clear(); })},
      {"head norms",
       {"qwen3_5", "qwen3_next", "qwen3_vl_moe", "glm4_moe", "minimax_m2", "gemma4", "qwen4_exp"},
       change([](auto& block) { block.query_norm = block.key_norm = std::nullopt; })},
      {"one norm over all heads", {"minimax_m2"}, change([](auto& block) {
         block.query_norm.value().groups = block.heads;
         block.key_norm.value().groups = block.kv_heads;
       })},
      {"the gate", {"qwen3_5", "qwen3_next", "qwen4_exp"}, change([](auto& block) {
         block.gate.reset();
       })},
      {"the window", gemmas, change([](auto& block) { block.window += block.window > 0 ? 1 : 0; })},
      {"the values' norm", gemmas, change([](auto& block) { block.value_norm.reset(); })},
      {"values from keys before their norm", gemmas, change([](auto& block) {
         block.value_norm = block.value.weight ? block.value_norm : block.key_norm;
       })},
      {"partial RoPE",
       {"qwen3_5", "qwen3_next", "glm4_moe", "glm4_moe_air", "minimax_m2", "qwen4_exp"},
       in_ropes(turn_all_pairs)},
      {"proportional RoPE", gemmas, in_ropes([](Rope& rope) {
         for (std::size_t pair = 1; pair < rope.frequencies.size(); ++pair) {
           rope.frequencies[pair] = rope.frequencies[pair - 1] * rope.frequencies[1];
         }
       })},
      {"no RoPE", {"nemotron_h"}, change([](auto& block) {
         Rope rope;
         for (int pair = 0; pair < block.head_size / 2; ++pair) {
           rope.frequencies.push_back(std::pow(1e4F, -2.0F * pair / block.head_size));
         }
         block.rope = std::make_shared<Rope>(rope);
       })},
      {"the indexer", qwen4s, change([](auto& block) { block.indexer.reset(); })},
      {"its budget", qwen4s, in_indexers([](auto& indexer) { ++indexer.budget; })},
      {"its queries' gain", qwen4s,
       in_indexers([](auto& indexer) { flatten(indexer.query_norm); })},
      {"its keys' gain", qwen4s, in_indexers([](auto& indexer) { flatten(indexer.key_norm); })},
      {"its last head", qwen4s, in_indexers([](auto& indexer) { --indexer.heads; })},
      {"its RoPE", qwen4s, in_indexers([](auto& indexer) {
         indexer.rope = std::make_shared<Rope>(Rope{std::vector<float>(indexer.head_size / 2)});
       })},
  };
}

std::vector<Particular> recurrent_particulars() {
  const std::vector<std::string> with_ngrams{"qwen4_exp", "qwen4_moe"};
  const auto ngrams = in<NgramEmbedding>;
  return {
      {"Mamba's norm by group", {"nemotron_h", "nemotron_h_latent"}, in<Mamba2>([](auto& block) {
         block.norm.groups = 1;
       })},
      {"Mamba's biases", {"nemotron_h_latent"}, in<Mamba2>([](auto& block) {
         block.input.bias.clear();
       })},
      {"each head's key head",
       {"qwen3_5", "qwen3_next", "qwen4_exp"},
       in<DeltaRule>([](auto& block) { block.cycles_keys = true; })},
      {"b before a", {"qwen3_next"}, in<DeltaRule>([](auto& block) {
         std::swap(block.a, block.b);
       })},
      {"the sigmoid gate", {"qwen4_exp", "qwen4"}, in<DeltaRule>([](auto& block) {
         block.gate_curve = Curve::swish;
       })},
      {"n-grams", with_ngrams, ngrams([](auto& block) { silence(block.value); })},
      {"their gate", with_ngrams, ngrams([](auto& block) { silence(block.key); })},
      {"their dilation", with_ngrams, ngrams([](auto& block) { block.convolution.dilation = 1; })},
      {"their separator", with_ngrams, ngrams([](auto& block) { block.hash.separator = 0; })},
      {"their longest length", with_ngrams,
       ngrams([](auto& block) { --block.hash.heads.back().length; })},
      {"their norm of each stream", with_ngrams,
       ngrams([](auto& block) { block.convolution_norm.groups = 1; })},
  };
}

std::vector<Particular> feed_forward_particulars() {
  const auto routed = in<RoutedExperts>;
  return {
      {"GELU", {"gemma4", "gemma4_dense"}, in_mlps([](auto& mlp) { mlp.activation = {}; })},
      {"GELU's cubic term",
       {"gemma4", "gemma4_dense"},
       in_mlps([](auto& mlp) { mlp.activation = {.sharpness = 1.702F}; }),
       false},
      {"the squared ReLU", {"nemotron_h"}, in_mlps([](auto& mlp) { mlp.activation = {}; })},
      {"biases", {"granite", "nemotron_h_latent"}, in_mlps([](auto& mlp) { mlp.up.bias.clear(); })},
      {"the selection bias", {"glm4_moe", "minimax_m2", "nemotron_h"}, routed([](auto& block) {
         block.selection_bias.clear();
       })},
      {"the routed scale", {"glm4_moe", "nemotron_h"}, routed([](auto& block) {
         block.weight_scale = 1;
       })},
      {"normalized weights", {"qwen3_next", "qwen3_vl_moe", "qwen4_exp"}, routed([](auto& block) {
         block.rule = RouterRule::softmax_of_all;
       })},
      {"weights as they are", {"qwen4_moe"}, routed([](auto& block) {
         block.rule = RouterRule::softmax_of_chosen;
       })},
      {"the shared expert",
       {"qwen3_next", "glm4_moe", "nemotron_h", "nemotron_h_latent", "qwen4_exp"},
       routed([](auto& block) { block.shared.reset(); })},
      {"its gate", {"qwen3_next", "qwen4_exp"}, routed([](auto& block) {
         block.shared.value().gate.reset();
       })},
      {"the router's norm", {"gemma4"}, routed([](auto& block) { block.router_norm.reset(); })},
      {"each expert's scale", {"gemma4"}, routed([](auto& block) { block.expert_scales.clear(); })},
      {"the latent products", {"nemotron_h_latent"}, routed([](auto& block) {
         silence(block.latent.value().in);
       })},
  };
}

std::vector<float> logits_of(const ModelDescription& model, const std::vector<TokenId>& ids) {
  const int tokens = static_cast<int>(ids.size());
  const std::vector pages{0, 1};
  Device device;
  device.threads = 1;
  const auto backend = reference::make_backend(device, model, {tokens, 1, 2, tokens}, {});
  const StepSequence sequence{0, 0, ids, pages, StepOutput::logits};
  backend->submit({&sequence, 1});
  return backend->collect().logits;
}

// The most of its limit that the median or the worst error of a position takes.
double share_of_limits(const std::vector<float>& got, const std::vector<float>& expected,
                       std::size_t width, const Config& limits) {
  std::vector<double> errors;
  for (std::size_t first = 0; first < got.size(); first += width) {
    double miss = 0;
    double length = 0;
    for (std::size_t index = first; index < first + width; ++index) {
      miss += std::pow(got[index] - expected[index], 2);
      length += std::pow(expected[index], 2);
    }
    errors.push_back(std::sqrt(miss / length));
  }
  std::ranges::sort(errors);
  return std::max(errors[errors.size() / 2] / limits.positive("median"),
                  errors.back() / limits.positive("worst"));
}

void expect_each_to_show(const std::vector<Particular>& particulars) {
  std::map<std::string, std::vector<float>> expected;  // The oracle holds these to transformers'.
  for (const Particular& particular : particulars) {
    for (const std::string& name : particular.cases) {
      const std::filesystem::path folder = MOERUN_FAMILY_CASES "/" + name + "-hf";
      std::ifstream file(folder / "ids.txt");
      const std::vector<TokenId> ids(std::istream_iterator<TokenId>(file), {});
      ModelDescription model = load_checkpoint(folder);
      if (!expected.contains(name)) {
        expected[name] = logits_of(model, ids);
      }
      particular.leave_out(model);
      const char* const device = particular.shows_everywhere ? "cpu" : "reference";
      const Config limits = Config(folder / "limits.json").section("short").section(device);
      EXPECT_GT(share_of_limits(logits_of(model, ids), expected[name], model.vocab_size, limits), 1)
          << name << " without " << particular.name;
    }
  }
}

TEST(Particulars, OfTheTrunk) {
  expect_each_to_show(trunk_particulars());
}

TEST(Particulars, OfAttention) {
  expect_each_to_show(attention_particulars());
}

TEST(Particulars, OfRecurrentBlocks) {
  expect_each_to_show(recurrent_particulars());
}

TEST(Particulars, OfFeedForwards) {
  expect_each_to_show(feed_forward_particulars());
}

}  // namespace
}  // namespace moerun::fixtures
