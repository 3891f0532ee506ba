// Weights and inputs at the ends of their ranges, which random ones never reach together.
#include <cmath>

#include "conformance/harness.h"

namespace moerun::conformance {
namespace {

constexpr int kSize = 256;

bool has_e4m3_codes(const Format& format) {
  return format.encoding == Encoding::fp8 || format.encoding == Encoding::mxfp8;
}

// A head of every repeated byte, whose inputs are all 1 for an even token and all -1 for an odd
// one.
ModelDescription model_of(const Format& format) {
  ModelDescription model = silent_model(kSize, kSize);
  std::vector<float> embedding(kSize * kSize);
  for (int index = 0; index < kSize * kSize; ++index) {
    embedding[index] = index / kSize % 2 == 0 ? 1 : -1;
  }
  model.embedding = embedding_table(embedding, kSize);
  model.head.weight = matrix_of_repeated_codes({1, kSize, kSize}, format);
  return model;
}

// Some tiers of the CPU add products in 16 bits. These inputs round to int8 without error, so the
// limit is for sums of floats.
TEST_P(Conformance, IntegerSumsDoNotOverflow) {
  if (on_gpu()) {
    GTEST_SKIP() << "a GPU adds floats";
  }
  for (const Format& format : all_formats()) {
    if (format.encoding == Encoding::floats || has_e4m3_codes(format)) {
      continue;
    }
    const ModelDescription model = model_of(format);
    const auto backend = load(model, capacity_for(3));
    for (const int count : {1, 2, 3}) {
      const std::string label = describe(format) + ", " + std::to_string(count) + " tokens";
      const std::vector<TokenId> tokens = first_numbers(count);
      EXPECT_TRUE(rows_agree(logits_of(*backend, tokens), reference_logits(label, model, tokens),
                             kSize, error_limit({})))
          << label;
    }
  }
}

TEST_P(Conformance, CodesThatAreNotNumbersReachTheLogits) {
  if (on_gpu()) {
    GTEST_SKIP() << "tests how the CPU packs them";
  }
  for (const Format& format : {Format::fp8(), Format::mxfp8()}) {
    for (const int count : {1, 20}) {
      const std::vector<float> logits =
          logits_of(*load(model_of(format), capacity_for(count)), first_numbers(count));
      for (int row = 0; row < kSize; ++row) {
        EXPECT_EQ(std::isfinite(logits[row]), row % 128 != 127) << describe(format) << ' ' << row;
      }
    }
  }
}

}  // namespace
}  // namespace moerun::conformance
