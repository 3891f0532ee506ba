#include "backend/gpu/head.h"

#include <algorithm>

#include "backend/gpu/kernels/sampling/logit_cap.h"

namespace moerun::gpu {
namespace {

// A step that returns or scores more rows computes their logits in turns.
constexpr int kRowsOfTurn = 128;

}  // namespace

Head::Head(const ModelDescription& model, const Capacity& capacity, WeightPlacer& placer,
           Arena& cache)
    : weights_(placer.matrix(model.head)),
      logit_scale_(model.logit_scale),
      logit_cap_(model.logit_cap) {
  const std::int64_t slots = capacity.slots;
  sampler_.stride = weights_.rows();
  sampler_.vocab_size = model.vocab_size;
  sampler_.rules = cache.take<SlotRule>(slots);
  sampler_.uses = cache.take<TokenUse>(slots * model.vocab_size);
  sampler_.states = cache.take<SamplerState>(most_sampled_rows(capacity));
  sampler_.drawn = cache.take<TokenId>(most_sampled_rows(capacity));
}

Sampling Head::compute_logits(Pass& pass, const StepOutputs& outputs,
                              const ReadLogits& read_logits) const {
  pass.begin_branch({});
  const StepLists& step = pass.step();
  const StepShape& shape = step.shape;
  const std::int64_t stride = sampler_.stride;
  const int turn_rows = std::min(std::max(shape.logit_rows, shape.scored_rows), kRowsOfTurn);
  // Log-probabilities need the logits as they were before the sampler adjusted them.
  const int adjusted_row = shape.has_logprobs ? shape.sampled_rows : 0;
  auto* const logits =
      pass.scratch<float>(std::max(adjusted_row + shape.sampled_rows, turn_rows) * stride);

  for (int first = 0; first < shape.logit_rows; first += kRowsOfTurn) {
    const int count = std::min(kRowsOfTurn, shape.logit_rows - first);
    write_logits(pass, step.logit_rows + first, count, logits);
    read_logits(first, count, logits);
  }
  for (int first = 0; first < shape.scored_rows; first += kRowsOfTurn) {
    const int count = std::min(kRowsOfTurn, shape.scored_rows - first);
    write_logits(pass, step.scored_rows + first, count, logits);
    find_logprobs(pass, logits, step.scored_tokens + first, count, outputs.scores + first);
  }
  if (shape.sampled_rows > 0) {
    write_logits(pass, step.sampled_rows, shape.sampled_rows, logits);
  }

  Sampler job = sampler_;
  job.phases = outputs.phases;
  job.rows = step.sampled_rows;
  job.draws = step.draws;
  job.logits = logits;
  job.adjusted = logits + adjusted_row * stride;
  job.masks = outputs.masks;
  job.contenders =
      pass.scratch<Contender>(std::int64_t{shape.sampled_rows} * most_contenders(job.vocab_size));
  job.delivered = outputs.sampled;
  return {job, outputs.sampled_logprobs};
}

void Head::sample(Pass& pass, const Sampling& sampling) const {
  const Sampler& job = sampling.sampler;
  const int rows = pass.step().shape.sampled_rows;
  if (rows == 0) {
    return;
  }
  const int parts = ceil_div(job.vocab_size, Sampler::kThreads * Sampler::kThreadLogits);
  pass.launch(job, {{parts, rows}, Sampler::kThreads});
  if (pass.step().shape.has_logprobs) {
    find_logprobs(pass, job.logits, job.drawn, rows, sampling.logprobs);
  }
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
  if (logit_cap_ > 0) {
    pass.launch(CapLogits{logits, sampler_.stride, logit_cap_},
                {{ceil_div(sampler_.stride, 4 * CapLogits::kThreads), count}, CapLogits::kThreads});
  }
}

void Head::find_logprobs(Pass& pass, const float* logits, const TokenId* chosen, int rows,
                         RowLogprobs* delivered) const {
  pass.launch(FindLogprobs{logits, sampler_.stride, sampler_.vocab_size, chosen, delivered},
              {{rows}, FindLogprobs::kThreads});
}

}  // namespace moerun::gpu
