#include "model/load.h"

#include <array>
#include <string_view>

#include "base/fail.h"
#include "checkpoint/conversion.h"
#include "checkpoint/file_weights.h"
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
    Family{"gpt_oss", describe_gpt_oss},
    Family{"granitemoe", describe_granitemoe},
    Family{"granitemoehybrid", describe_granitemoehybrid, kGraniteLayout},
    Family{"lfm2_moe", describe_lfm2_moe},
    Family{"llama", describe_llama},
    Family{"llama4", describe_llama4},
    Family{"mixtral", describe_mixtral},
    Family{"phimoe", describe_phimoe},
    Family{"qwen2", describe_qwen2},
    Family{"qwen3", describe_qwen3},
    Family{"qwen3_5_moe", describe_qwen3_5_moe, kQwen35Layout},
    Family{"qwen3_moe", describe_qwen3_moe},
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

ModelDescription describe(const Config& config, WeightSource& weights, int context) {
  const Family& family = find_family(config);
  constexpr std::string_view kTied = "tie_word_embeddings";
  const auto tied = config.has(kTied) ? std::optional(config.get<bool>(kTied)) : std::nullopt;
  ModelDescription model = family.describe({config.text(), weights, tied, context});
  model.family = family.model_type;
  return model;
}

// The last part of the path as the user would name it, also for "." and "model/".
std::string folder_name(const std::filesystem::path& folder) {
  return (std::filesystem::absolute(folder) / "").lexically_normal().parent_path().filename();
}

ModelDescription describe_folder(const std::filesystem::path& folder,
                                 std::optional<Format> quantize, int context,
                                 Conversion* conversion) {
  const FileNames names = names_in(folder);
  refuse_other_formats(names, folder);
  if (!names.contains("config.json")) {
    fail("{} has no config.json. Give the folder that holds it and the weights", folder.string());
  }
  const Config config(folder / "config.json");
  const Family& family = find_family(config);
  FileWeights files(folder, config);
  MlxView view(files, family.layout);
  ModelDescription model;
  if (quantize) {
    QuantizedWeights quantized(view, *quantize, conversion);
    model = describe(config, quantized, context);
  } else {
    model = describe(config, view, context);
  }
  files.check_all_used();
  model.name = folder_name(folder);
  return model;
}

}  // namespace

void require_supported(const std::filesystem::path& folder) {
  const Config config(folder / "config.json");
  find_family(config);
  const QuantizationBlock checked_as_it_is_read(config);
}

ModelDescription load_checkpoint(const std::filesystem::path& folder,
                                 std::optional<Format> quantize, int context) {
  return describe_folder(folder, quantize, context, nullptr);
}

Conversion plan_conversion(const std::filesystem::path& folder, Format format) {
  Conversion conversion(folder, format);
  describe_folder(folder, format, 0, &conversion);
  return conversion;
}

ModelDescription load_synthetic(const std::filesystem::path& config_file, int layers,
                                std::optional<Format> quantize, int context) {
  const Config config(config_file);
  const Format dense = quantize.value_or(Format::affine(4));
  const bool mxfp4_experts = !quantize && QuantizationBlock(config).declares_mxfp4();
  SyntheticWeights weights(dense, mxfp4_experts ? Format::mxfp4() : dense);
  ModelDescription model = describe(config, weights, context);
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
