#include "base/fail.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/quantized_copy.h"
#include "checkpoint/hub/removal.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/quantize.h"
#include "model/load.h"

namespace moerun::cli {
namespace {

namespace fs = std::filesystem;

void require_storable(const Checkpoint& checkpoint) {
  if (checkpoint.gguf() != nullptr) {
    fail("only safetensors can be stored quantized, and this is GGUF. Leave out --quantize");
  }
}

// Returns the folder that a run with the format will read.
fs::path store(const std::string& id, const Checkpoint& checkpoint, Quantization format) {
  require_storable(checkpoint);  // Nothing has checked a file that needed no download.
  const Conversion conversion = plan_conversion(checkpoint, format);
  if (conversion.quantized() == 0) {
    tell(
        fmt::format("{} has no float matrix that {} fits, so it runs as it is", id, format.name()));
    return checkpoint.path();
  }
  return hub::store_quantized_copy(id, checkpoint.path(), format.name(), [&](const fs::path& copy) {
    write_quantized(conversion, id, format, copy);
  });
}

}  // namespace

int pull(const PullOptions& options) {
  if (std::error_code ignored; options.quantize && fs::exists(options.model, ignored)) {
    fail("{0} is a path, and pull stores only what it downloads. Use `moerun quantize {0} OUT`",
         options.model);
  }
  const auto check = [&](const Checkpoint& unfinished) {
    require_supported(unfinished);
    if (options.quantize) {
      require_storable(unfinished);
    }
  };
  hub::finish_removals();
  fs::path path = locate_model(options.model, ModelFiles::all, check);
  if (options.quantize) {
    path = store(options.model, path, *options.quantize);
  }
  print(path.string() + '\n');
  return 0;
}

}  // namespace moerun::cli
