// A request's body, for Beast. Its own string body would allocate all that a header announces.
#pragma once

#include <algorithm>
#include <boost/asio/buffer.hpp>
#include <boost/beast/http/error.hpp>
#include <boost/beast/http/message.hpp>
#include <boost/optional.hpp>

#include "server/http.h"

namespace moerun::server {

// It grows as bytes come, and reports buffer_overflow if the budget lacks the room.
struct BudgetedBody {
  using value_type = HttpBody;  // NOLINT(readability-identifier-naming)

  class reader {  // NOLINT(readability-identifier-naming)
   public:
    template <class Header>
    reader(Header& /*header*/, HttpBody& body) : body_(body) {}

    void init(const boost::optional<std::uint64_t>& length, boost::system::error_code& error) {
      announced_ = length.value_or(SIZE_MAX);
      error = {};
    }

    std::size_t put(const boost::asio::const_buffer& bytes, boost::system::error_code& error) {
      error = {};
      const std::size_t size = body_.bytes.size() + bytes.size();
      if (size > body_.memory.bytes() && !grow_to(std::min(2 * size, announced_))) {
        error = boost::beast::http::error::buffer_overflow;
        return 0;
      }
      body_.bytes.append(static_cast<const char*>(bytes.data()), bytes.size());
      return bytes.size();
    }

    static void finish(boost::system::error_code& error) { error = {}; }

   private:
    bool grow_to(std::size_t capacity) {
      if (!body_.memory.try_resize(body_.memory.bytes() + capacity)) {
        return false;
      }
      std::string larger;
      larger.reserve(capacity);
      larger.append(body_.bytes).swap(body_.bytes);
      body_.memory.resize(capacity);
      return true;
    }

    HttpBody& body_;
    std::size_t announced_ = 0;
  };
};

}  // namespace moerun::server
