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
    body_ = {};
  }

  bool sees_client_go() { return gone_.get_future().wait_for(kPatience) == kReady; }
  bool holds_request() { return holds_.get_future().wait_for(kPatience) == kReady; }

  [[nodiscard]] std::size_t used_bytes() const { return server_->budget().used(); }

  HttpLimits limits;

 private:
  static constexpr auto kReady = std::future_status::ready;

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    return request.path == "/denied" ? std::optional(HttpResponse{.status = 401}) : std::nullopt;
  }

  void handle(const HttpRequest& request, HttpBody body,
              std::shared_ptr<HttpExchange> exchange) override {
    if (request.path == "/echo") {
      exchange->respond({.body = "<" + body.bytes + ">"});
      return;
    }
    held_ = std::move(exchange);
    body_ = std::move(body);
    const auto on_gone = [this] {
      body_ = {};
      gone_.set_value();
    };
    held_->watch(on_gone, [this] { ping(); });
    if (request.path != "/hold") {
      held_->begin_stream("text/plain");
    }
    for (int piece = 0; request.path == "/flood" && piece < 32; ++piece) {
      held_->write(std::string(1 << 20, 'x'));
    }
    if (request.path == "/flood") {
      held_->write("end");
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

  void open(HttpRequest&) override {}
  void close(const HttpRequest&, bool) override {}
  void complete(const HttpRequest&, HttpResponse&) override {}

  std::optional<HttpServer> server_;
  std::thread loop_;
  std::shared_ptr<HttpExchange> held_;
  HttpBody body_;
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
  std::string many_fields;
  for (int count = 0; count <= limits.header_fields; ++count) {
    many_fields += "a:\r\n";
  }
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\x16\x03\x01 hello\r\n\r\n", "400"},
      {"POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
      {chunked + "zz\r\n", "400"},
      {"POST /echo HTTP/1.1\r\nContent-Length: 101\r\n\r\n", "413"},
      {post("/echo", std::string(8 << 20, 'x')), "413"},
      {chunked + "65\r\n", "413"},
      {"GET /echo HTTP/1.1\r\nX: " + std::string(100'000, 'x'), "431"},
      {"GET /echo HTTP/1.1\r\n" + many_fields + "\r\n", "431"},
      {chunked + "1;" + std::string(100'000, 'x'), "431"}};
  for (const auto& [request, status] : cases) {
    const Client client(port);
    client.send(request);
    EXPECT_THAT(client.read(), StartsWith("HTTP/1.1 " + status)) << request.substr(0, 80);
  }
}

TEST_F(Http, BoundsTheBodiesThatItHoldsAtOnce) {
  limits.memory_bytes = 1500;
  const int port = start();
  const std::string body(1000, 'x');
  std::optional<Client> holder(port);
  holder->send(post("/hold", body));
  ASSERT_TRUE(holds_request());
  const Client refused(port);
  refused.send(post("/echo", body));
  EXPECT_THAT(refused.read(), StartsWith("HTTP/1.1 429"));
  holder.reset();
  ASSERT_TRUE(sees_client_go());
  const Client later(port);
  later.send(post("/echo", body + "!"));
  EXPECT_THAT(later.read("!>"), EndsWith("!>"));
}

TEST_F(Http, ReservesNothingForBytesThatHaveNotCome) {
  const Client client(start());
  client.send("POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 30000000\r\n\r\nx");
  EXPECT_THAT(client.read("\r\n\r\n"), StartsWith("HTTP/1.1 100"));
  EXPECT_LT(used_bytes(), 1000U);
}

TEST_F(Http, SeesAHangUpBehindPipelinedInput) {
  std::optional<Client> client(start());
  client->send(post("/hold", "") + post("/echo", std::string(8 << 20, 'x')));
  ASSERT_TRUE(holds_request());
  client.reset();
  EXPECT_TRUE(sees_client_go());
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
  const Client client(start());
  client.send(post("/flood", ""));
  EXPECT_TRUE(sees_client_go());
}

TEST_F(Http, DropsAReaderThatOnlyTrickles) {
  limits.unread = 200ms;
  limits.least_read = 1 << 30;
  const Client client(start());
  client.send(post("/flood", ""));
  std::size_t received = 0;
  for (std::string more = "x"; !more.empty(); received += more.size()) {
    more = client.read_some(256 << 10);
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_LT(received, 32U << 20);
}

TEST_F(Http, LetsAReaderFallBehindAsFarAsTheBudgetGoes) {
  const Client client(start());
  client.send(post("/flood", ""));
  EXPECT_GT(client.read("end").size(), 32U << 20);
}

TEST_F(Http, DropsAReaderThatFallsFurtherBehind) {
  limits.unread = 1h;
  limits.memory_bytes = 16 << 20;
  const Client client(start());
  client.send(post("/flood", ""));
  EXPECT_TRUE(sees_client_go());
  EXPECT_LE(used_bytes(), limits.memory_bytes);
}

TEST_F(Http, LetsConnectionsBeyondTheLimitWaitForThoseThatItAnswers) {
  limits.connections = 1;
  limits.quiet = kSoon;
  const int port = start();
  std::optional<Client> first(port);
  first->send(post("/hold", ""));
  ASSERT_TRUE(holds_request());
  const Client second(port);
  second.send(post("/echo", "late"));
  EXPECT_FALSE(second.hears_within(300ms));
  first.reset();
  EXPECT_THAT(second.read(">"), EndsWith("<late>"));
}

TEST_F(Http, ClosesTheOldestSilentConnectionToMakeRoom) {
  limits.connections = 2;
  limits.quiet = kSoon;
  const int port = start();
  const Client oldest(port);
  const Client younger(port);
  const Client late(port);
  late.send(post("/echo", "late"));
  EXPECT_THAT(late.read(">"), EndsWith("<late>"));
  EXPECT_EQ(oldest.read(), "");
  younger.send(post("/echo", "still"));
  EXPECT_THAT(younger.read(">"), EndsWith("<still>"));
}

}  // namespace
}  // namespace moerun::server
