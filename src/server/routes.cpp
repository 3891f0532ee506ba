#include "server/routes.h"

#include <algorithm>
#include <array>

#include "server/api/api.h"
#include "server/page.h"

namespace moerun::server {
namespace {

constexpr auto kRoutes = std::to_array<Route>({
    {.path = "/v1/chat/completions", .api = Api::chat, .generate = chat_completions},
    {.path = "/v1/completions", .api = Api::completions, .generate = completions},
    {.path = "/v1/responses", .api = Api::responses, .generate = responses},
    {.path = "/v1/messages", .api = Api::messages, .generate = messages},
    {.path = "/v1/messages/count_tokens", .api = Api::messages, .query = count_message_tokens},
    {.path = "/tokenize", .query = tokenize},
    {.path = "/detokenize", .query = detokenize},
    {.path = "/tokenizer_info", .describe = tokenizer_info},
    {.path = "/v1/models", .describe = list_models},
    {.path = "/v1/models/", .describe = describe_model, .takes_name = true},
    {.path = "/metrics"},
    {.path = kHealthPath, .needs_key = false},
    {.path = kPagePath, .needs_key = false},
    {.path = kPageFilesPath, .needs_key = false, .takes_name = true},
});

}  // namespace

const Route* find_route(std::string_view path) {
  const auto* const found = std::ranges::find_if(kRoutes, [&](const Route& route) {
    return route.takes_name ? path.starts_with(route.path) && path != route.path
                            : path == route.path;
  });
  return found == kRoutes.end() ? nullptr : found;
}

Dialect dialect_of(const HttpRequest& request) {
  const bool is_anthropic =
      request.path.starts_with("/v1/messages") || !request.header("anthropic-version").empty();
  return is_anthropic ? Dialect::anthropic : Dialect::openai;
}

HttpResponse preflight_response() {
  HttpResponse response{.status = 204};
  response.headers["Access-Control-Allow-Methods"] = "GET, POST";
  response.headers["Access-Control-Allow-Headers"] = "*, Authorization";
  response.headers["Access-Control-Max-Age"] = "7200";
  return response;
}

}  // namespace moerun::server
