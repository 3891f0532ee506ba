// An HTTP/1.1 server. One thread, the loop, owns every connection and makes every callback.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace moerun::server {

struct HttpLimits {
  using Duration = std::chrono::milliseconds;

  std::size_t header_bytes = 32 << 10;
  std::size_t body_bytes = 32 << 20;
  std::size_t all_body_bytes = 256 << 20;  // Of the requests that are not yet answered.
  std::size_t unsent_bytes = 16 << 20;     // That a stream's reader may fall behind.
  int connections = 1000;                  // More wait to be accepted.
  Duration idle = std::chrono::seconds(120);
  Duration header = std::chrono::seconds(10);  // From a request's first byte.
  Duration body = std::chrono::seconds(60);    // From the end of its header.
  Duration unread = std::chrono::seconds(30);  // In which a reader must take something.
  Duration silence = std::chrono::seconds(15);
  Duration linger = std::chrono::seconds(5);  // For a refused sender to stop and read why.
};

struct HttpRequest {
  std::string method;
  std::string path;                                         // Without the query.
  std::map<std::string, std::string, std::less<>> headers;  // By their names in lower case.
  std::string body;

  // Empty if it is absent.
  [[nodiscard]] std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct HttpResponse {
  int status = 200;
  std::string content_type{};
  std::string body{};
  std::map<std::string, std::string> headers{};
};

inline HttpResponse json_response(int status, std::string body) {
  return {.status = status, .content_type = "application/json", .body = std::move(body)};
}

// The way back to a request's client. It takes either `respond`, or a stream from its beginning to
// its end, and nothing after that. None of them waits, and all do nothing once the client is gone.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  virtual void respond(const HttpResponse& response) = 0;
  virtual void begin_stream(const std::string& content_type) = 0;
  virtual void write(std::string_view bytes) = 0;
  virtual void end_stream() = 0;

  [[nodiscard]] virtual bool gone() const = 0;

  // Until the answer is whole: `on_gone` is called if the client leaves or is dropped, and
  // `on_silence` whenever a stream has been silent for the limit. Neither runs inside a call above.
  virtual void watch(std::function<void()> on_gone, std::function<void()> on_silence) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read, and may answer it in place of `handle`.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;

  virtual void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) = 0;

  // The answer to a request that breaks the protocol or a limit, with what was read of it.
  virtual HttpResponse refuse(const HttpRequest& request, int status, const std::string& why) = 0;

  // Sees the status and headers of every answer before they are sent, and may add headers.
  virtual void complete(HttpResponse& head) = 0;
};

class HttpServer {
 public:
  using Task = std::function<void()>;

  // Listens at once; port 0 picks a free one. Throws an Error if it cannot.
  HttpServer(const std::string& host, int port, const HttpLimits& limits = {});
  ~HttpServer();

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;
  [[nodiscard]] bool is_on_loopback() const;

  // Makes this thread the loop, until `stop`, SIGTERM or SIGINT.
  void run(HttpHandler& handler);

  // After `run`: takes no more connections, and gives what was written since a moment to leave.
  void flush();

  // Any thread may call these three, and none of them waits.
  void stop();
  void post(Task task);                      // Runs it on the loop.
  void offload(std::function<Task()> work);  // Runs it on a worker, and its result on the loop.

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moerun::server
