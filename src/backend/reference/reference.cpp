#include "backend/reference/reference.h"

#include <algorithm>

#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

void add_rows(Vectors& sums, float weight, const Vectors& addends) {
  for (std::size_t token = 0; token < sums.size(); ++token) {
    add_scaled(sums[token], weight, addends[token]);
  }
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
      Vectors sum(x.size(), std::vector<float>(model_.hidden_size));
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
    auto out = logits.begin();
    for (const auto& row : project(pool_, model_.head, normalized(model_.final_norm, wanted))) {
      out = std::ranges::transform(row, out, [&](float y) { return y * model_.logit_scale; }).out;
    }
  }

  [[nodiscard]] Vectors embed(std::span<const HostRow> rows) const {
    Vectors x;
    std::vector<float> stored(model_.hidden_size);
    for (const HostRow& row : rows) {
      model_.embedding->read_values(0, row.token, stored);
      add_scaled(x.emplace_back(stored.size()), model_.embedding_scale, stored);
    }
    return x;
  }

  Vectors run_branch(const Branch& branch, std::span<const HostRow> rows, const Cache& cache,
                     const Vectors& x) {
    const Pass pass{pool_, rows, cache, [this](std::span<const int> experts) {
                      record_routing(MoePath::gather, experts);
                    }};
    const Vectors input = normalized(branch.norm, x);
    const Vectors y =
        std::visit([&](const auto& block) { return run(block, pass, input); }, branch.operation);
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
  int widest = model.hidden_size;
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
