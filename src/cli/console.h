// Standard output, standard error and Ctrl-C.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace moerun::cli {

// Writes results at once. Returns false if the reader has closed the pipe, and throws an Error on
// any other fault.
bool print(std::string_view text);

// Writes a line for the user to standard error.
void tell(std::string_view line);

// As "1 token" or "2 tokens".
std::string count_text(std::int64_t count, std::string_view noun);

// From now on Ctrl-C only sets `interrupted`. Pressed again, it ends the program.
void catch_interrupt();
bool interrupted();

}  // namespace moerun::cli
