#pragma once

#include "base/files.h"
#include "text/jinja/value.h"

namespace moerun::chat {

// Sets what a template sees of a request, as transformers does. Throws an Error that names the
// field at fault.
void add_request(jinja::Dict& variables, const Json& request);

}  // namespace moerun::chat
