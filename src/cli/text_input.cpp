#include "cli/text_input.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/fail.h"
#include "cli/fields.h"
#include "text/utf8.h"

namespace moerun::cli {
namespace {

// More than ten million tokens take, which is the longest context of any model.
constexpr std::size_t kMostMib = 64;

// A pipe may be endless.
std::string read_stream(std::FILE* stream, std::string_view name) {
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (stream != nullptr && std::feof(stream) == 0 && std::ferror(stream) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), stream));
    if (bytes.size() > kMostMib << 20) {
      fail("{} has over {} MiB, which no context holds", name, kMostMib);
    }
  }
  if (stream == nullptr || std::ferror(stream) != 0) {
    fail("cannot read {}: {}", name, std::generic_category().message(errno));
  }
  return bytes;
}

}  // namespace

std::string read_text(const std::string& name) {
  const bool is_file = name != kStandardInput;
  const std::string shown = is_file ? name : "standard input";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(
      is_file ? std::fopen(name.c_str(), "rb") : nullptr, std::fclose);
  std::string text = plain_text(read_stream(is_file ? file.get() : stdin, shown));
  if (text.find('\0') != text.npos || valid_prefix(text) < text.size()) {
    fail("{} is not UTF-8 text", shown);
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

}  // namespace moerun::cli
