// An HTTP/1.1 server. One thread, the loop, owns every connection and makes every callback.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/memory_budget.h"

namespace moerun::server {

struct HttpLimits {
  using Duration = std::chrono::milliseconds;

  std::size_t header_bytes = 32 << 10;
  int header_fields = 100;
  std::size_t body_bytes = 32 << 20;
  std::size_t memory_bytes = 256 << 20;  // The budget of all requests.
  int connections = 1000;
  Duration quiet = std::chrono::seconds(1);  // After which one may be closed to make room.
  Duration idle = std::chrono::seconds(120);
  Duration header = std::chrono::seconds(10);  // From a request's first byte.
  Duration body = std::chrono::seconds(60);    // From the end of its header.
  Duration unread = std::chrono::seconds(30);  // In which a reader must take all, or `least_read`.
  std::size_t least_read = 1 << 20;
  Duration silence = std::chrono::seconds(15);
  Duration linger = std::chrono::seconds(5);  // For a refused sender to stop and read why.
  Duration drain = std::chrono::seconds(30);  // That open requests get after SIGTERM.
};

// What the handler keeps of a request until it is over.
struct RequestRecord;

struct HttpRequest {
  std::string method;
  std::string path;                                         // Without the query.
  std::map<std::string, std::string, std::less<>> headers;  // By their names in lower case.
  std::shared_ptr<RequestRecord> record;

  // Empty if it is absent.
  [[nodiscard]] std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct HttpBody {
  std::string bytes;
  Reservation memory;  // For those.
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

  virtual void respond(HttpResponse response) = 0;
  virtual void begin_stream(const std::string& content_type) = 0;
  virtual void write(std::string bytes) = 0;
  virtual void end_stream() = 0;

  [[nodiscard]] virtual bool gone() const = 0;

  // Until the answer is whole: `on_gone` is called if the client leaves or is dropped, and
  // `on_silence` whenever a stream has been silent for the limit. Neither runs inside a call above.
  virtual void watch(std::function<void()> on_gone, std::function<void()> on_silence) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // The first and the last call for each request. It is answered if the whole answer was handed to
  // its connection.
  virtual void open(HttpRequest& request) = 0;
  virtual void close(const HttpRequest& request, bool is_answered) = 0;

  // Sees a request before its body is read, and may answer it in place of `handle`.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;

  virtual void handle(const HttpRequest& request, HttpBody body,
                      std::shared_ptr<HttpExchange> exchange) = 0;

  // The answer to a request that breaks the protocol or a limit, with what was read of it.
  virtual HttpResponse refuse(const HttpRequest& request, int status, const std::string& why) = 0;

  // Sees the status and headers of every answer before they are sent, and may add headers.
  virtual void complete(const HttpRequest& request, HttpResponse& head) = 0;
};

// Each kind of work has workers of its own, so that none waits behind another kind.
enum class Lane : std::uint8_t { small_requests, large_requests, answers, grammars };

class HttpServer {
 public:
  using Task = std::function<void()>;

  // Listens at once; port 0 picks a free one. Throws an Error if it cannot.
  HttpServer(const std::string& host, int port, const HttpLimits& limits = {});
  ~HttpServer();

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;
  [[nodiscard]] bool is_on_loopback() const;
  [[nodiscard]] const MemoryBudget& budget() const;

  // From SIGTERM on. The handler should then refuse new requests.
  [[nodiscard]] bool is_draining() const;

  // Makes this thread the loop, until `stop` or SIGINT. After SIGTERM it runs until the open
  // requests are answered, the time to drain is over, or a second signal comes.
  void run(HttpHandler& handler);

  // After `run`: takes no more connections, and gives what was written since a moment to leave.
  void flush();

  // Any thread may call these three, and none of them waits.
  void stop();
  void post(Task task);                                 // Runs it on the loop.
  void offload(Lane lane, std::function<Task()> work);  // On a worker, and its result on the loop.

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moerun::server
