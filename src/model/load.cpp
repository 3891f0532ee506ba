#include "model/load.h"

#include <array>
#include <string_view>

#include "base/fail.h"
#include "checkpoint/conversion.h"
#include "checkpoint/file_weights.h"
#include "checkpoint/gguf/weights.h"
#include "checkpoint/quantize.h"
#include "checkpoint/synthetic_weights.h"
#include "checkpoint/weight_files.h"
#include "model/calibration.h"
#include "model/families/families.h"

namespace moerun {
namespace {

struct Family {
  std::string_view model_type;
  ModelDescription (*describe)(const ModelSource&);
  MakersLayout layout{};
};

constexpr std::array kFamilies = {
    Family{"gemma4", describe_gemma4},
    Family{"glm4_moe", describe_glm4_moe},
    Family{"gpt_oss", describe_gpt_oss},
    Family{"granite", describe_granite},
    Family{"granitemoe", describe_granitemoe},
    Family{"granitemoehybrid", describe_granitemoehybrid, kGraniteLayout},
    Family{"lfm2_moe", describe_lfm2_moe},
    Family{"llama", describe_llama},
    Family{"llama4", describe_llama4},
    Family{"minimax_m2", describe_minimax_m2},
    Family{"mixtral", describe_mixtral},
    Family{"nemotron_h", describe_nemotron_h},
    Family{"phimoe", describe_phimoe},
    Family{"qwen2", describe_qwen2},
    Family{"qwen3", describe_qwen3},
    Family{"qwen3_5", describe_qwen3_5, kHybridQwenLayout},
    Family{"qwen3_5_moe", describe_qwen3_5_moe, kHybridQwenLayout},
    Family{"qwen3_moe", describe_qwen3_moe},
    Family{"qwen3_next", describe_qwen3_next, kHybridQwenLayout},
    Family{"qwen3_vl_moe", describe_qwen3_vl_moe},
    Family{"qwen4", describe_qwen4, kHybridQwenLayout},
    Family{"qwen4_exp", describe_qwen4_moe, kHybridQwenLayout},
    Family{"qwen4_moe", describe_qwen4_moe, kHybridQwenLayout},
};

const Family& find_family(const Config& config) {
  const auto model_type = config.get<std::string>("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    // A model with a vision tower has the second type when its text part is saved alone.
    if (model_type == family.model_type ||
        model_type == fmt::format("{}_text", family.model_type)) {
      return family;
    }
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  config.reject("model_type", "the supported families are " + known);
}

ModelDescription describe(const Config& config, WeightSource& weights, int context,
                          DraftHeadSearch search) {
  const Family& family = find_family(config);
  constexpr std::string_view kTied = "tie_word_embeddings";
  const auto tied = config.has(kTied) ? std::optional(config.get<bool>(kTied)) : std::nullopt;
  ModelDescription model = family.describe({config.text(), weights, tied, context, search});
  model.family = family.model_type;
  return model;
}

struct Request {
  const Checkpoint& checkpoint;
  std::optional<Quantization> quantize;
  int context = 0;
  WithDraftHead with = WithDraftHead::no;
  Conversion* conversion = nullptr;
};

// Files say whether they held anything that the model did not ask for.
template <class Files>
ModelDescription describe_whole(const Config& config, const Files& files, WeightSource& weights,
                                const Request& request) {
  std::optional<QuantizedWeights> quantized;
  if (request.quantize) {
    quantized.emplace(weights, *request.quantize, request.conversion);
  }
  const auto search =
      request.with == WithDraftHead::no ? DraftHeadSearch::none : DraftHeadSearch::in_files;
  ModelDescription model =
      describe(config, quantized ? *quantized : weights, request.context, search);
  files.check_all_used();
  model.name = request.checkpoint.name();
  return model;
}

Config folder_config(const std::filesystem::path& folder) {
  const FileNames names = names_in(folder);
  refuse_other_formats(names, folder);
  if (!names.contains("config.json")) {
    fail("{} has no config.json. Give the folder that holds it and the weights", folder.string());
  }
  return Config(folder / "config.json");
}

ModelDescription describe_checkpoint(const Request& request) {
  if (const gguf::File* file = request.checkpoint.gguf()) {
    const gguf::Translation translation = gguf::translate(*file);
    gguf::Weights weights(*file, translation);
    return describe_whole(translation.config, weights, weights, request);
  }
  const Config config = folder_config(request.checkpoint.path());
  const Family& family = find_family(config);
  FileWeights files(request.checkpoint.path(), config);
  MlxView view(files, family.layout);
  return describe_whole(config, files, view, request);
}

}  // namespace

void require_supported(const Checkpoint& checkpoint) {
  if (const gguf::File* file = checkpoint.gguf()) {
    gguf::translate(*file);
    return;
  }
  const Config config = folder_config(checkpoint.path());
  find_family(config);
  const QuantizationBlock checked_as_it_is_read(config);
}

ModelDescription load_checkpoint(const Checkpoint& checkpoint, std::optional<Quantization> quantize,
                                 int context, WithDraftHead with) {
  return describe_checkpoint({checkpoint, quantize, context, with});
}

Conversion plan_conversion(const Checkpoint& checkpoint, Quantization quantization) {
  if (checkpoint.gguf() != nullptr) {
    fail(
        "{} is GGUF, and only safetensors can be written as a quantized folder. Run it as it is, "
        "or "
        "with --quantize",
        checkpoint.path().string());
  }
  Conversion conversion(checkpoint.path(), quantization.feed_forward);
  describe_checkpoint({checkpoint, quantization, 0, WithDraftHead::if_any, &conversion});
  return conversion;
}

ModelDescription load_synthetic(const std::filesystem::path& config_file, int layers,
                                std::optional<Quantization> quantize, int context,
                                WithDraftHead with) {
  const Config config(config_file);
  const Quantization dense = quantize.value_or(Format::affine(4));
  const bool mxfp4_experts = !quantize && QuantizationBlock(config).declares_mxfp4();
  SyntheticWeights weights(dense, mxfp4_experts ? Format::mxfp4() : dense);
  const auto search =
      with == WithDraftHead::no ? DraftHeadSearch::none : DraftHeadSearch::in_config;
  ModelDescription model = describe(config, weights, context, search);
  if (layers < 0 || layers > model.layers()) {
    config.text().reject("num_hidden_layers", fmt::format("{} layers were asked for", layers));
  }
  if (layers > 0) {
    std::erase_if(model.blocks, [&](const Block& block) { return block.layer >= layers; });
  }
  calibrate(model);
  model.name = config_file.filename() == "config.json"
                   ? folder_name(std::filesystem::absolute(config_file).parent_path())
                   : config_file.stem().string();
  return model;
}

}  // namespace moerun
