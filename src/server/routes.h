// What the server answers, and in whose form.
#pragma once

#include <optional>
#include <string_view>

#include "server/generation.h"
#include "server/http.h"

namespace moerun::server {

constexpr std::string_view kHealthPath = "/health";

// One with `generate` or `query` takes POST, and any other GET.
struct Route {
  std::string_view path;
  Api api = Api::tokenizer;
  Generation (*generate)(const ApiRequest&) = nullptr;
  Json (*query)(const ApiRequest&) = nullptr;
  Json (*describe)(const ServedModel&) = nullptr;
  bool needs_key = true;
  bool takes_name = false;  // After the path: of a file, or any for the one model.

  [[nodiscard]] bool takes_post() const { return generate != nullptr || query != nullptr; }
};

// Null if there is none.
const Route* find_route(std::string_view path);

Dialect dialect_of(const HttpRequest& request);

// What a browser asks before a page of another origin may send JSON or a key.
HttpResponse preflight_response();

}  // namespace moerun::server
