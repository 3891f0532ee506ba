// What a user may choose, through any front end.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "base/error.h"
#include "checkpoint/format.h"

namespace moerun {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSequences = 4096;

// The fault is in what the caller passed, and not in the checkpoint or the machine.
class BadArgument : public Error {
 public:
  using Error::Error;
};

// Calls `work`, whose every Error is the caller's fault.
template <class Work>
auto blaming_caller(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw BadArgument(error.what());
  }
}

struct ModelOptions {
  std::string model;  // A folder or a hub id; empty if synthetic.
  std::optional<std::string> synthetic;
  int layers = 0;
  std::optional<Format> quantize;
  std::string device = "auto";
  int threads = 0;
  std::optional<int> context;
};

// What the user set, over the defaults.
struct SamplingOptions {
  std::map<int, float> parameters;  // By index in kSamplingParameters.
  std::optional<int> top_k;
  std::optional<std::uint64_t> seed;

  [[nodiscard]] SamplingRule applied_to(SamplingRule rule) const;
};

struct ReplyOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;
  std::vector<std::string> stops;
};

struct ConversationOptions : ReplyOptions {
  std::optional<std::string> system;
  std::optional<bool> think;
};

// Each throws a BadArgument that names the option at fault.
void check_options(const ModelOptions& options, int parallel);
void check_options(const ReplyOptions& options);

}  // namespace moerun
