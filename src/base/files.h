#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/json_limits.h"

namespace moerun {

// Keeps the order of an object's keys, which chat templates print. Look-ups are linear.
using Json = nlohmann::ordered_json;

// The file's exact bytes. Throws an Error that names the file.
std::string read_file(const std::filesystem::path& path);

// Throws an Error that names `source` if JSON was saved in UTF-16 or UTF-32.
void refuse_wide_json(std::string_view text, std::string_view source);

// Throws an Error that names `source` if the text is not JSON, or is past a limit.
Json parse_json(std::string_view text, std::string_view source, const JsonLimits& limits = {});

Json read_json_file(const std::filesystem::path& path);

}  // namespace moerun
