#include "cli/timing.h"

#include "base/fail.h"
#include "cli/console.h"

namespace moerun::cli {

void warn_of_sharing(const Device& device) {
  tell(fmt::format("warning: another process is using {}, so timings cannot be trusted",
                   device.name));
}

KernelOverrides with_assignment(KernelOverrides overrides, std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) {
    fail("'{}' is not VAR=VALUE, as in MOERUN_FUSED_MOE=0", assignment);
  }
  overrides.set(assignment.substr(0, equals), assignment.substr(equals + 1));
  return overrides;
}

}  // namespace moerun::cli
