// The server: its routes, and the loop, workers and engine behind them.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/access.h"
#include "server/engine_thread.h"
#include "server/http.h"
#include "server/jobs.h"
#include "server/metrics.h"

namespace moerun::server {

struct Route;

struct ServerOptions {
  std::string host;
  int port = 0;
  std::optional<std::string> api_key;  // Not empty.
  int queue = 0;                       // Requests that may wait beyond those that run.
};

class Server : private HttpHandler {
 public:
  // Listens at once, and throws an Error if it cannot.
  explicit Server(const ServerOptions& options);

  [[nodiscard]] std::string url() const { return http_.url(); }
  [[nodiscard]] bool is_on_loopback() const { return http_.is_on_loopback(); }

  // Serves until SIGTERM or SIGINT, with 503 until `load` has returned on the engine's thread.
  // Throws what the load or a step throws. The destructor waits for either to end.
  void run(std::function<LoadedModel()> load,
           const std::function<void(const ServedModel&)>& on_ready);

 private:
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) override;
  HttpResponse refuse(const HttpRequest& request, int status, const std::string& why) override;
  void complete(HttpResponse& head) override;

  [[nodiscard]] HttpResponse answer_get(const Route& route) const;

  // Runs on a worker, and returns what is left for the loop to do.
  using Answer = std::function<void(const std::shared_ptr<HttpExchange>&)>;
  Answer read(const Route& route, const HttpRequest& request);

  int queue_;
  std::shared_ptr<const ServedModel> model_;  // Once it is loaded.
  HttpServer http_;
  Access access_;
  Metrics metrics_;
  int generations_being_read_ = 0;
  int queries_being_read_ = 0;
  std::exception_ptr failure_;
  std::optional<EngineThread> engine_;
  std::optional<Jobs> jobs_;
};

}  // namespace moerun::server
