// Each family turns a config and a source of weights into a description.
#pragma once

#include "model/builder.h"
#include "model/mlx_view.h"

namespace moerun {

ModelDescription describe_gemma4(const ModelSource& source);
ModelDescription describe_glm4_moe(const ModelSource& source);
ModelDescription describe_gpt_oss(const ModelSource& source);
ModelDescription describe_granite(const ModelSource& source);
ModelDescription describe_granitemoe(const ModelSource& source);
ModelDescription describe_granitemoehybrid(const ModelSource& source);
ModelDescription describe_lfm2_moe(const ModelSource& source);
ModelDescription describe_llama(const ModelSource& source);
ModelDescription describe_llama4(const ModelSource& source);
ModelDescription describe_minimax_m2(const ModelSource& source);
ModelDescription describe_mixtral(const ModelSource& source);
ModelDescription describe_nemotron_h(const ModelSource& source);
ModelDescription describe_phimoe(const ModelSource& source);
ModelDescription describe_qwen2(const ModelSource& source);
ModelDescription describe_qwen3(const ModelSource& source);
ModelDescription describe_qwen3_5(const ModelSource& source);
ModelDescription describe_qwen3_5_moe(const ModelSource& source);
ModelDescription describe_qwen3_moe(const ModelSource& source);
ModelDescription describe_qwen3_next(const ModelSource& source);
ModelDescription describe_qwen3_vl_moe(const ModelSource& source);
ModelDescription describe_qwen4(const ModelSource& source);
ModelDescription describe_qwen4_moe(const ModelSource& source);

constexpr MakersLayout kGraniteLayout{.gate_and_up = "shared_mlp.input_linear"};
constexpr MakersLayout kHybridQwenLayout{.centred_norms = true};

}  // namespace moerun
