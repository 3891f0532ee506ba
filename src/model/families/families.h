// Each family turns a config and a source of weights into a description.
#pragma once

#include "model/builder.h"

namespace moerun {

ModelDescription describe_gpt_oss(const Config& config, WeightSource& weights);
ModelDescription describe_granitemoe(const Config& config, WeightSource& weights);
ModelDescription describe_llama(const Config& config, WeightSource& weights);
ModelDescription describe_mixtral(const Config& config, WeightSource& weights);
ModelDescription describe_qwen3_moe(const Config& config, WeightSource& weights);

}  // namespace moerun
