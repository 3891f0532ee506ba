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

// Python writes a bare Infinity, which is not JSON, and older Mamba-2 configs have one. This gives
// it the form that transformers now writes.
std::string with_infinities_as_objects(std::string_view text) {
  constexpr std::string_view kBare = "Infinity";
  std::string json;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size();) {
    if (!in_string && text.substr(at).starts_with(kBare)) {
      json += R"({"__float__":"Infinity"})";
      at += kBare.size();
      continue;
    }
    const std::size_t length = in_string && text[at] == '\\' ? 2 : 1;
    in_string = in_string != (text[at] == '"');
    json += text.substr(at, length);
    at += length;
  }
  return json;
}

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
  return parse_json(with_infinities_as_objects(read_file(path)), path.string());
}

}  // namespace moerun
