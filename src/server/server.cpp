#include "server/server.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/api/api.h"
#include "server/page.h"
#include "server/request_body.h"

namespace moerun::server {

// One with `generate` or `query` takes POST, and any other GET.
struct Route {
  std::string_view path;
  Generation (*generate)(const ServedModel&, const Field&) = nullptr;
  Json (*query)(const ServedModel&, const Field&) = nullptr;
  Json (*describe)(const ServedModel&) = nullptr;
  bool needs_key = true;
  bool takes_name = false;  // After the path. The one model answers to any.

  [[nodiscard]] bool takes_post() const { return generate != nullptr || query != nullptr; }
  [[nodiscard]] bool matches(std::string_view asked) const {
    return takes_name ? asked.starts_with(path) && asked != path : asked == path;
  }
};

namespace {

constexpr int kMaxQueries = 256;

constexpr std::string_view kPagePath = "/";
constexpr std::string_view kHealthPath = "/health";

constexpr std::array<Route, 13> kRoutes{{
    {.path = "/v1/chat/completions", .generate = chat_completions},
    {.path = "/v1/completions", .generate = completions},
    {.path = "/v1/responses", .generate = responses},
    {.path = "/v1/messages", .generate = messages},
    {.path = "/v1/messages/count_tokens", .query = count_message_tokens},
    {.path = "/tokenize", .query = tokenize},
    {.path = "/detokenize", .query = detokenize},
    {.path = "/tokenizer_info", .describe = tokenizer_info},
    {.path = "/v1/models", .describe = list_models},
    {.path = "/v1/models/", .describe = describe_model, .takes_name = true},
    {.path = "/metrics"},
    {.path = kHealthPath, .needs_key = false},
    {.path = kPagePath, .needs_key = false},
}};

const Route& route_of(const HttpRequest& request) {
  const auto* const route =
      std::ranges::find_if(kRoutes, [&](const Route& one) { return one.matches(request.path); });
  if (route == kRoutes.end()) {
    throw ApiError(404, fmt::format("there is no route {}", request.path));
  }
  return *route;
}

Dialect dialect_of(const HttpRequest& request) {
  const bool is_anthropic =
      request.path.starts_with("/v1/messages") || !request.header("anthropic-version").empty();
  return is_anthropic ? Dialect::anthropic : Dialect::openai;
}

HttpResponse page() {
  HttpResponse response{.content_type = "text/html; charset=utf-8", .body = std::string(kPage)};
  response.headers["Content-Security-Policy"] =
      "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
      "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";
  return response;
}

// What a browser asks before a page of another origin may send a key.
HttpResponse preflight() {
  HttpResponse response{.status = 204};
  response.headers["Access-Control-Allow-Methods"] = "GET, POST";
  response.headers["Access-Control-Allow-Headers"] = "*, Authorization";
  response.headers["Access-Control-Max-Age"] = "7200";
  return response;
}

std::string why_stopping(const std::exception_ptr& failure) {
  std::string why = "the server is stopping";
  try {
    if (failure) {
      std::rethrow_exception(failure);
    }
  } catch (const std::exception& error) {
    why += fmt::format(": {}", error.what());
  }
  return why;
}

}  // namespace

Server::Server(const ServerOptions& options)
    : queue_(options.queue),
      http_(options.host, options.port),
      access_{options.api_key, options.host, http_.is_on_loopback()} {}

void Server::run(std::function<LoadedModel()> load,
                 const std::function<void(const ServedModel&)>& on_ready) {
  EngineThread::Callbacks callbacks;
  callbacks.load = std::move(load);
  callbacks.on_ready = [this, on_ready](const std::shared_ptr<const ServedModel>& model) {
    http_.post([this, on_ready, model] {
      model_ = model;
      on_ready(*model);
    });
  };
  callbacks.on_step = [this](StepReport step) {
    http_.post([this, report = std::move(step)] {
      metrics_.engine = report.statistics;
      jobs_->take(report);
    });
  };
  callbacks.on_failure = [this](const std::exception_ptr& failure) {
    http_.post([this, failure] {
      failure_ = failure;
      http_.stop();
    });
  };
  jobs_.emplace(engine_.emplace(std::move(callbacks)));
  http_.run(*this);
  jobs_->fail_all(ApiError(503, why_stopping(failure_)));
  http_.flush();
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

std::optional<HttpResponse> Server::screen(const HttpRequest& request) {
  try {
    access_.check_site(request);
    if (request.method == "OPTIONS") {
      return preflight();
    }
    const Route& route = route_of(request);
    if (route.needs_key) {
      access_.check_key(request);
    }
    const std::string method = route.takes_post() ? "POST" : "GET";
    if ((request.method == "HEAD" ? "GET" : request.method) != method) {
      HttpResponse refusal = refuse(request, 405, fmt::format("{} takes {}", route.path, method));
      refusal.headers["Allow"] = method;
      return refusal;
    }
    if (!model_ && route.path != kPagePath) {
      throw ApiError(503, "the model is loading");
    }
    return route.takes_post() ? std::nullopt : std::optional(answer_get(route));
  } catch (const ApiError& error) {
    return error_response(error, dialect_of(request));
  }
}

HttpResponse Server::answer_get(const Route& route) const {
  if (route.describe != nullptr) {
    return json_response(200, json_text(route.describe(*model_)));
  }
  if (route.path == kPagePath) {
    return page();
  }
  if (route.path == kHealthPath) {
    return json_response(200, R"({"status":"ok"})");
  }
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = metrics_.text(generations_being_read_ + jobs_->size(), model_->pages)};
}

void Server::handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) {
  const Route& route = route_of(request);
  const bool generates = route.generate != nullptr;
  int& being_read = generates ? generations_being_read_ : queries_being_read_;
  if (generates ? being_read + jobs_->size() >= model_->parallel + queue_
                : being_read >= kMaxQueries) {
    exchange->respond(refuse(request, 429, "the queue is full: try again later"));
    return;
  }
  ++being_read;
  http_.offload([this, &route, &being_read, body = std::move(request),
                 client = std::move(exchange)]() mutable -> HttpServer::Task {
    return [&being_read, answer = read(route, body), client = std::move(client)] {
      --being_read;
      if (!client->gone()) {
        answer(client);
      }
    };
  });
}

Server::Answer Server::read(const Route& route, const HttpRequest& request) {
  HttpResponse response;
  try {
    const Json json = parse_request(request.body);
    if (route.generate != nullptr) {
      const auto generation = std::make_shared<Generation>(route.generate(*model_, Field(json)));
      return [this, generation](const std::shared_ptr<HttpExchange>& client) {
        jobs_->start(*model_, std::move(*generation), client);
      };
    }
    response = json_response(200, json_text(route.query(*model_, Field(json))));
  } catch (const std::exception&) {
    response = error_response(current_api_error(), dialect_of(request));
  }
  return [whole = std::move(response)](const std::shared_ptr<HttpExchange>& client) {
    client->respond(whole);
  };
}

HttpResponse Server::refuse(const HttpRequest& request, int status, const std::string& why) {
  return error_response(ApiError(status, why), dialect_of(request));
}

void Server::complete(HttpResponse& head) {
  ++metrics_.responses[head.status];
  head.headers["Cache-Control"] = "no-cache";
  head.headers["X-Content-Type-Options"] = "nosniff";
  if (access_.api_key) {
    head.headers["Access-Control-Allow-Origin"] = "*";
  }
}

}  // namespace moerun::server
