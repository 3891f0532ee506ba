#include "server/server.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "server/page.h"
#include "server/reading.h"

namespace moerun::server {
namespace {

constexpr int kMaxQueries = 256;
constexpr std::size_t kMaxIdBytes = 128;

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

// A router's id is kept, so that the two logs can be joined, if it is safe to write in one.
std::string id_for(const HttpRequest& request) {
  const std::string_view given = request.header("x-request-id");
  const auto is_plain = [](unsigned char byte) {
    return std::isalnum(byte) != 0 || byte == '-' || byte == '_' || byte == '.';
  };
  const bool is_usable =
      !given.empty() && given.size() <= kMaxIdBytes && std::ranges::all_of(given, is_plain);
  return is_usable ? std::string(given) : new_id("req_");
}

}  // namespace

Server::Server(const ServerOptions& options)
    : queue_(options.queue),
      log_(options.log),
      http_(options.host, options.port, options.limits),
      access_{options.keys, options.origins, options.host, http_.is_on_loopback()} {}

void Server::run(std::function<ServedModel()> load,
                 std::function<void(const ServedModel&)> on_ready) {
  engine_thread_ = std::jthread(
      [this, load = std::move(load), on_ready = std::move(on_ready)](const std::stop_token& stop) {
        try {
          const auto model = std::make_shared<const ServedModel>(load());
          http_.post([this, on_ready, model] {
            model_ = model;
            on_ready(*model);
          });
          run_engine(model, stop);
        } catch (...) {
          http_.post([this, failure = std::current_exception()] {
            failure_ = failure;
            http_.stop();
          });
        }
      });
  http_.run(*this);
  jobs_.fail_all(ApiError(503, why_stopping(failure_)));
  http_.flush();
  log_.flush();
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

void Server::run_engine(const std::shared_ptr<const ServedModel>& model,
                        const std::stop_token& stop) {
  model->runner.engine().run(stop, [this] {
    if (!has_posted_step_.exchange(true)) {
      http_.post([this] {
        has_posted_step_ = false;
        jobs_.serve_all();
      });
    }
  });
}

void Server::open(HttpRequest& request) {
  const Route* const route = find_route(request.path);
  request.record =
      std::make_shared<RequestRecord>(id_for(request), route == nullptr ? "" : route->path);
}

void Server::close(const HttpRequest& request, bool is_answered) {
  RequestRecord& record = *request.record;
  record.status = is_answered ? record.status : kClientLeft;
  metrics_.queue_times.add(record.queue_time());
  metrics_.first_token_times.add(record.first_token_time());
  metrics_.times_per_token.add(record.time_per_token());
  log_.add(record);
}

std::optional<HttpResponse> Server::screen(const HttpRequest& request) {
  try {
    access_.check_site(request);
    if (request.method == "OPTIONS") {
      return preflight_response();
    }
    const Route* const route = find_route(request.path);
    if (route == nullptr) {
      throw ApiError(404, fmt::format("there is no route {}", request.path));
    }
    if (route->needs_key) {
      std::ignore = access_.check_key(request);
    }
    const std::string method = route->takes_post() ? "POST" : "GET";
    if ((request.method == "HEAD" ? "GET" : request.method) != method) {
      HttpResponse refusal = refuse(request, 405, fmt::format("{} takes {}", route->path, method));
      refusal.headers["Allow"] = method;
      return refusal;
    }
    if (http_.is_draining()) {
      throw ApiError(503, why_stopping(failure_));
    }
    if (route->path == kPagePath || route->path == kPageFilesPath) {
      return page_response(request.path);
    }
    if (!model_) {
      throw ApiError(503, "the model is loading");
    }
    return route->takes_post() ? std::nullopt : std::optional(answer_get(*route));
  } catch (const ApiError& error) {
    return error_response(error, dialect_of(request));
  }
}

HttpResponse Server::answer_get(const Route& route) const {
  if (route.describe != nullptr) {
    return json_response(200, json_text(route.describe(*model_)));
  }
  if (route.path == kHealthPath) {
    return json_response(200, R"({"status":"ok"})");
  }
  const Runner& runner = model_->runner;
  return {
      .content_type = "text/plain; version=0.0.4; charset=utf-8",
      .body = metrics_.text(runner.engine().statistics(), generations_being_read_ + jobs_.size(),
                            runner.capacity().pages, http_.budget())};
}

void Server::handle(const HttpRequest& request, HttpBody body,
                    std::shared_ptr<HttpExchange> exchange) {
  const Route& route = *find_route(request.path);
  const bool generates = route.generate != nullptr;
  int& being_read = generates ? generations_being_read_ : queries_being_read_;
  if (generates ? being_read + jobs_.size() >= model_->runner.parallel() + queue_
                : being_read >= kMaxQueries) {
    exchange->respond(refuse(request, 429, "the queue is full: try again later"));
    return;
  }
  const auto reading = std::make_shared<Reading>(route, dialect_of(request),
                                                 access_.check_key(request), std::move(body));
  ++being_read;
  // This keeps the exchange until either the client leaves or the request is read.
  const auto on_gone = [reading, &being_read, exchange] {
    --being_read;
    reading->abandon();
  };
  exchange->watch(on_gone, {});
  read(reading, being_read, exchange, request.record);
}

void Server::read(const std::shared_ptr<Reading>& reading, int& being_read,
                  const std::shared_ptr<HttpExchange>& exchange,
                  const std::shared_ptr<RequestRecord>& record) {
  auto work = [this, reading, &being_read, client = std::weak_ptr(exchange),
               record]() -> HttpServer::Task {
    return [this, reading, &being_read, client, record, result = reading->read(*model_)]() mutable {
      const std::shared_ptr<HttpExchange> same = client.lock();
      if (same == nullptr || same->gone()) {
        return;
      }
      if (result.goes_on) {
        return read(reading, being_read, same, record);
      }
      --being_read;
      if (result.job) {
        jobs_.start(std::move(result.job), same, record);
      } else {
        same->respond(std::move(result.response));
      }
    };
  };
  http_.offload(reading->lane(), std::move(work));
}

HttpResponse Server::refuse(const HttpRequest& request, int status, const std::string& why) {
  return error_response(ApiError(status, why), dialect_of(request));
}

void Server::complete(const HttpRequest& request, HttpResponse& head) {
  ++metrics_.responses[head.status];
  request.record->status = head.status;
  head.headers["Cache-Control"] = "no-cache";
  head.headers["X-Content-Type-Options"] = "nosniff";
  head.headers["x-request-id"] = request.record->id;
  if (dialect_of(request) == Dialect::anthropic) {
    head.headers["request-id"] = request.record->id;
  }
  if (const std::string_view origin = access_.allowed_origin(request); !origin.empty()) {
    head.headers["Access-Control-Allow-Origin"] = origin;
    head.headers["Access-Control-Expose-Headers"] = "x-request-id, request-id, retry-after";
  }
  if (!access_.origins.empty()) {
    head.headers["Vary"] = "Origin";
  }
}

}  // namespace moerun::server
