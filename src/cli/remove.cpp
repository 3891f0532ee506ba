#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "base/fail.h"
#include "base/size_text.h"
#include "checkpoint/hub/removal.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace moerun::cli {
namespace {

bool is_confirmed(const std::string& what) {
  if (isatty(STDIN_FILENO) == 0) {
    fail("there is no terminal to ask on: add --yes to delete {}", what);
  }
  std::fputs(fmt::format("Delete {}? [y/N] ", what).c_str(), stderr);
  std::string answer;
  std::getline(std::cin, answer);
  return answer == "y" || answer == "Y" || answer == "yes" || answer == "Yes";
}

}  // namespace

int remove(const RemoveOptions& options) {
  hub::finish_removals();
  const hub::Removal removal(options.model, options.quantize ? options.quantize->name() : "");
  const std::string what =
      fmt::format("{} ({})", removal.description(), size_text(removal.bytes()));
  if (!options.is_confirmed && !is_confirmed(what)) {
    fail("nothing was deleted");
  }
  removal.carry_out();
  tell("deleted " + what);
  return 0;
}

}  // namespace moerun::cli
