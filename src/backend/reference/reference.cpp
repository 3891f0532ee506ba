#include "backend/reference/reference.h"

#include <algorithm>
#include <cmath>

#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

// What an operation reads of the normed streams.
Vectors mix_streams(ThreadPool& pool, const StreamMix& mix, int hidden_size,
                    const Vectors& normed) {
  Vectors low = project(pool, mix.down, normed);
  for (std::vector<float>& token : low) {
    std::ranges::transform(token, token.begin(), silu);
  }
  const Vectors shares = project(pool, mix.up, low);
  Vectors mixed(normed.size(), std::vector<float>(hidden_size));
  for (std::size_t token = 0; token < normed.size(); ++token) {
    for (std::size_t i = 0; i < normed[token].size(); ++i) {
      mixed[token][i % hidden_size] += sigmoid(shares[token][i]) * normed[token][i];
    }
  }
  return mixed;
}

// What each stream gets of an operation's results.
Vectors spread_over_streams(ThreadPool& pool, const StreamMix& mix, const Vectors& normed,
                            const Vectors& results) {
  const Vectors weights = project(pool, mix.inject, normed);
  Vectors spread(normed.size(), std::vector<float>(normed.front().size()));
  for (std::size_t token = 0; token < normed.size(); ++token) {
    for (std::size_t stream = 0; stream < weights[token].size(); ++stream) {
      add_scaled(part(spread[token], stream, results[token].size()),
                 2 * sigmoid(weights[token][stream]), results[token]);
    }
  }
  return spread;
}

class ReferenceBackend final : public HostBackend {
 public:
  ReferenceBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
                   const KernelPolicy& policy)
      : HostBackend(model.vocab_size, capacity, policy), model_(model), pool_(device.threads) {
    for (const Operation* operation : model.operations()) {
      caches_.emplace_back(cache_need(*operation), capacity);
    }
  }

  void copy_slot(int from, int to) override {
    for (const Cache& cache : caches_) {
      cache.copy_slot(from, to);
    }
  }

  void copy_page(int from, int to) override {
    for (const Cache& cache : caches_) {
      cache.copy_page(from, to);
    }
  }

 private:
  void forward(std::span<const HostRow> rows, std::span<const int> outputs,
               std::span<float> logits) override {
    Vectors x = embed(rows);
    auto cache = caches_.begin();
    for (const Block& block : model_.blocks) {
      Vectors sum(x.size(), std::vector<float>(x.front().size()));
      for (const Branch& branch : block.branches) {
        add_rows(sum, 1, run_branch(branch, rows, *cache++, x));
      }
      add_rows(x, block.scale, block.after ? normalized(*block.after, sum) : sum);
      for (std::vector<float>& token : x) {
        scale(token, block.stream_scale);
      }
    }
    if (outputs.empty()) {
      return;
    }
    Vectors wanted;
    for (const int row : outputs) {
      wanted.push_back(x[row]);
    }
    wanted = normalized(model_.final_norm, wanted);
    if (model_.final_mix) {
      wanted = mix_streams(pool_, *model_.final_mix, model_.hidden_size, wanted);
    }
    auto out = logits.begin();
    for (const auto& row : project(pool_, model_.head, wanted)) {
      out = std::ranges::transform(row, out, [&](float y) { return logit_of(y); }).out;
    }
  }

  [[nodiscard]] float logit_of(float product) const {
    const float logit = product * model_.logit_scale;
    const float cap = model_.logit_cap;
    return cap > 0 ? cap * std::tanh(logit / cap) : logit;
  }

  [[nodiscard]] Vectors embed(std::span<const HostRow> rows) const {
    Vectors x;
    std::vector<float> stored(model_.hidden_size);
    for (const HostRow& row : rows) {
      model_.embedding->read_values(0, row.token, stored);
      x.emplace_back(model_.streams * stored.size());
      for (int stream = 0; stream < model_.streams; ++stream) {
        add_scaled(part(x.back(), stream, stored.size()), model_.embedding_scale, stored);
      }
    }
    return x;
  }

  Vectors run_branch(const Branch& branch, std::span<const HostRow> rows, const Cache& cache,
                     const Vectors& x) {
    const Pass pass{pool_, rows, cache, x, [this](std::span<const int> experts) {
                      record_routing(MoePath::gather, experts);
                    }};
    const Vectors normed = normalized(branch.norm, x);
    const Vectors input =
        branch.mix ? mix_streams(pool_, *branch.mix, model_.hidden_size, normed) : normed;
    const Vectors y =
        std::visit([&](const auto& block) { return run(block, pass, input); }, branch.operation);
    if (branch.mix) {
      return spread_over_streams(pool_, *branch.mix, normed, y);
    }
    return branch.after ? normalized(*branch.after, y) : y;
  }

  ModelDescription model_;
  ThreadPool pool_;
  std::vector<Cache> caches_;  // One for each operation.
};

}  // namespace

// Weights are read from their source at every step, so they take no memory here.
MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity) {
  constexpr std::int64_t kFloatBytes = sizeof(float);
  constexpr std::int64_t kLiveVectors = 8;  // A bound on what a block holds for each token.
  MemoryNeed need;
  int widest = model.streams * model.hidden_size;
  for (const Operation* operation : model.operations()) {
    const OperationFacts facts = facts_of(*operation);
    need.cache += Cache::floats(facts.cache, capacity) * kFloatBytes;
    for (const NamedWeights& named : facts.weights) {
      widest = std::max(widest, named.linear->weight->rows());
    }
  }
  need.scratch = (kLiveVectors * widest + model.vocab_size) * capacity.step_tokens * kFloatBytes;
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<ReferenceBackend>(device, model, capacity, policy);
}

}  // namespace moerun::reference
