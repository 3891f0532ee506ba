#include "model/families/families.h"

namespace moerun {

ModelDescription describe_llama(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source);
  model.refuse_window();
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false)};
  const MlpOptions mlp{.module = "mlp",
                       .width = config.size("intermediate_size"),
                       .biased = config.get<bool>("mlp_bias", false)};
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention), model.dense_mlp(mlp));
  }
  return std::move(model).finish();
}

}  // namespace moerun
