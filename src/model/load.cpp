#include "model/load.h"

#include <array>
#include <string_view>

#include "base/fail.h"
#include "checkpoint/file_weights.h"
#include "checkpoint/quantize.h"
#include "checkpoint/synthetic_weights.h"
#include "model/families/families.h"

namespace moerun {
namespace {

struct Family {
  std::string_view model_type;
  ModelDescription (*describe)(const Config&, WeightSource&);
};

constexpr std::array kFamilies = {
    Family{"gpt_oss", describe_gpt_oss},     Family{"granitemoe", describe_granitemoe},
    Family{"llama", describe_llama},         Family{"mixtral", describe_mixtral},
    Family{"qwen3_moe", describe_qwen3_moe},
};

const Family& find_family(const Config& config) {
  const auto model_type = config.get<std::string>("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) {
      return family;
    }
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  config.reject("model_type", "the supported families are " + known);
}

// The last part of the path as the user would name it, also for "." and "model/".
std::string folder_name(const std::filesystem::path& folder) {
  return (std::filesystem::absolute(folder) / "").lexically_normal().parent_path().filename();
}

}  // namespace

ModelDescription load_checkpoint(const std::filesystem::path& folder,
                                 std::optional<Format> quantize, int /*context*/) {
  const Config config(folder / "config.json");
  const Family& family = find_family(config);
  FileWeights files(folder, config);
  ModelDescription model;
  if (quantize) {
    QuantizedWeights quantized(files, *quantize);
    model = family.describe(config, quantized);
  } else {
    model = family.describe(config, files);
  }
  files.check_all_used();
  model.name = folder_name(folder);
  model.family = family.model_type;
  return model;
}

ModelDescription load_synthetic(const std::filesystem::path& config_file, int layers,
                                std::optional<Format> quantize, int /*context*/) {
  const Config config(config_file);
  const Family& family = find_family(config);
  const Format dense = quantize.value_or(Format::affine(4));
  const bool mxfp4_experts = !quantize && QuantizationBlock(config).declares_mxfp4();
  SyntheticWeights weights(dense, mxfp4_experts ? Format::mxfp4() : dense);
  ModelDescription model = family.describe(config, weights);
  if (layers < 0 || layers > std::ssize(model.layers)) {
    config.reject("num_hidden_layers", fmt::format("{} layers were asked for", layers));
  }
  if (layers > 0) {
    model.layers.resize(layers);
  }
  model.name = config_file.filename() == "config.json"
                   ? folder_name(std::filesystem::absolute(config_file).parent_path())
                   : config_file.stem().string();
  model.family = family.model_type;
  return model;
}

}  // namespace moerun
