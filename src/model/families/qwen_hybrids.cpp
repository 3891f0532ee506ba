// The Qwens that mix the gated delta rule with gated attention.
#include <algorithm>

#include "base/fail.h"
#include "model/families/families.h"
#include "model/families/qwen.h"

namespace moerun {
namespace {

constexpr std::string_view kGateKey = "output_gate_type";

struct Hybrid {
  DeltaRuleOptions delta_rule{};
  bool indexed = false;
  std::optional<QwenExperts> experts{};
  std::vector<int> ngram_layers{};  // Counted from 1.
};

ModelDescription describe_hybrid(const ModelSource& source, const TrunkOptions& trunk,
                                 const Hybrid& options) {
  const Config& config = source.config;
  config.allow_only("attn_output_gate", true);
  config.allow_only("use_sliding_window", false);
  if (options.experts && !options.experts->has_dense_layers) {
    config.allow_only("mlp_only_layers", std::vector<int>{});
  }
  ModelBuilder model(source, trunk);
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false),
                                   .head_norm = HeadNorm::weighted,
                                   .gated = true,
                                   .indexed = options.indexed};
  const int interval = config.size("full_attention_interval", 4);
  while (model.needs_layer()) {
    const int number = model.layer() + 1;
    std::optional<Branch> ngrams;
    if (std::ranges::count(options.ngram_layers, number) > 0) {
      ngrams = Branch{model.layer_norm("ple.norm_query"), model.ngram_embedding()};
    }
    const char* const usual_type = number % interval == 0 ? "full_attention" : "linear_attention";
    const bool recurrent = model.layer_type(usual_type) == "linear_attention";
    model.add_layer(
        recurrent ? Operation(model.delta_rule(options.delta_rule)) : model.attention(attention),
        qwen_feed_forward(config, model, options.experts), std::move(ngrams));
  }
  if (trunk.streams == 1) {
    DraftHeadOptions head;
    head.is_configured = config.get<int>("mtp_num_hidden_layers", 0) > 0;
    head.layers = "mtp.layers.";
    head.join = "mtp.fc";
    head.embedding_norm = "mtp.pre_fc_norm_embedding";
    head.hidden_norm = "mtp.pre_fc_norm_hidden";
    head.norm = "mtp.norm";
    model.add_draft_head(head, [&] {
      config.allow_only("mtp_use_dedicated_embeddings", false);
      model.add_layer(model.attention(attention),
                      qwen_feed_forward(config, model, options.experts));
    });
  }
  skip_qwen_extras(source.weights);
  ModelDescription described = std::move(model).finish();
  if (trunk.streams > 1) {
    described.why_no_draft_head = "a head over several residual streams is not supported";
  }
  return described;
}

Curve read_gate_curve(const Config& config, bool may_be_sigmoid) {
  const auto name = config.get<std::string>(kGateKey, "silu");
  if (name != "silu" && name != "swish" && (name != "sigmoid" || !may_be_sigmoid)) {
    config.reject(kGateKey, may_be_sigmoid ? "it must be silu or sigmoid" : "it must be silu");
  }
  return name == "sigmoid" ? Curve::sigmoid : Curve::swish;
}

ModelDescription describe_any_qwen3_5(const ModelSource& source,
                                      const std::optional<QwenExperts>& experts) {
  const Hybrid options{.delta_rule = {.gate_curve = read_gate_curve(source.config, false)},
                       .experts = experts};
  return describe_hybrid(source, {.prefix = "language_model.", .rope = {.default_share = 0.25}},
                         options);
}

ModelDescription describe_any_qwen4(const ModelSource& source,
                                    const std::optional<QwenExperts>& experts) {
  const Config& config = source.config;
  const int streams = config.size("hc_count", 4);
  if (streams < 2) {
    config.reject("hc_count", "there must be several streams");
  }
  const Hybrid options{
      .delta_rule = {.gate_curve = read_gate_curve(config, true)},
      .indexed = true,
      .experts = experts,
      .ngram_layers = config.get<std::vector<int>>("ple_layer_ids", std::vector<int>{})};
  const int layers = config.size("num_hidden_layers");
  if (std::ranges::any_of(options.ngram_layers, [&](int id) { return id < 1 || id > layers; })) {
    config.reject("ple_layer_ids", fmt::format("layers count from 1 to {} here", layers));
  }
  return describe_hybrid(source,
                         {.prefix = "language_model.",
                          .streams = streams,
                          .rope = {.default_share = 1},
                          .norms = {.mixer = "attn_hyper_connection",
                                    .feed_forward = "mlp_hyper_connection",
                                    .last = "hyper_connection_mixer"}},
                         options);
}

}  // namespace

ModelDescription describe_qwen3_next(const ModelSource& source) {
  const Config& config = source.config;
  const Hybrid options{
      .delta_rule = {.by_key_head = true, .gate_curve = read_gate_curve(config, false)},
      .experts = QwenExperts{.has_dense_layers = true,
                             .normalized = config.get<bool>("norm_topk_prob", true),
                             .has_shared = true}};
  return describe_hybrid(source, {.rope = {.default_share = 0.25}}, options);
}

ModelDescription describe_qwen3_5(const ModelSource& source) {
  return describe_any_qwen3_5(source, std::nullopt);
}

ModelDescription describe_qwen3_5_moe(const ModelSource& source) {
  source.config.allow_only("norm_topk_prob", true);
  return describe_any_qwen3_5(source, QwenExperts{.has_shared = true});
}

ModelDescription describe_qwen4(const ModelSource& source) {
  return describe_any_qwen4(source, std::nullopt);
}

ModelDescription describe_qwen4_moe(const ModelSource& source) {
  const bool normalized = source.config.get<bool>("norm_topk_prob", true);
  return describe_any_qwen4(source, QwenExperts{.normalized = normalized, .has_shared = true});
}

}  // namespace moerun
