#include "server/http.h"

#include <boost/asio/basic_signal_set.hpp>
#include <boost/asio/thread_pool.hpp>
#include <csignal>

#include "base/fail.h"
#include "server/http_connection.h"

namespace moerun::server {
namespace {

using Tcp = asio::ip::tcp;

constexpr auto kLastSends = std::chrono::milliseconds(50);
constexpr auto kAcceptPause = std::chrono::milliseconds(100);

}  // namespace

struct HttpServer::Parts {
  explicit Parts(const HttpLimits& limits) : commons(limits) {}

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
    if (std::ssize(commons.connections) >= commons.limits.connections) {
      acceptor.async_wait(Socket::wait_read, [this](ErrorCode) {
        const bool is_full = std::ssize(commons.connections) >= commons.limits.connections;
        is_full ? make_room() : accept();
      });
      return;
    }
    acceptor.async_accept([this](ErrorCode error, Socket socket) {
      if (error == asio::error::no_descriptors) {
        make_room();
      } else if (error) {
        accept_later();
      } else {
        std::make_shared<Connection>(std::move(socket), commons)->start();
        accept();
      }
    });
  }

  // Closes the connection that has been quiet longest, if that is long enough.
  void make_room() {
    const auto oldest = std::ranges::min_element(commons.connections, {}, &Connection::quiet_since);
    if (oldest != commons.connections.end() &&
        (*oldest)->quiet_since() <= Clock::now() - commons.limits.quiet) {
      (*oldest)->close();
      accept();
    } else {
      accept_later();
    }
  }

  void accept_later() {
    pause.expires_after(kAcceptPause);
    pause.async_wait([this](ErrorCode) { accept(); });
  }

  void await_signal() {
    signals.async_wait([this](ErrorCode, int number) {
      if (number != SIGTERM || commons.is_draining || commons.open_requests == 0) {
        loop.stop();
      }
      if (!std::exchange(commons.is_draining, true)) {
        drain.expires_after(commons.limits.drain);
        drain.async_wait([this](ErrorCode) { loop.stop(); });
        await_signal();
      }
    });
  }

  HttpCommons commons;
  asio::io_context loop{1};
  asio::basic_signal_set<Executor> signals{loop.get_executor(), SIGTERM, SIGINT};
  asio::basic_socket_acceptor<Tcp, Executor> acceptor{loop.get_executor()};
  Tcp::endpoint endpoint;
  Timer pause{loop.get_executor()};
  Timer drain{loop.get_executor()};

  // By Lane. Large requests take much memory to read, and so are read one at a time.
  std::array<asio::thread_pool, 4> workers{asio::thread_pool(3), asio::thread_pool(1),
                                           asio::thread_pool(1), asio::thread_pool(2)};
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : parts_(std::make_unique<Parts>(limits)) {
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

const MemoryBudget& HttpServer::budget() const {
  return parts_->commons.budget;
}

bool HttpServer::is_draining() const {
  return parts_->commons.is_draining;
}

void HttpServer::run(HttpHandler& handler) {
  parts_->commons.handler = &handler;
  parts_->await_signal();
  parts_->accept();
  parts_->loop.run();
}

void HttpServer::flush() {
  parts_->acceptor.close();
  parts_->commons.is_draining = true;
  parts_->commons.is_flushing = true;
  parts_->loop.restart();
  parts_->loop.run_for(kLastSends);
}

void HttpServer::stop() {
  parts_->loop.stop();
}

void HttpServer::post(Task task) {
  asio::post(parts_->loop, std::move(task));
}

void HttpServer::offload(Lane lane, std::function<Task()> work) {
  asio::post(parts_->workers.at(static_cast<int>(lane)),
             [&loop = parts_->loop, work = std::move(work)] { asio::post(loop, work()); });
}

}  // namespace moerun::server
