// What `/set` shows and changes in a chat. The names are those of the flags.
#pragma once

#include <string>
#include <string_view>

#include "runner/options.h"

namespace moerun::cli {

// A line for each setting. `rule` is how the model is sampled with these options.
std::string settings_text(const ConversationOptions& options, const SamplingRule& rule);

// The value "default" unsets it. Throws an Error for an unknown name or a bad value.
void change_setting(ConversationOptions& options, std::string name, std::string_view value);

}  // namespace moerun::cli
