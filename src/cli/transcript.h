// A chat's conversation as a file, which is also a request for a chat completion.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/speaker.h"

namespace moerun::cli {

struct Transcript {
  std::optional<std::string> system;
  std::vector<Turn> turns;  // Messages, each with its reply.
};

// Each throws an Error that names the file. Saving replaces a conversation, and nothing else.
Transcript load_transcript(const std::filesystem::path& file);
void save_transcript(const Transcript& transcript, const std::filesystem::path& file);

}  // namespace moerun::cli
