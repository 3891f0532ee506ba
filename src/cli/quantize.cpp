#include "cli/quantize.h"

#include <csignal>

#include "base/fail.h"
#include "base/size_text.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/new_folder.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "model/load.h"

namespace moerun::cli {

void write_quantized(const Conversion& conversion, const std::string& model, Quantization format,
                     const std::filesystem::path& folder) {
  constexpr int kPercentPerLine = 5;
  if (conversion.unfit() > 0) {
    tell(fmt::format("warning: {} will stay as floats, since {} does not divide their width",
                     count_text(conversion.unfit(), "module"), format.feed_forward.group));
  }
  if (const std::string warning = format.warning(); !warning.empty()) {
    tell(warning);
  }
  const std::int64_t total = conversion.bytes();
  tell(fmt::format("quantizing {} to {}", model, format.name()));
  // All become Errors, so that the unfinished folder is removed.
  catch_interrupt();
  catch_termination();
  std::signal(SIGXFSZ, SIG_IGN);
  std::int64_t next_percent = 0;
  conversion.write(folder, [&](const std::string& tensor, std::int64_t written) {
    if (interrupted()) {
      fail("interrupted: {} was not written", folder.string());
    }
    if (const std::int64_t percent = 100 * written / total; percent >= next_percent) {
      tell(fmt::format("{:3}%  {}", percent, tensor));
      next_percent = round_up<std::int64_t>(percent + 1, kPercentPerLine);
    }
  });
  tell(fmt::format("wrote {} ({})", folder.string(), size_text(total)));
}

int quantize(const QuantizeOptions& options) {
  NewFolder::require_absent(options.output);  // Before any download.
  const Checkpoint checkpoint = locate_model(options.model, ModelFiles::all, require_supported);
  const Conversion conversion = plan_conversion(checkpoint, options.format);
  if (conversion.quantized() == 0) {
    fail("{} has no float matrix that {} fits, so there is nothing to quantize", options.model,
         options.format.name());
  }
  write_quantized(conversion, options.model, options.format, options.output);
  return 0;
}

}  // namespace moerun::cli
