// The fields that constrain a reply, in the words of any API.
#pragma once

#include <vector>

#include "server/generation.h"
#include "text/grammar/demand.h"

namespace moerun::server {

// Holds the replies of the generation to them. `tools` are those that its prompt shows.
void constrain(const ApiRequest& request, Generation& generation,
               std::vector<ReplyDemand::Tool> tools = {});

}  // namespace moerun::server
