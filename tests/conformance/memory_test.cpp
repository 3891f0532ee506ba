// Planning refuses a model that does not fit, but another program may take the memory after that.
#include <gmock/gmock.h>

#include "base/error.h"
#include "conformance/harness.h"

namespace moerun::conformance {
namespace {

TEST_P(Conformance, MemoryThatRunsOutIsReportedAndLeavesTheGpuUsable) {
  if (!on_gpu()) {
    GTEST_SKIP() << "a host hands out its memory as it is touched";
  }
  const ModelDescription model = silent_model(64, 64);
  const std::vector<TokenId> tokens = first_numbers(4);
  const Capacity small = capacity_for(4);
  const std::vector<float> before = logits_of(*load(model, small), tokens);

  constexpr int kLeastPageBytes = kPageTokens * 2 * 64 * bytes_of(FloatType::bf16);  // One head.
  Capacity vast = small;
  vast.pages = static_cast<int>(8 * free_bytes() / kLeastPageBytes);
  EXPECT_THAT([&] { static_cast<void>(load(model, vast)); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("the GPU has no room for")));
  EXPECT_EQ(logits_of(*load(model, small), tokens), before);
}

}  // namespace
}  // namespace moerun::conformance
