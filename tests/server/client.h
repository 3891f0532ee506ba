// A plain client of a server on the loopback interface.
#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <string_view>

namespace moerun::server {

constexpr std::chrono::seconds kPatience(20);

class Client {
 public:
  explicit Client(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  void send(std::string_view bytes) const {
    EXPECT_EQ(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  [[nodiscard]] bool hears_within(std::chrono::milliseconds time) const {
    pollfd wanted{socket_, POLLIN, 0};
    return poll(&wanted, 1, static_cast<int>(time.count())) == 1;
  }

  // Empty once the server has closed.
  [[nodiscard]] std::string read_some(std::size_t most) const {
    if (!hears_within(kPatience)) {
      ADD_FAILURE() << "the server fell silent";
      return "";
    }
    std::string bytes(most, '\0');
    bytes.resize(std::max<ssize_t>(recv(socket_, bytes.data(), most, 0), 0));
    return bytes;
  }

  // What arrives until it has the text, or without one until the server closes.
  [[nodiscard]] std::string read(std::string_view until = "") const {
    std::string bytes;
    for (std::size_t searched = 0; until.empty() || bytes.find(until, searched) == bytes.npos;) {
      searched = bytes.size() - std::min(bytes.size(), until.size());
      const std::string more = read_some(64 << 10);
      if (more.empty()) {
        break;
      }
      bytes += more;
    }
    return bytes;
  }

 private:
  int socket_;
};

inline std::string post(const std::string& path, const std::string& body) {
  return "POST " + path + " HTTP/1.1\r\nContent-Length: " + std::to_string(body.size()) +
         "\r\n\r\n" + body;
}

}  // namespace moerun::server
