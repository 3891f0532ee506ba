// From the C interface's option structs, of any release, to the runner's.
#pragma once

#include <optional>
#include <string>

#include "api/moerun.h"
#include "runner/options.h"

namespace moerun::api {

// The caller's fields, with defaults for those that its release lacks, and for all if `given` is
// null. Throws a BadArgument if the size is absurd, or a field of a later release is set.
moerun_load_options completed(const moerun_load_options* given);
moerun_generate_options completed(const moerun_generate_options* given, const SamplingRule& rule);

// Fills a caller's struct as far as its size goes.
void write_defaults(moerun_generate_options& options, const SamplingRule& rule);

std::optional<std::string> optional_text(const char* text);
ModelOptions model_options(const char* model, const moerun_load_options& options);
ReplyOptions reply_options(const moerun_generate_options& options);

}  // namespace moerun::api
