// Standard output, standard error and Ctrl-C.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/count_text.h"

namespace moerun::cli {

// Writes results at once. Returns false if the reader has closed the pipe, and throws an Error on
// any other fault.
bool print(std::string_view text);

// Writes a line for the user to standard error. It may quote a stranger's file, so it goes
// `without_controls`.
void tell(std::string_view line);

// The text with a visible sign for each control character that a terminal would obey,
// other than tab and line feed. Carriage returns are dropped.
std::string without_controls(std::string_view text);

// Clears `interrupted`, which from now on is all that Ctrl-C sets. Pressed again, it may end the
// program.
enum class SecondInterrupt : std::uint8_t { ends_program, is_ignored };
void catch_interrupt(SecondInterrupt second = SecondInterrupt::ends_program);
// A request to terminate, or a closed terminal, then counts as Ctrl-C too.
void catch_termination();
bool interrupted();

}  // namespace moerun::cli
