#include <cerrno>
#include <fstream>
#include <system_error>

#include "backend/gpu_sharing.h"
#include "backend/tuning_file.h"
#include "base/fail.h"
#include "bench/tuner.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/timing.h"
#include "runner/setup.h"

namespace moerun::cli {
namespace {

constexpr std::string_view kCsvHeader =
    "hidden_size,width,experts,top_k,tokens,path,microseconds,spread,verdict\n";

std::string csv_lines(const SweepPoint& point) {
  const BlockShape& shape = point.shape;
  const PathTiming& fastest = point.fastest();
  std::string lines;
  for (const PathTiming& timing : point.timings) {
    const char* behind = is_tie(timing.seconds, fastest.seconds) ? "tie" : "slower";
    lines += fmt::format("{},{},{},{},{},{},{:.2f},{:.4f},{}\n", shape.hidden_size, shape.width,
                         shape.experts, shape.top_k, point.tokens, timing.path,
                         timing.seconds.median * 1e6, timing.seconds.spread,
                         &timing == &fastest ? "fastest" : behind);
  }
  return lines;
}

void write_text(const std::string& file, std::string_view text, std::ios::openmode mode) {
  std::ofstream stream(file, mode);
  if (!(stream << text << std::flush)) {
    fail("cannot write {}: {}", file, std::generic_category().message(errno));
  }
}

// What would stop the results from being kept should do so before the sweep.
void check_outputs(const std::filesystem::path& file, const std::optional<std::string>& csv_file) {
  if (file.empty()) {
    fail("there is no home folder to keep the results in: set XDG_CONFIG_HOME");
  }
  std::error_code fault;
  if (std::filesystem::create_directories(file.parent_path(), fault); fault) {
    fail("cannot write {}: {}", file.string(), fault.message());
  }
  if (csv_file) {
    write_text(*csv_file, "", std::ios::app);
  }
}

}  // namespace

int tune(const TuneOptions& options) {
  const Device device = find_device(options.device, options.threads);
  if (device.kind == DeviceKind::reference) {
    fail("the reference has one kernel for each block, so there is nothing to tune");
  }
  KernelOverrides tier_alone;
  tier_alone.tier = overrides_from_environment().tier;
  const KernelPolicy defaults = make_policy(device.kind, device.best_tier, tier_alone);
  const std::filesystem::path file = tuning_file_path();
  check_outputs(file, options.csv_file);

  tell("tuning " + device_text(device, defaults.tier));
  if (is_shared(device)) {
    warn_of_sharing(device);
  }
  std::string csv(kCsvHeader);
  const auto observe = [&](const SweepPoint& point) {
    if (point.tokens == 1) {
      tell(point.shape.experts == 0 ? "timing dense products"
                                    : fmt::format("timing experts of width {}", point.shape.width));
    }
    csv += csv_lines(point);
  };
  const KernelPolicy tuned = tune_policy(device, defaults, standard_sweep(device.kind), observe);

  for (const CrossoverField& field : kCrossoverFields) {
    print(fmt::format("{:19}{:<7}the default is {}\n", field.name, tuned.*field.value,
                      defaults.*field.value));
  }
  if (options.csv_file) {
    write_text(*options.csv_file, csv, std::ios::trunc);
  }
  if (const auto set_aside = store_tuning(file, device, tuned)) {
    tell(fmt::format("warning: {} could not be understood, and is now {}", file.string(),
                     set_aside->string()));
  }
  tell("saved in " + file.string());
  return 0;
}

}  // namespace moerun::cli
