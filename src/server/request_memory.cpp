#include "server/request_memory.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace moerun::server {
namespace {

// A value has 16 bytes in a list that grows, and may have a string or a container on the heap.
constexpr std::size_t kParsedValueBytes = 96;

// A field with its path, a few copies of the value, and the template's own.
constexpr std::size_t kReadValueBytes = 512;

// The parser holds a string three times while it reads it, and one of those grows.
constexpr std::size_t kParsedTextCopies = 4;

// A whole text may be one word. Merging holds up to 43 bytes for each of its bytes, and the heap
// may keep the blocks that those lists grew out of.
constexpr std::size_t kTokenizedTextCopies = 60;

std::size_t values_in(const Json& value) {
  std::size_t values = 1;
  if (value.is_structured()) {
    for (const Json& part : value) {
      values += values_in(part);
    }
  }
  return values;
}

}  // namespace

void reserve(Reservation& memory, std::size_t bytes, Claim claim) {
  if (bytes <= memory.bytes() || memory.try_resize(bytes, claim)) {
    return;
  }
  if (const std::size_t most = memory.budget().large_limit(); bytes > most) {
    throw ApiError(413, fmt::format("the request and its answer need over {} MiB of memory: ask "
                                    "for less at once, or raise the server's --request-memory",
                                    most >> 20));
  }
  throw ApiError(429, kBudgetSpent);
}

std::size_t memory_to_parse(std::string_view body) {
  std::size_t values = 1;  // And keys.
  bool is_in_string = false;
  for (std::size_t at = 0; at < body.size(); ++at) {
    const char byte = body[at];
    if (byte == '"') {
      is_in_string = !is_in_string;
    } else if (byte == '\\') {
      ++at;
    } else if (!is_in_string && (byte == ',' || byte == ':' || byte == '[' || byte == '{')) {
      ++values;
    }
  }
  return values * kParsedValueBytes + body.size() * kParsedTextCopies;
}

std::size_t memory_to_read(const Json& value) {
  return values_in(value) * kReadValueBytes;
}

std::size_t memory_to_tokenize(std::size_t text_bytes) {
  return text_bytes * kTokenizedTextCopies;
}

std::size_t text_bytes_in(const Json& value) {
  std::size_t bytes = value.is_string() ? value.get_ref<const std::string&>().size() : 0;
  if (value.is_object()) {
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
      bytes += key.size() + text_bytes_in(member);
    }
  } else if (value.is_array()) {
    for (const Json& element : value) {
      bytes += text_bytes_in(element);
    }
  }
  return bytes;
}

std::size_t memory_to_keep(const Json& value) {
  return values_in(value) * 2 * kParsedValueBytes + text_bytes_in(value);
}

}  // namespace moerun::server
