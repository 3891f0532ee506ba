// The HTTP layer's limits and time-outs, with far smaller ones than the server has.
#include "server/http.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "client.h"

namespace moerun::server {
namespace {

using namespace std::chrono_literals;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr auto kSoon = 50ms;

class Http : public testing::Test, public HttpHandler {
 protected:
  int start() {
    server_.emplace("127.0.0.1", 0, limits);
    loop_ = std::thread([this] { server_->run(*this); });
    return server_->port();
  }

  void TearDown() override {
    server_->stop();
    loop_.join();
    held_.reset();
  }

  bool sees_client_go() { return gone_.get_future().wait_for(kPatience) == kReady; }
  bool holds_request() { return holds_.get_future().wait_for(kPatience) == kReady; }

  HttpLimits limits;

 private:
  static constexpr auto kReady = std::future_status::ready;

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    return request.path == "/denied" ? std::optional(HttpResponse{.status = 401}) : std::nullopt;
  }

  void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) override {
    if (request.path == "/echo") {
      exchange->respond({.body = "<" + request.body + ">"});
      return;
    }
    held_ = std::move(exchange);
    held_->watch([this] { gone_.set_value(); }, [this] { ping(); });
    if (request.path != "/hold") {
      held_->begin_stream("text/plain");
    }
    for (int piece = 0; request.path == "/flood" && piece < 32; ++piece) {
      held_->write(std::string(1 << 20, 'x'));
    }
    holds_.set_value();
  }

  void ping() {
    held_->write("ping");
    if (++pings_ == 2) {
      held_->end_stream();
    }
  }

  HttpResponse refuse(const HttpRequest&, int status, const std::string& why) override {
    return {.status = status, .body = why};
  }

  void complete(HttpResponse&) override {}

  std::optional<HttpServer> server_;
  std::thread loop_;
  std::shared_ptr<HttpExchange> held_;
  std::promise<void> holds_;
  std::promise<void> gone_;
  int pings_ = 0;
};

TEST_F(Http, AnswersPipelinedRequestsInOrder) {
  const Client client(start());
  client.send(post("/echo?query", "one") + "\r\n" + post("/echo", "two"));
  EXPECT_THAT(client.read("<two>"), HasSubstr("<one>HTTP/1.1 200 OK"));
}

TEST_F(Http, ReadsChunksThatArriveByteByByte) {
  const Client client(start());
  for (const char byte : std::string("POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
                                     "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")) {
    client.send({&byte, 1});
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_THAT(client.read(">"), EndsWith("<abc>"));
}

TEST_F(Http, InvitesOnlyABodyThatItWillRead) {
  const int port = start();
  const std::string rest = " HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
  const Client welcome(port);
  welcome.send("POST /echo" + rest);
  EXPECT_EQ(welcome.read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  welcome.send("hi");
  EXPECT_THAT(welcome.read(">"), EndsWith("<hi>"));
  const Client denied(port);
  denied.send("POST /denied" + rest);
  EXPECT_THAT(denied.read(), StartsWith("HTTP/1.1 401"));
}

TEST_F(Http, SendsNoBodyForHead) {
  const Client client(start());
  client.send("HEAD /echo HTTP/1.1\r\nConnection: close\r\n\r\n");
  EXPECT_THAT(client.read(), AllOf(HasSubstr("Content-Length: 2\r\n"), EndsWith("\r\n\r\n")));
}

TEST_F(Http, RefusesWhatBreaksTheProtocolOrALimit) {
  limits.body_bytes = 100;
  const int port = start();
  const std::string chunked = "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\x16\x03\x01 hello\r\n\r\n", "400"},
      {"POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
      {chunked + "zz\r\n", "400"},
      {"POST /echo HTTP/1.1\r\nContent-Length: 101\r\n\r\n", "413"},
      {post("/echo", std::string(8 << 20, 'x')), "413"},
      {chunked + "65\r\n", "413"},
      {"GET /echo HTTP/1.1\r\nX: " + std::string(100'000, 'x'), "431"},
      {chunked + "1;" + std::string(100'000, 'x'), "431"}};
  for (const auto& [request, status] : cases) {
    const Client client(port);
    client.send(request);
    EXPECT_THAT(client.read(), StartsWith("HTTP/1.1 " + status)) << request.substr(0, 80);
  }
}

TEST_F(Http, BoundsTheBodiesThatItHoldsAtOnce) {
  limits.all_body_bytes = 150;
  const int port = start();
  const std::string body(100, 'x');
  std::optional<Client> holder(port);
  holder->send(post("/hold", body));
  ASSERT_TRUE(holds_request());
  const Client refused(port);
  refused.send(post("/echo", body));
  EXPECT_THAT(refused.read(), StartsWith("HTTP/1.1 429"));
  holder.reset();
  ASSERT_TRUE(sees_client_go());
  const Client later(port);
  later.send(post("/echo", body) + post("/echo", body + "!"));
  EXPECT_THAT(later.read("!>"), EndsWith("!>"));
}

TEST_F(Http, TimesOutARequestThatStalls) {
  limits.header = limits.body = kSoon;
  const int port = start();
  for (const char* part : {"POST /ec", "POST /echo HTTP/1.1\r\nContent-Length: 5\r\n\r\nab"}) {
    const Client client(port);
    client.send(part);
    EXPECT_THAT(client.read(), StartsWith("HTTP/1.1 408"));
  }
}

TEST_F(Http, ClosesAnIdleConnection) {
  limits.idle = kSoon;
  EXPECT_EQ(Client(start()).read(), "");
}

TEST_F(Http, CallsForPingsInASilentStream) {
  limits.silence = kSoon;
  const Client client(start());
  client.send(post("/stream", "") + post("/echo", "next"));
  EXPECT_THAT(client.read("<next>"), HasSubstr("4\r\nping\r\n4\r\nping\r\n0\r\n\r\nHTTP/1.1 200"));
}

TEST_F(Http, StreamsWithoutChunksToAnOldClient) {
  limits.silence = kSoon;
  const Client client(start());
  client.send("GET /stream HTTP/1.0\r\n\r\n");
  EXPECT_THAT(client.read(), AllOf(Not(HasSubstr("chunked")), EndsWith("\r\n\r\npingping")));
}

TEST_F(Http, DropsAReaderThatTakesNothing) {
  limits.unread = kSoon;
  limits.unsent_bytes = 1 << 30;
  const Client client(start());
  client.send(post("/flood", ""));
  EXPECT_TRUE(sees_client_go());
}

TEST_F(Http, DropsAReaderThatFallsFarBehind) {
  limits.unread = 1h;
  const Client client(start());
  client.send(post("/flood", ""));
  EXPECT_TRUE(sees_client_go());
}

TEST_F(Http, LetsConnectionsBeyondTheLimitWait) {
  limits.connections = 1;
  const int port = start();
  std::optional<Client> first(port);
  const Client second(port);
  second.send(post("/echo", "late"));
  EXPECT_FALSE(second.hears_within(200ms));
  first.reset();
  EXPECT_THAT(second.read(">"), EndsWith("<late>"));
}

}  // namespace
}  // namespace moerun::server
