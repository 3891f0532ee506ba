// Holds each fast backend against the reference, through the public interface alone.
#pragma once

#include <gtest/gtest.h>

#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/device.h"
#include "conformance/weights.h"

namespace moerun::conformance {

constexpr Format kBf16 = Format::floats(FloatType::bf16);
constexpr Format kQ4 = Format::affine(4);
constexpr Format kQ8 = Format::affine(8);

// One layer whose two blocks add nothing, for a test to replace one of. Logit r then shows element
// r % hidden_size of that block's output: the embedding is tiny beside it, the head only selects,
// and the final norm's epsilon is so large that it keeps a wrong magnitude wrong.
ModelDescription silent_model(int hidden_size, int vocab_size);

inline Branch& mixer_branch(ModelDescription& model, int layer = 0) {
  return model.blocks.at(2 * layer).branches.front();
}

inline Branch& feed_forward_branch(ModelDescription& model, int layer = 0) {
  return model.blocks.at(2 * layer + 1).branches.front();
}

void append_blocks(ModelDescription& model, const ModelDescription& other);

// Gains from 0.75 to 1.25, and an epsilon that even the tiny embedding outweighs.
Norm random_norm(int size, std::uint64_t seed);

// Makes a LayerNorm of it.
void add_bias(Norm& norm, std::uint64_t seed);

std::vector<TokenId> random_tokens(int count, int vocab_size, std::uint64_t seed);

// The numbers from 0 up: token ids, or a page table.
std::vector<int> first_numbers(int count);

// Runs one step and waits for it.
StepResult run_step(Backend& backend, Step step);

// The logits of a sequence that runs in slot 0 as one step.
std::vector<float> logits_of(Backend& backend, std::span<const TokenId> tokens);

// Room for that.
Capacity capacity_for(int tokens);

// The positions from `first` up to `end`, whose logits are not asked for.
struct Unseen {
  int first = 0;
  int end = 0;

  [[nodiscard]] StepOutput output_at(int position) const {
    return position >= first && position < end ? StepOutput::none : StepOutput::logits;
  }
};

// The reference's logits for a sequence. They are computed for the first target that asks, so
// `label` must tell a test's calls apart.
const std::vector<float>& reference_logits(const std::string& label, const ModelDescription& model,
                                           std::span<const TokenId> tokens, Unseen unseen = {});

// The length of the difference, over that of `expected`.
double relative_error(std::span<const float> got, std::span<const float> expected);

// Each row of `width` values must be within `limit` of the expected one, relative to its length,
// and no single value may be further off than noise of that size explains.
::testing::AssertionResult rows_agree(std::span<const float> got, std::span<const float> expected,
                                      int width, double limit);

struct Target {
  const char* device;
  Tier tier;
};

// As in "cuda_sm90", which ends the names of the target's tests.
std::ostream& operator<<(std::ostream& out, const Target& target);

// A product that the logits depend on, and how much the block magnifies its error.
struct Product {
  Format format;
  double gain = 1;
};

// Skips a target that this machine lacks.
class Conformance : public ::testing::TestWithParam<Target> {
 public:
  void SetUp() override;

  [[nodiscard]] bool on_gpu() const { return is_gpu(device_.kind); }

  [[nodiscard]] std::int64_t free_bytes() const { return device_.free_bytes; }

  // The target's defaults, under the overrides.
  [[nodiscard]] KernelPolicy policy(KernelOverrides overrides = {}) const;

  [[nodiscard]] std::unique_ptr<Backend> load(const ModelDescription& model,
                                              const Capacity& capacity, int threads = 0) const;

  // Twice the relative error that the target's rounding is expected to cause, in these products,
  // the selecting head, and this many further roundings to 16 bits.
  [[nodiscard]] double error_limit(const std::vector<Product>& products,
                                   double roundings = 0) const;

 private:
  Device device_;
};

}  // namespace moerun::conformance
