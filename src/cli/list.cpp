#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/size_text.h"
#include "checkpoint/hub/inventory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun::cli {
namespace {

struct Finding {
  std::string format;   // Of the experts, or else what is wrong in a word or two.
  std::string problem;  // Empty if the model can run.
};

Finding examine(const hub::StoredModel& model) {
  if (model.path.empty()) {
    return {"incomplete", "the cache has no whole model of this name"};
  }
  try {
    const ModelDescription described = load_checkpoint(model.path);
    const std::string format = format_name(main_mlp(described).up.weight->format());
    return {model.quantize.empty() ? format : model.quantize, ""};
  } catch (const std::runtime_error& error) {
    return {"cannot run", error.what()};
  }
}

std::string json_line(const hub::StoredModel& model) {
  const auto text_or_null = [](const std::string& text) {
    return text.empty() ? Json() : Json(text);
  };
  const auto [format, problem] = examine(model);
  const Json line = {{"name", model.name},
                     {"bytes", model.bytes},
                     {"format", text_or_null(problem.empty() ? format : "")},
                     {"quantize", text_or_null(model.quantize)},
                     {"source", model.source},
                     {"path", text_or_null(model.path)},
                     {"problem", text_or_null(problem)}};
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

// The name comes last, since a path may be long.
std::string row(std::string_view size, std::string_view format, std::string_view source,
                std::string_view name) {
  return without_controls(fmt::format("{:>9}  {:10}  {:11}  {}\n", size, format, source, name));
}

}  // namespace

int list(const ListOptions& options) {
  const std::vector<hub::StoredModel> models = hub::stored_models();
  if (models.empty()) {
    tell("there are no models yet: `moerun pull OWNER/NAME` downloads one");
  } else if (!options.json) {
    print(row("SIZE", "FORMAT", "SOURCE", "MODEL"));
  }
  for (const hub::StoredModel& model : models) {
    const std::string flag = model.quantize.empty() ? "" : " --quantize " + model.quantize;
    print(options.json ? json_line(model)
                       : row(size_text(model.bytes), examine(model).format, model.source,
                             model.name + flag));
  }
  return 0;
}

}  // namespace moerun::cli
