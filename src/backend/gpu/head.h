#pragma once

#include "backend/gpu/kernels/sampling/sampler.h"
#include "backend/gpu/pass.h"

namespace moerun::gpu {

// The output head and the sampler, which end the last stage.
class Head {
 public:
  // A step that returns more rows of logits computes them in turns.
  static constexpr int kLogitRowsAtOnce = 128;

  Head(const ModelDescription& model, const Capacity& capacity, WeightPlacer& placer, Arena& cache);

  [[nodiscard]] const PackedMatrix& weights() const { return weights_; }

  // Without what belongs to a step.
  [[nodiscard]] const Sampler& sampler() const { return sampler_; }

  // Room for the logits of the step's sampled rows, or of a turn: [rows, sampler().stride].
  [[nodiscard]] float* take_logits(Pass& pass) const;

  void write_logits(Pass& pass, const StepRow* rows, int count, float* logits) const;

  // Of the step's sampled rows. `job` is sampler(), with where it reads and delivers.
  void sample(Pass& pass, Sampler job) const;

 private:
  PackedMatrix weights_;
  float logit_scale_;
  Sampler sampler_;
};

}  // namespace moerun::gpu
