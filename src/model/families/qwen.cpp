#include "model/families/families.h"

namespace moerun {
namespace {

ModelDescription describe_dense_qwen(const ModelSource& source, const AttentionOptions& attention) {
  source.config.allow_only("use_sliding_window", false);
  ModelBuilder model(source);
  const MlpOptions mlp{.module = "mlp", .width = source.config.size("intermediate_size")};
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention), model.dense_mlp(mlp));
  }
  return std::move(model).finish();
}

}  // namespace

ModelDescription describe_qwen2(const ModelSource& source) {
  return describe_dense_qwen(source, {.biased = true, .output_biased = false});
}

ModelDescription describe_qwen3(const ModelSource& source) {
  return describe_dense_qwen(source, {.biased = source.config.get<bool>("attention_bias", false),
                                      .head_norm = HeadNorm::weighted});
}

}  // namespace moerun
