#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace moerun {

// Keeps the order of an object's keys, which chat templates print. Look-ups are linear.
using Json = nlohmann::ordered_json;

// The file's exact bytes. Throws an Error that names the file.
std::string read_file(const std::filesystem::path& path);

// Throws an Error that names `source` if the text is not JSON, or is past base/json_limits.h.
Json parse_json(std::string_view text, std::string_view source);

Json read_json_file(const std::filesystem::path& path);

}  // namespace moerun
