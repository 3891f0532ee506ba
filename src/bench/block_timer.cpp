#include "bench/block_timer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "checkpoint/synthetic_weights.h"
#include "engine/capacity.h"
#include "model/facts.h"

namespace moerun {
namespace {

constexpr int kMostSequences = 64;

// Routing follows the token, so there must be enough of them to spread over the experts.
constexpr int kVocabulary = 4096;

constexpr int kRuns = 5;

// Long against the clock and the start of the queue, and short enough for a thousand runs.
constexpr double kRunSeconds = 2e-3;

// The weights of all layers together: many times the last cache of a GPU, and of most CPUs.
constexpr std::int64_t kGpuBytes = std::int64_t{2} << 30;
constexpr std::int64_t kCpuBytes = 256 << 20;
constexpr int kMostLayers = 16;

Linear random_linear(int layer, const char* name, Role role, const MatrixShape& shape) {
  SyntheticWeights weights(Format::affine(4), Format::affine(4));
  LinearRequest request;
  request.scope = std::to_string(layer) + ".";
  request.module = name;
  request.shape = shape;
  request.role = role;
  return weights.linear(request);
}

Attention tiny_attention(int hidden_size, int layer, const RopePtr& rope) {
  Attention attention;
  attention.rope = rope;
  attention.heads = 1;
  attention.kv_heads = 1;
  attention.head_size = kTinyWidth;
  attention.scale = 1 / std::sqrt(float{kTinyWidth});
  attention.query = random_linear(layer, "query", Role::query, {1, kTinyWidth, hidden_size});
  attention.key = random_linear(layer, "key", Role::key, {1, kTinyWidth, hidden_size});
  attention.value = random_linear(layer, "value", Role::value, {1, kTinyWidth, hidden_size});
  attention.output = random_linear(layer, "out", Role::mixer_output, {1, hidden_size, kTinyWidth});
  return attention;
}

ModelDescription model_around(std::vector<Operation> blocks, int context) {
  ModelDescription model;
  model.name = "the model to be timed";
  model.hidden_size = facts_of(blocks.front()).weights.front().linear->weight->columns();
  model.vocab_size = kVocabulary;
  model.max_context = context;
  const auto rope = std::make_shared<Rope>(Rope{std::vector<float>(kTinyWidth / 2, 1)});
  model.head = random_linear(0, "table", Role::embedding, {1, kVocabulary, model.hidden_size});
  model.embedding = model.head.weight;
  model.final_norm = {std::vector<float>(model.hidden_size, 1), 1e-6F};
  for (int layer = 0; layer < std::ssize(blocks); ++layer) {
    model.blocks.push_back(
        {layer, {{model.final_norm, tiny_attention(model.hidden_size, layer, rope)}}});
    model.blocks.push_back({layer, {{model.final_norm, std::move(blocks[layer])}}});
  }
  return model;
}

Capacity capacity_for(int tokens) {
  const int slots = std::min(tokens, kMostSequences);
  const int context = ceil_div(tokens, slots);
  return {context, slots, slots * ceil_div(context, kPageTokens), tokens};
}

}  // namespace

Operation synthetic_block(const BlockShape& shape, int layer) {
  const int stack = std::max(shape.experts, 1);
  GatedMlp mlp;
  mlp.gate = random_linear(layer, "gate", Role::gate, {stack, shape.width, shape.hidden_size});
  mlp.up = random_linear(layer, "up", Role::up, {stack, shape.width, shape.hidden_size});
  mlp.down = random_linear(layer, "down", Role::down, {stack, shape.hidden_size, shape.width});
  if (shape.experts == 0) {
    return mlp;
  }
  RoutedExperts routed;
  routed.router = random_linear(layer, "router", Role::router, {1, stack, shape.hidden_size});
  routed.top_k = shape.top_k;
  routed.experts = std::move(mlp);
  return routed;
}

int layers_to_time(const Device& device, const Operation& block) {
  const GatedMlp& mlp = *mlp_of(block);
  const std::int64_t bytes = mlp.up.weight->experts() * one_expert_bytes(mlp);
  const std::int64_t wanted = is_gpu(device.kind) ? kGpuBytes : kCpuBytes;
  const std::int64_t layers = std::min(ceil_div(wanted, bytes), device.free_bytes / 2 / bytes);
  return static_cast<int>(std::clamp<std::int64_t>(layers, 1, kMostLayers));
}

BlockTimer::BlockTimer(const Device& device, const KernelPolicy& policy,
                       std::vector<Operation> blocks, int most_tokens)
    : records_graphs_(is_gpu(device.kind)),
      layers_(static_cast<int>(blocks.size())),
      capacity_(capacity_for(most_tokens)),
      pages_(capacity_.pages) {
  std::iota(pages_.begin(), pages_.end(), 0);
  const ModelDescription model = model_around(std::move(blocks), capacity_.context);
  require_memory(device, model, capacity_);
  backend_ = make_backend(device, model, capacity_, policy);
}

std::vector<BlockTiming> BlockTimer::time(int tokens, std::span<const KernelPolicy> arms) {
  // Each policy and each place in the queue has its own graph, which is recorded off the clock.
  const auto run_arm = [&](std::size_t arm, int steps) {
    backend_->set_policy(arms[arm]);
    if (records_graphs_) {
      run(tokens, kMaxQueuedSteps);
    }
    return run(tokens, steps);
  };
  std::vector<int> steps(arms.size());
  for (std::size_t arm = 0; arm < arms.size(); ++arm) {
    steps[arm] = static_cast<int>(std::ceil(kRunSeconds / run_arm(arm, 1)));
  }
  std::vector<std::vector<double>> runs(arms.size());
  std::vector<BlockTiming> timings(arms.size());
  for (int turn = 0; turn < kRuns; ++turn) {
    for (std::size_t arm = 0; arm < arms.size(); ++arm) {
      const BackendReport before = backend_->report();
      runs[arm].push_back(run_arm(arm, steps[arm]) / layers_);
      const BackendReport after = backend_->report();
      const auto blocks = std::max<std::int64_t>(after.routed_blocks - before.routed_blocks, 1);
      timings[arm].path = after.moe_path;
      timings[arm].experts_per_step +=
          static_cast<double>(after.distinct_experts - before.distinct_experts) /
          static_cast<double>(blocks * kRuns);
    }
  }
  for (std::size_t arm = 0; arm < arms.size(); ++arm) {
    timings[arm].seconds = measurement_of(runs[arm]);
  }
  return timings;
}

double BlockTimer::run(int tokens, int steps) {
  const auto start = std::chrono::steady_clock::now();
  for (int submitted = 0, collected = 0; collected < steps; ++collected) {
    for (; submitted < std::min(steps, collected + kMaxQueuedSteps); ++submitted) {
      submit(tokens);
    }
    backend_->collect();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps;
}

// Every sequence starts anew, so attention has next to nothing to read.
void BlockTimer::submit(int tokens) {
  std::vector<TokenId> ids(tokens);
  for (TokenId& id : ids) {
    id = static_cast<TokenId>(random_bits(0, tokens_drawn_++) % kVocabulary);
  }
  const int sequences = std::min(tokens, capacity_.slots);
  const int slot_pages = capacity_.pages / capacity_.slots;
  std::vector<StepSequence> step(sequences);
  for (int slot = 0; slot < sequences; ++slot) {
    const int first = slot * tokens / sequences;
    const int count = (slot + 1) * tokens / sequences - first;
    step[slot].slot = slot;
    step[slot].tokens = std::span(ids).subspan(first, count);
    step[slot].pages = std::span(pages_).subspan(slot * slot_pages, ceil_div(count, kPageTokens));
  }
  backend_->submit(step);
}

}  // namespace moerun
