#include "backend/gpu/head.h"

#include <algorithm>

namespace moerun::gpu {

Head::Head(const ModelDescription& model, const Capacity& capacity, WeightPlacer& placer,
           Arena& cache)
    : weights_(placer.matrix(model.head)), logit_scale_(model.logit_scale) {
  const std::int64_t slots = capacity.slots;
  sampler_.stride = weights_.rows();
  sampler_.vocab_size = model.vocab_size;
  sampler_.rules = cache.take<SamplingRule>(slots);
  sampler_.uses = cache.take<TokenUse>(slots * model.vocab_size);
  sampler_.states = cache.take<SamplerState>(slots);
}

float* Head::take_logits(Pass& pass) const {
  pass.begin_branch({});
  const StepShape& shape = pass.step().shape;
  const int rows = std::max(shape.sampled_rows, std::min(shape.logit_rows, kLogitRowsAtOnce));
  return pass.scratch<float>(std::int64_t{rows} * sampler_.stride);
}

void Head::write_logits(Pass& pass, const StepRow* rows, int count, float* logits) const {
  Product head = pass.product_by(weights_);
  head.tokens = count;
  head.mode = ProductMode::picked;
  head.path = choose_product_path(pass.policy(), count);
  head.input_rows = rows;
  head.scale = logit_scale_;
  head.out = logits;
  head.out_stride = sampler_.stride;
  pass.project(head);
}

void Head::sample(Pass& pass, Sampler job) const {
  const int rows = pass.step().shape.sampled_rows;
  job.rows = pass.step().sampled_rows;
  write_logits(pass, job.rows, rows, job.logits);
  job.contenders = pass.scratch<Contender>(std::int64_t{rows} * most_contenders(job.vocab_size));
  const int parts = ceil_div(job.vocab_size, Sampler::kThreads * Sampler::kThreadLogits);
  pass.launch(job, {{parts, rows}, Sampler::kThreads});
}

}  // namespace moerun::gpu
