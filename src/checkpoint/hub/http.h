#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/hub/settings.h"

namespace moerun::hub {

using ByteSink = std::function<void(std::string_view)>;

struct Reply {
  long status = 0;                             // 0 if no server answered.
  std::string fault;                           // Why the transfer broke, if it did.
  std::map<std::string, std::string> headers;  // By lower-case name.

  [[nodiscard]] bool accepted() const { return status / 100 == 2; }
};

// A connection through libcurl, which is loaded when the first one is made: linking it would add
// some thirty shared libraries to every start.
class Http {
 public:
  explicit Http(const Settings& settings);

  // Gives `sink` the body of an accepted reply from byte `offset` on. Follows redirects, but keeps
  // the token from every host other than the URL's. What `sink` throws is passed on.
  Reply get(const std::string& url, std::uint64_t offset, const ByteSink& sink);

 private:
  std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace moerun::hub
