#include "server/api_error.h"

#include <nlohmann/json.hpp>

#include "base/json_field.h"
#include "runner/options.h"
#include "server/json.h"

namespace moerun::server {
namespace {

const char* error_type(int status, Dialect dialect) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return dialect == Dialect::anthropic ? "request_too_large" : "invalid_request_error";
    case 429:
      return "rate_limit_error";
    case 500:
    case 503:
      return dialect == Dialect::anthropic ? "api_error" : "server_error";
    default:
      return "invalid_request_error";
  }
}

}  // namespace

std::string ApiError::json_text(Dialect dialect) const {
  Json error = {{"message", what()}, {"type", error_type(status, dialect)}};
  if (dialect == Dialect::anthropic) {
    return server::json_text({{"type", "error"}, {"error", error}});
  }
  error["param"] = param.empty() ? Json() : Json(param);
  error["code"] = code.empty() ? Json() : Json(code);
  return server::json_text({{"error", error}});
}

HttpResponse error_response(const ApiError& error, Dialect dialect) {
  HttpResponse response = json_response(error.status, error.json_text(dialect));
  if (error.status == 429 || error.status == 503) {
    response.headers["Retry-After"] = "1";
  } else if (error.status == 401) {
    response.headers["WWW-Authenticate"] = "Bearer";
  }
  return response;
}

ApiError current_api_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const FieldError& error) {
    return {400, error.what(), error.path};
  } catch (const BadArgument& error) {
    return {400, error.what(), error.field};
  } catch (const Error& error) {
    return {400, error.what()};
  } catch (const std::bad_alloc&) {
    return {429, kBudgetSpent};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace moerun::server
