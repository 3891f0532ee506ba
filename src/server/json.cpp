#include "server/json.h"

#include <nlohmann/json.hpp>

namespace moerun::server {

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string open_object(const Json& object) {
  std::string text = json_text(object);
  text.back() = ',';
  return text;
}

std::size_t most_json_bytes(std::string_view bytes) {
  std::size_t most = 0;
  for (const unsigned char byte : bytes) {
    if (byte == '"' || byte == '\\' || byte == '\n' || byte == '\t') {
      most += 2;
    } else if (byte < ' ') {
      most += 6;
    } else {
      most += byte < 0x80 ? 1 : 3;  // It may become U+FFFD.
    }
  }
  return most;
}

std::string valid_text(std::string_view bytes) {
  const std::string quoted = json_text(bytes);
  return Json::parse(std::string_view(quoted)).get<std::string>();
}

}  // namespace moerun::server
