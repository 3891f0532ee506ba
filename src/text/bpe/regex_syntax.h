#pragma once

#include <string>
#include <string_view>

#include "text/bpe/file.h"

namespace moerun::bpe {

// A tokenizer.json holds Oniguruma's regular expressions. Returns the same one in PCRE2's syntax,
// or throws an Error at a construct that the two would read differently.
std::string translate_regex(const Field& regex);

// The PCRE2 expression that matches exactly this text.
std::string escape_regex(std::string_view text);

}  // namespace moerun::bpe
