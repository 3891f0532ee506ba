#pragma once

#include "text/chat/conventions.h"
#include "text/chat/messages.h"

namespace moerun::chat {

// Rearranges a client's messages into a conversation that the template takes and shows whole.
Messages fit_history(Messages messages, const Conventions& conventions);

}  // namespace moerun::chat
