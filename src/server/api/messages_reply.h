#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/reply.h"

namespace moerun::server {

// Clients drop thinking that is not signed. Thinking that is not to be shown follows this in its
// signature, and so still comes back in the next request.
constexpr std::string_view kSignature = "bW9lcnVu";

std::unique_ptr<Reply> make_messages_reply(bool streams, std::string model, bool shows_thinking);

}  // namespace moerun::server
