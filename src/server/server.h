// The server: the loop, the workers and the engine's thread behind the routes.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "server/access.h"
#include "server/http.h"
#include "server/jobs.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "server/routes.h"

namespace moerun::server {

class Reading;

struct ServerOptions {
  std::string host;
  int port = 0;
  std::vector<std::string> keys{};  // As Access has them.
  std::vector<std::string> origins{};
  int queue = 0;  // Requests that may wait beyond those that run.
  LogFormat log = LogFormat::off;
  HttpLimits limits{};
};

class Server : private HttpHandler {
 public:
  // Listens at once, and throws an Error if it cannot.
  explicit Server(const ServerOptions& options);

  [[nodiscard]] std::string url() const { return http_.url(); }
  [[nodiscard]] bool is_on_loopback() const { return http_.is_on_loopback(); }

  // Serves until a signal stops it, with 503 until `load` has returned on the engine's thread.
  // Throws what the load or a step throws. The destructor waits for either to end.
  void run(std::function<ServedModel()> load, std::function<void(const ServedModel&)> on_ready);

 private:
  void open(HttpRequest& request) override;
  void close(const HttpRequest& request, bool is_answered) override;
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(const HttpRequest& request, HttpBody body,
              std::shared_ptr<HttpExchange> exchange) override;
  HttpResponse refuse(const HttpRequest& request, int status, const std::string& why) override;
  void complete(const HttpRequest& request, HttpResponse& head) override;

  void read(const std::shared_ptr<Reading>& reading, int& being_read,
            const std::shared_ptr<HttpExchange>& exchange,
            const std::shared_ptr<RequestRecord>& record);
  void run_engine(const std::shared_ptr<const ServedModel>& model, const std::stop_token& stop);
  [[nodiscard]] HttpResponse answer_get(const Route& route) const;

  int queue_;
  std::shared_ptr<const ServedModel> model_;  // Once it is loaded.
  RequestLog log_;
  HttpServer http_;
  Access access_;
  Metrics metrics_;
  int generations_being_read_ = 0;
  int queries_being_read_ = 0;
  std::exception_ptr failure_;
  Jobs jobs_{http_};
  std::atomic<bool> has_posted_step_ = false;
  std::jthread engine_thread_;
};

}  // namespace moerun::server
