#include "base/files.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/fail.h"
#include "base/json_limits.h"
#include "base/lfs_pointer.h"

namespace moerun {
namespace {

// Stops soon after `limit` bytes, since a file may be huge and a device endless.
std::string read_up_to(const std::filesystem::path& path, std::size_t limit) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    fail("cannot read {}: it is a folder", path.string());
  }
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 14> block{};
  while (bytes.size() <= limit && file.read(block.data(), block.size()).gcount() > 0) {
    bytes.append(block.data(), file.gcount());
  }
  if (!file.is_open() || file.bad()) {
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  }
  return bytes;
}

// Python writes these floats as bare words, which are not JSON, and older Mamba-2 configs have one.
// This gives them the form that transformers now writes.
std::string with_special_floats_as_objects(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"Infinity", "-Infinity", "NaN"};
  std::string json;
  std::size_t copied = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size() && json.size() <= kMaxJsonBytes; ++at) {
    const auto is_here = [&](std::string_view word) {
      return text[at] == word[0] && text.substr(at).starts_with(word);
    };
    in_string = in_string != (text[at] == '"');
    if (in_string) {
      at += text[at] == '\\' ? 1 : 0;
    } else if (const auto* word = std::ranges::find_if(kWords, is_here); word != kWords.end()) {
      json += fmt::format(R"({}{{"__float__":"{}"}})", text.substr(copied, at - copied), *word);
      copied = at + word->size();
      at = copied - 1;
    }
  }
  json += text.substr(copied);
  return json;
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  return read_up_to(path, std::string::npos);
}

Json read_json_file(const std::filesystem::path& path) {
  const std::string text = with_special_floats_as_objects(read_up_to(path, kMaxJsonBytes));
  refuse_lfs_pointer(text, path.string());
  try {
    return parse_json(text, path.string());
  } catch (const Error& error) {
    fail("{}. Correct the file, or get it again", error.what());
  }
}

}  // namespace moerun
