#include "base/files.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "base/fail.h"

namespace moerun {
namespace {

// Copying and printing a value recurse, so its depth must be bounded.
constexpr int kMaxJsonDepth = 200;

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    fail("cannot read {}: it is a folder", path.string());
  }
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  }
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

Json parse_json(std::string_view text, std::string_view source) {
  const auto bound_depth = [source](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMaxJsonDepth) {
      fail("{} nests more than {} levels deep", source, kMaxJsonDepth);
    }
    return true;
  };
  try {
    return Json::parse(text, bound_depth);
  } catch (const Json::exception& error) {
    fail("{} is not valid JSON: {}", source, error.what());
  }
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_file(path), path.string());
}

}  // namespace moerun
