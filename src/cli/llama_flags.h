// Lets a command line that was written for llama.cpp work, or says what to write in its place.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace moerun::cli {

enum class OwnFlag : std::uint8_t { no, without_value, with_value };

// Whether a word is one of the command's own flags.
using FlagFinder = std::function<OwnFlag(const std::string& word)>;

// The words after a command's name, with llama.cpp's flags replaced by moerun's. One that cannot
// change a reply is dropped with a note on standard error. Throws WrongUsage for any other.
std::vector<std::string> with_own_flags(const std::vector<std::string>& words,
                                        const FlagFinder& find_own);

}  // namespace moerun::cli
