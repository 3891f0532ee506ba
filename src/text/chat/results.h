#pragma once

#include "text/chat/conventions.h"
#include "text/chat/messages.h"

namespace moerun::chat {

// Templates pair results with calls by their places. So this puts each message's results right
// after it, in the order of its calls. A result that answers no open call stays where it is.
Messages pair_results(Messages messages, const Conventions& conventions);

}  // namespace moerun::chat
