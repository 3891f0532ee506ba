#include "server/json.h"

#include <nlohmann/json.hpp>

namespace moerun::server {

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string valid_text(std::string_view bytes) {
  const std::string quoted = json_text(bytes);
  return Json::parse(std::string_view(quoted)).get<std::string>();
}

}  // namespace moerun::server
