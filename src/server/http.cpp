#include "server/http.h"

#include <boost/asio/basic_signal_set.hpp>
#include <boost/asio/thread_pool.hpp>
#include <csignal>

#include "base/fail.h"
#include "server/http_connection.h"

namespace moerun::server {
namespace {

using Tcp = asio::ip::tcp;

constexpr int kWorkers = 4;
constexpr auto kLastSends = std::chrono::milliseconds(50);
constexpr auto kAcceptPause = std::chrono::milliseconds(100);

}  // namespace

struct HttpServer::Parts {
  void listen(const std::string& host, int port) {
    asio::ip::basic_resolver<Tcp, Executor> resolver(loop.get_executor());
    const auto found = resolver.resolve(host, std::to_string(port), Tcp::resolver::passive);
    // Of the addresses of a name such as localhost, every client can reach the IPv4 one.
    const auto is_v4 = [](const auto& entry) { return entry.endpoint().address().is_v4(); };
    const auto v4 = std::find_if(found.begin(), found.end(), is_v4);
    endpoint = (v4 == found.end() ? found.begin() : v4)->endpoint();
    acceptor.open(endpoint.protocol());
    acceptor.set_option(Socket::reuse_address(true));
    acceptor.bind(endpoint);
    acceptor.listen();
    endpoint = acceptor.local_endpoint();
  }

  void accept() {
    if (commons.connections >= commons.limits.connections) {
      accept_later();
      return;
    }
    acceptor.async_accept([this](ErrorCode error, Socket socket) {
      if (error) {
        accept_later();  // The process may be out of files.
        return;
      }
      std::make_shared<Connection>(std::move(socket), commons)->start();
      accept();
    });
  }

  void accept_later() {
    pause.expires_after(kAcceptPause);
    pause.async_wait([this](ErrorCode) { accept(); });
  }

  HttpCommons commons;
  asio::io_context loop{1};
  asio::basic_signal_set<Executor> signals{loop.get_executor(), SIGTERM, SIGINT};
  asio::basic_socket_acceptor<Tcp, Executor> acceptor{loop.get_executor()};
  Tcp::endpoint endpoint;
  Timer pause{loop.get_executor()};
  asio::thread_pool workers{kWorkers};
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : parts_(std::make_unique<Parts>()) {
  parts_->commons.limits = limits;
  try {
    parts_->listen(host, port);
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on port {} of {}: {}", port, host, error.code().message());
  }
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const {
  return parts_->endpoint.port();
}

std::string HttpServer::url() const {
  const asio::ip::address address = parts_->endpoint.address();
  const std::string host = address.is_v6() ? "[" + address.to_string() + "]" : address.to_string();
  return fmt::format("http://{}:{}", host, port());
}

bool HttpServer::is_on_loopback() const {
  return parts_->endpoint.address().is_loopback();
}

void HttpServer::run(HttpHandler& handler) {
  parts_->commons.handler = &handler;
  parts_->signals.async_wait([this](ErrorCode, int) { stop(); });
  parts_->accept();
  parts_->loop.run();
}

void HttpServer::flush() {
  parts_->acceptor.close();
  parts_->loop.restart();
  parts_->loop.run_for(kLastSends);
}

void HttpServer::stop() {
  parts_->loop.stop();
}

void HttpServer::post(Task task) {
  asio::post(parts_->loop, std::move(task));
}

void HttpServer::offload(std::function<Task()> work) {
  asio::post(parts_->workers,
             [&loop = parts_->loop, work = std::move(work)] { asio::post(loop, work()); });
}

}  // namespace moerun::server
