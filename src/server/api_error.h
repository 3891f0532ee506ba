#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "base/error.h"
#include "server/http.h"

namespace moerun::server {

// Whose form an error takes.
enum class Dialect : std::uint8_t { openai, anthropic };

// A request's failure, as its client is told. Any other Error from reading a request is a 400.
struct ApiError : Error {
  ApiError(int http_status, const std::string& message, std::string field = "",
           std::string error_code = "")
      : Error(message), status(http_status), param(std::move(field)), code(std::move(error_code)) {}

  [[nodiscard]] std::string json_text(Dialect dialect) const;

  int status;
  std::string param;  // The field at fault, if one is.
  std::string code;
};

// Agents recognise a prompt that is too long by this code.
constexpr const char* kOverflowCode = "context_length_exceeded";

HttpResponse error_response(const ApiError& error, Dialect dialect);

// The exception being handled, as a client is told: a fault of the server, unless it is an Error.
ApiError current_api_error();

}  // namespace moerun::server
