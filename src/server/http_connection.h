// One client's connection. Asio and Beast are slow to compile, so http.cpp alone includes this.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <utility>

#include "server/http.h"

namespace moerun::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;

// Naming the executor spares compiling a type-erased one.
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<asio::ip::tcp, Executor>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;
using ErrorCode = boost::system::error_code;

// What the connections of a server share.
struct HttpCommons {
  HttpLimits limits;
  HttpHandler* handler = nullptr;
  int connections = 0;
  std::size_t body_bytes = 0;
};

// A read is pending even during an answer, since that is how a client's leaving shows.
class Connection : public HttpExchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, HttpCommons& commons)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor(), Clock::time_point::max()),
        commons_(commons),
        limits_(commons.limits) {}

  void start() {
    ++commons_.connections;
    socket_.set_option(asio::ip::tcp::no_delay(true), ignored_);
    await_request();
  }

  void respond(const HttpResponse& response) override {
    send_head({response.status, response.content_type, "", response.headers},
              response.status == 204 ? "" : header_line("Content-Length", response.body.size()));
    if (!wants_head_only_) {
      output_ += response.body;
    }
    end_answer();
  }

  void begin_stream(const std::string& content_type) override {
    keeps_alive_ = keeps_alive_ && takes_chunks_;
    send_head({200, content_type, "", {{"X-Accel-Buffering", "no"}}},
              takes_chunks_ ? header_line("Transfer-Encoding", "chunked") : "");
    enter(Phase::streaming);
    flush();
  }

  void write(std::string_view bytes) override {
    if (output_.size() > limits_.unsent_bytes) {
      close();
    } else if (!bytes.empty()) {
      output_ += takes_chunks_ ? fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes) : bytes;
      flush();
    }
  }

  void end_stream() override {
    output_ += takes_chunks_ ? "0\r\n\r\n" : "";
    end_answer();
  }

  [[nodiscard]] bool gone() const override { return phase_ == Phase::closed; }

  void watch(std::function<void()> on_gone, std::function<void()> on_silence) override {
    on_gone_ = std::move(on_gone);
    on_silence_ = std::move(on_silence);
  }

 private:
  enum class Phase { idle, header, body, handling, streaming, answered, lingering, closed };

  void enter(Phase phase) { phase_ = gone() ? phase_ : phase; }

  void await_request() {
    parser_.emplace();
    parser_->header_limit(limits_.header_bytes);
    parser_->body_limit(limits_.body_bytes);
    request_ = {};
    wants_head_only_ = false;
    enter(Phase::idle);
    expire_in(limits_.idle);
    take_input();
  }

  void take_input() {
    if (phase_ == Phase::idle) {
      input_.erase(0, input_.find_first_not_of("\r\n"));
      if (!input_.empty()) {
        enter(Phase::header);
        expire_in(limits_.header);
      }
    }
    while ((phase_ == Phase::header || phase_ == Phase::body) && !input_.empty() && parse()) {
    }
    if (phase_ == Phase::lingering) {
      input_.clear();
    }
    read();
  }

  void read() {
    if (is_reading_ || gone() || input_.size() > limits_.header_bytes) {
      return;
    }
    is_reading_ = true;
    socket_.async_read_some(asio::buffer(received_),
                            [this, self = shared_from_this()](ErrorCode error, std::size_t size) {
                              on_read(error, size);
                            });
  }

  void on_read(ErrorCode error, std::size_t size) {
    is_reading_ = false;
    if (!error) {
      input_.append(received_.data(), size);
      take_input();
    } else if (error != asio::error::eof || phase_ != Phase::answered) {
      close();
    }
  }

  // Returns whether the parser can go on with the input that is left.
  bool parse() {
    ErrorCode error;
    const std::size_t used = parser_->put(asio::const_buffer(input_.data(), input_.size()), error);
    input_.erase(0, used);
    if (phase_ == Phase::body) {
      body_bytes_ += used;
      commons_.body_bytes += used;
    }
    if (error == http::error::need_more && input_.size() <= limits_.header_bytes) {
      return false;
    }
    if (error) {
      refuse_for(error);
    } else if (phase_ == Phase::body && commons_.body_bytes > limits_.all_body_bytes) {
      refuse(429, "the server holds too many large requests: try again later");
    } else if (phase_ == Phase::header && parser_->is_header_done()) {
      on_header();
    }
    if (phase_ == Phase::body && parser_->is_done()) {
      request_.body = std::move(parser_->get().body());
      enter(Phase::handling);
      deadline_ = Clock::time_point::max();
      commons_.handler->handle(std::move(request_), shared_from_this());
    }
    return true;
  }

  void copy_header() {
    const auto& message = parser_->get();
    request_.method = std::string(message.method_string());
    request_.path = std::string(message.target().substr(0, message.target().find('?')));
    for (const auto& field : message) {
      std::string name(field.name_string());
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
      request_.headers.try_emplace(name, field.value());
    }
    wants_head_only_ = message.method() == http::verb::head;
  }

  void on_header() {
    copy_header();
    keeps_alive_ = parser_->keep_alive();
    takes_chunks_ = parser_->get().version() >= 11;
    if (const std::optional<HttpResponse> answer = commons_.handler->screen(request_)) {
      keeps_alive_ = keeps_alive_ && parser_->is_done();
      respond(*answer);
      return;
    }
    enter(Phase::body);
    expire_in(limits_.body);
    if (takes_chunks_ && boost::beast::iequals(request_.header("expect"), "100-continue")) {
      output_ += "HTTP/1.1 100 Continue\r\n\r\n";
      flush();
    }
  }

  void refuse_for(ErrorCode error) {
    if (error == http::error::body_limit) {
      refuse(413, fmt::format("the request's body is over {} bytes", limits_.body_bytes));
    } else if (error == http::error::header_limit || error == http::error::need_more) {
      refuse(431, fmt::format("the request's header is over {} bytes", limits_.header_bytes));
    } else {
      refuse(400, "the request is not valid HTTP: " + error.message());
    }
  }

  void refuse(int status, const std::string& why) {
    copy_header();
    keeps_alive_ = false;
    respond(commons_.handler->refuse(request_, status, why));
  }

  static std::string header_line(std::string_view name, const auto& value) {
    return fmt::format("{}: {}\r\n", name, value);
  }

  void send_head(HttpResponse head, std::string_view framing) {
    commons_.handler->complete(head);
    const std::string reason(http::obsolete_reason(http::int_to_status(head.status)));
    output_ += fmt::format("HTTP/1.1 {} {}\r\n{}", head.status, reason, framing);
    head.headers["Connection"] = keeps_alive_ ? "keep-alive" : "close";
    if (!head.content_type.empty()) {
      head.headers["Content-Type"] = head.content_type;
    }
    for (const auto& [name, value] : head.headers) {
      output_ += header_line(name, value);
    }
    output_ += "\r\n";
  }

  void end_answer() {
    watch({}, {});
    release_body();
    enter(Phase::answered);
    flush();
  }

  void release_body() { commons_.body_bytes -= std::exchange(body_bytes_, 0); }

  // What is written during a send leaves with the next one.
  void flush() {
    if (sending_.empty() && !gone()) {
      sending_ = std::exchange(output_, {});
      send_from(0);
    }
  }

  void send_from(std::size_t offset) {
    if (phase_ == Phase::streaming || phase_ == Phase::answered) {
      expire_in(limits_.unread);
    }
    socket_.async_write_some(
        asio::const_buffer(sending_.data(), sending_.size()) + offset,
        [this, self = shared_from_this(), offset](ErrorCode error, std::size_t size) {
          if (error || gone()) {
            close();
          } else if (offset + size < sending_.size()) {
            send_from(offset + size);
          } else {
            on_sent();
          }
        });
  }

  void on_sent() {
    std::string().swap(sending_);
    if (!output_.empty()) {
      flush();
    } else if (phase_ == Phase::streaming) {
      expire_in(limits_.silence);
    } else if (phase_ == Phase::answered && keeps_alive_) {
      await_request();
    } else if (phase_ == Phase::answered) {
      // Closing with unread input would reset the connection, and lose the answer.
      socket_.shutdown(Socket::shutdown_send, ignored_);
      enter(Phase::lingering);
      expire_in(limits_.linger);
      take_input();
    }
  }

  // Every token moves the deadline, so the timer is set again only if it would be late.
  void expire_in(HttpLimits::Duration duration) {
    deadline_ = Clock::now() + duration;
    if (deadline_ < timer_.expiry()) {
      set_timer();
    }
  }

  void set_timer() {
    timer_.expires_at(deadline_);
    timer_.async_wait([this, self = shared_from_this()](ErrorCode error) {
      if (error || gone()) {
        return;
      }
      if (Clock::now() >= deadline_) {
        on_deadline();
      }
      if (!gone()) {
        set_timer();
      }
    });
  }

  void on_deadline() {
    if (phase_ == Phase::header || phase_ == Phase::body) {
      refuse(408, "the request took too long to arrive");
    } else if (phase_ == Phase::streaming && sending_.empty()) {
      expire_in(limits_.silence);
      if (const std::function<void()> on_silence = on_silence_) {
        on_silence();
      }
    } else {
      close();
    }
  }

  void close() {
    if (gone()) {
      return;
    }
    enter(Phase::closed);
    --commons_.connections;
    release_body();
    socket_.close(ignored_);
    timer_.cancel();
    asio::post(socket_.get_executor(), [this, self = shared_from_this()] {
      if (const std::function<void()> on_gone = std::exchange(on_gone_, {})) {
        on_gone();
      }
    });
  }

  Socket socket_;
  Timer timer_;
  HttpCommons& commons_;
  const HttpLimits& limits_;
  Phase phase_ = Phase::idle;
  Clock::time_point deadline_;
  ErrorCode ignored_;

  std::array<char, 16 << 10> received_{};
  std::string input_;  // Received, and not yet parsed.
  bool is_reading_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  std::size_t body_bytes_ = 0;

  bool keeps_alive_ = false;
  bool takes_chunks_ = false;
  bool wants_head_only_ = false;
  std::string output_;  // Waits for `sending_`.
  std::string sending_;
  std::function<void()> on_gone_;
  std::function<void()> on_silence_;
};

}  // namespace moerun::server
