#pragma once

#include <functional>

#include "backend/gpu/kernels/sampling/sampler.h"
#include "backend/gpu/pass.h"

namespace moerun::gpu {

// What a step asks of the head, beside its lists. All but `logits` is in pinned memory.
struct StepOutputs {
  SamplerPhases phases;
  const MaskWord* masks = nullptr;
  TokenId* sampled = nullptr;
  RowLogprobs* sampled_logprobs = nullptr;  // For all sampled rows, if any asked.
  RowLogprobs* scores = nullptr;
  float* logits = nullptr;
};

// What is left of a step once its logits are computed.
struct Sampling {
  Sampler sampler;
  RowLogprobs* logprobs = nullptr;
};

// The output head and the sampler, which end the last stage.
class Head {
 public:
  // Takes [count, sampler().stride] logits, of the step's logit rows from `first` on.
  using ReadLogits = std::function<void(int first, int count, const float* logits)>;

  Head(const ModelDescription& model, const Capacity& capacity, WeightPlacer& placer, Arena& cache);

  [[nodiscard]] const PackedMatrix& weights() const { return weights_; }

  // Without what belongs to a step.
  [[nodiscard]] const Sampler& sampler() const { return sampler_; }

  // Ends the step's scored rows and logit rows, and computes the logits of its sampled ones.
  [[nodiscard]] Sampling compute_logits(Pass& pass, const StepOutputs& outputs,
                                        const ReadLogits& read_logits) const;

  void sample(Pass& pass, const Sampling& sampling) const;

 private:
  void write_logits(Pass& pass, const StepRow* rows, int count, float* logits) const;
  void find_logprobs(Pass& pass, const float* logits, const TokenId* chosen, int rows,
                     RowLogprobs* delivered) const;

  PackedMatrix weights_;
  float logit_scale_;
  float logit_cap_;
  Sampler sampler_;
};

}  // namespace moerun::gpu
