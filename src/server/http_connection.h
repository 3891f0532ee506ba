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
#include <cctype>
#include <deque>
#include <new>
#include <set>
#include <utility>

#include "server/http_body.h"

namespace moerun::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;

// Naming the executor spares compiling a type-erased one.
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<asio::ip::tcp, Executor>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;
using ErrorCode = boost::system::error_code;

class Connection;

// What the connections of a server share.
struct HttpCommons {
  explicit HttpCommons(const HttpLimits& given) : limits(given), budget(given.memory_bytes) {}

  HttpLimits limits;
  MemoryBudget budget;
  HttpHandler* handler = nullptr;
  std::set<Connection*> connections;
  int open_requests = 0;     // From the end of the header until the answer is sent.
  bool is_draining = false;  // The loop stops once none is open,
  bool is_flushing = false;  // unless it has stopped before.
};

// A read is pending even during an answer, since that is how a client's leaving shows.
class Connection : public HttpExchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, HttpCommons& commons)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor(), Clock::time_point::max()),
        commons_(commons),
        limits_(commons.limits),
        memory_(commons.budget) {}

  void start() {
    commons_.connections.insert(this);
    socket_.set_option(asio::ip::tcp::no_delay(true), ignored_);
    await_request();
  }

  void respond(HttpResponse response) override {
    std::string body = std::move(response.body);
    const std::string length =
        response.status == 204 ? "" : header_line("Content-Length", body.size());
    send_head(std::move(response), length);
    if (!wants_head_only_) {
      queue(std::move(body));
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

  void write(std::string bytes) override {
    if (bytes.empty()) {
      return;
    }
    const bool is_behind = unsent_bytes_ > kSmallPiece;
    if (is_behind && !memory_.try_resize(held_bytes() + bytes.capacity(), Claim::answer)) {
      close();
      return;
    }
    queue(takes_chunks_ ? fmt::format("{:x}\r\n", bytes.size()) : "");
    queue(std::move(bytes));
    queue(takes_chunks_ ? "\r\n" : "");
    flush();
  }

  void end_stream() override {
    queue(takes_chunks_ ? "0\r\n\r\n" : "");
    end_answer();
  }

  [[nodiscard]] bool gone() const override { return phase_ == Phase::closed; }

  void watch(std::function<void()> on_gone, std::function<void()> on_silence) override {
    on_gone_ = std::move(on_gone);
    on_silence_ = std::move(on_silence);
  }

  // Since when the server has waited for this client, which a trickle of a header does not renew.
  // Never, if the client waits for the server.
  [[nodiscard]] Clock::time_point quiet_since() const {
    return is_answering(phase_) ? Clock::time_point::max() : heard_;
  }

  void close() {
    if (gone()) {
      return;
    }
    close_request(/*is_answered=*/false);
    enter(Phase::closed);
    commons_.connections.erase(this);
    socket_.close(ignored_);
    timer_.cancel();
    asio::post(socket_.get_executor(), [this, self = shared_from_this()] {
      if (const std::function<void()> on_gone = std::exchange(on_gone_, {})) {
        on_gone();
      }
    });
  }

 private:
  enum class Phase { idle, header, body, handling, streaming, answered, lingering, closed };

  // Output is gathered into pieces of up to this size. A larger one is sent as it is.
  static constexpr std::size_t kSmallPiece = 64 << 10;

  // A header of this size is read even if the budget is spent, so that /health answers.
  static constexpr std::size_t kSmallHeader = 2 << 10;

  static bool is_answering(Phase phase) {
    return phase >= Phase::handling && phase <= Phase::answered;
  }

  void enter(Phase phase) {
    if (gone()) {
      return;
    }
    const auto count = [](Phase one) { return one == Phase::body || is_answering(one) ? 1 : 0; };
    commons_.open_requests += count(phase) - count(std::exchange(phase_, phase));
    if (commons_.is_draining && !commons_.is_flushing && commons_.open_requests == 0) {
      socket_.get_executor().context().stop();
    }
  }

  // But for a body, which has its own reservation. The parser and the request each have a header.
  [[nodiscard]] std::size_t held_bytes() const {
    return input_.size() + 2 * header_bytes_ + unsent_bytes_;
  }

  void await_request() {
    parser_.emplace();
    parser_->header_limit(limits_.header_bytes);
    parser_->body_limit(limits_.body_bytes);
    parser_->get().body().memory = Reservation(commons_.budget);
    request_ = {};
    header_bytes_ = 0;
    heard_ = Clock::now();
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
    // To stop reading would hide a hang-up. The client sends the lost requests again.
    const bool is_working = phase_ == Phase::handling || phase_ == Phase::streaming;
    if (is_working && input_.size() > limits_.header_bytes) {
      keeps_alive_ = false;
      input_.clear();
    }
    if (input_.empty()) {
      input_.shrink_to_fit();
    }
    memory_.resize(held_bytes());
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
      try {
        input_.append(received_.data(), size);
        heard_ = phase_ == Phase::body ? Clock::now() : heard_;
        take_input();
      } catch (const std::bad_alloc&) {
        close();
      }
    } else if (error != asio::error::eof || phase_ != Phase::answered) {
      close();
    }
  }

  // Returns whether the parser can go on with the input that is left.
  bool parse() {
    ErrorCode error;
    const std::size_t used = parser_->put(asio::const_buffer(input_.data(), input_.size()), error);
    input_.erase(0, used);
    if (phase_ == Phase::header) {
      header_bytes_ += used;
      error = error && error != http::error::need_more ? error : check_header().value_or(error);
    }
    if (error == http::error::need_more && input_.size() <= limits_.header_bytes) {
      return false;
    }
    if (error) {
      refuse_for(error);
    } else if (phase_ == Phase::header && parser_->is_header_done()) {
      on_header();
    }
    if (phase_ == Phase::body && parser_->is_done()) {
      enter(Phase::handling);
      deadline_ = Clock::time_point::max();
      commons_.handler->handle(request_, std::move(parser_->get().body()), shared_from_this());
    }
    return true;
  }

  // Of the part that has come.
  std::optional<ErrorCode> check_header() {
    if (std::distance(parser_->get().begin(), parser_->get().end()) > limits_.header_fields) {
      return http::error::header_limit;
    }
    const std::size_t bytes = header_bytes_ + (parser_->is_header_done() ? 0 : input_.size());
    if (bytes > kSmallHeader && !memory_.try_resize(held_bytes())) {
      return http::error::buffer_overflow;
    }
    return std::nullopt;
  }

  void open_request() {
    if (std::exchange(has_request_, true)) {
      return;
    }
    const auto& message = parser_->get();
    request_.method = std::string(message.method_string());
    request_.path = std::string(message.target().substr(0, message.target().find('?')));
    for (const auto& field : message) {
      if (std::ssize(request_.headers) == limits_.header_fields) {
        break;
      }
      std::string name(field.name_string());
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
      request_.headers.try_emplace(name, field.value());
    }
    wants_head_only_ = message.method() == http::verb::head;
    commons_.handler->open(request_);
  }

  void close_request(bool is_answered) {
    if (std::exchange(has_request_, false)) {
      commons_.handler->close(request_, is_answered);
    }
  }

  void on_header() {
    open_request();
    keeps_alive_ = parser_->keep_alive();
    takes_chunks_ = parser_->get().version() >= 11;
    if (std::optional<HttpResponse> answer = commons_.handler->screen(request_)) {
      keeps_alive_ = keeps_alive_ && parser_->is_done();
      respond(std::move(*answer));
      return;
    }
    enter(Phase::body);
    expire_in(limits_.body);
    if (takes_chunks_ && boost::beast::iequals(request_.header("expect"), "100-continue")) {
      queue("HTTP/1.1 100 Continue\r\n\r\n");
      flush();
    }
  }

  void refuse_for(ErrorCode error) {
    if (error == http::error::body_limit) {
      refuse(413, fmt::format("the request's body is over {} bytes", limits_.body_bytes));
    } else if (error == http::error::header_limit || error == http::error::need_more) {
      refuse(431, fmt::format("the request's header is over {} bytes or {} fields",
                              limits_.header_bytes, limits_.header_fields));
    } else if (error == http::error::buffer_overflow) {
      refuse(429, kBudgetSpent);
    } else {
      refuse(400, "the request is not valid HTTP: " + error.message());
    }
  }

  void refuse(int status, const std::string& why) {
    open_request();
    keeps_alive_ = false;
    respond(commons_.handler->refuse(request_, status, why));
    parser_.emplace();
  }

  static std::string header_line(std::string_view name, const auto& value) {
    return fmt::format("{}: {}\r\n", name, value);
  }

  void send_head(HttpResponse head, std::string_view framing) {
    if (gone()) {
      return;
    }
    commons_.handler->complete(request_, head);
    keeps_alive_ = keeps_alive_ && !commons_.is_draining;
    const std::string reason(http::obsolete_reason(http::int_to_status(head.status)));
    std::string text = fmt::format("HTTP/1.1 {} {}\r\n{}", head.status, reason, framing);
    head.headers["Connection"] = keeps_alive_ ? "keep-alive" : "close";
    if (!head.content_type.empty()) {
      head.headers["Content-Type"] = head.content_type;
    }
    for (const auto& [name, value] : head.headers) {
      text += header_line(name, value);
    }
    queue(text + "\r\n");
  }

  void end_answer() {
    watch({}, {});
    close_request(/*is_answered=*/true);
    enter(Phase::answered);
    await_reader();
    flush();
  }

  void queue(std::string bytes) {
    if (gone()) {
      return;
    }
    if (output_.empty() || output_.back().size() + bytes.size() > kSmallPiece) {
      unsent_bytes_ += output_.emplace_back(std::move(bytes)).capacity();
    } else {
      unsent_bytes_ -= output_.back().capacity();
      unsent_bytes_ += output_.back().append(bytes).capacity();
    }
    memory_.resize(held_bytes());
  }

  // What is written during a send leaves with the next one.
  void flush() {
    if (!sending_ && !gone()) {
      await_reader();
      send_next();
    }
  }

  void await_reader() {
    taken_bytes_ = 0;
    if (phase_ == Phase::streaming || phase_ == Phase::answered) {
      expire_in(limits_.unread);
    }
  }

  void send_next() {
    sending_ = std::move(output_.front());
    output_.pop_front();
    send_from(*sending_, 0);
  }

  void send_from(const std::string& piece, std::size_t offset) {
    socket_.async_write_some(
        asio::const_buffer(piece.data(), piece.size()) + offset,
        [this, self = shared_from_this(), &piece, offset](ErrorCode error, std::size_t size) {
          if (error || gone()) {
            close();
            return;
          }
          taken_bytes_ += size;
          if (taken_bytes_ >= limits_.least_read) {
            await_reader();
          }
          offset + size < piece.size() ? send_from(piece, offset + size) : on_sent();
        });
  }

  void on_sent() {
    unsent_bytes_ -= sending_->capacity();
    sending_.reset();
    memory_.resize(held_bytes());
    if (!output_.empty()) {
      send_next();
    } else if (phase_ == Phase::streaming) {
      expire_in(limits_.silence);
    } else if (phase_ == Phase::answered && keeps_alive_) {
      await_request();
    } else if (phase_ == Phase::answered) {
      // Closing with unread input would reset the connection, and lose the answer.
      socket_.shutdown(Socket::shutdown_send, ignored_);
      enter(Phase::lingering);
      heard_ = Clock::now();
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
    } else if (phase_ == Phase::streaming && !sending_) {
      expire_in(limits_.silence);
      if (const std::function<void()> on_silence = on_silence_) {
        on_silence();
      }
    } else {
      close();
    }
  }

  Socket socket_;
  Timer timer_;
  HttpCommons& commons_;
  const HttpLimits& limits_;
  Reservation memory_;
  Phase phase_ = Phase::idle;
  Clock::time_point heard_;
  Clock::time_point deadline_;
  ErrorCode ignored_;

  std::array<char, 16 << 10> received_{};
  std::string input_;  // Received, and not yet parsed.
  bool is_reading_ = false;
  std::optional<http::request_parser<BudgetedBody>> parser_;
  HttpRequest request_;
  bool has_request_ = false;  // That the handler has opened, and not closed.
  std::size_t header_bytes_ = 0;

  bool keeps_alive_ = false;
  bool takes_chunks_ = false;
  bool wants_head_only_ = false;
  std::deque<std::string> output_;  // Waits for `sending_`.
  std::optional<std::string> sending_;
  std::size_t unsent_bytes_ = 0;  // The capacity of both.
  std::size_t taken_bytes_ = 0;   // By the reader, since its deadline was set.
  std::function<void()> on_gone_;
  std::function<void()> on_silence_;
};

}  // namespace moerun::server
