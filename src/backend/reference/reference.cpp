#include "backend/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <iterator>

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

// Of each operation. Then, with a draft head, of what its hidden_norm reads and of its blocks.
std::vector<CacheNeed> cache_needs(const ModelDescription& model) {
  std::vector<CacheNeed> needs;
  std::ranges::transform(model.operations(), std::back_inserter(needs),
                         [](const Operation* operation) { return cache_need(*operation); });
  if (model.draft_head) {
    needs.push_back({.position_values = model.hidden_size});
    for (const Block& block : model.draft_head->blocks) {
      needs.push_back(cache_need(block.branches.front().operation));
    }
  }
  return needs;
}

class ReferenceBackend final : public HostBackend {
 public:
  ReferenceBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
                   const KernelPolicy& policy)
      : HostBackend(model.vocab_size, capacity, policy), model_(model), pool_(device.threads) {
    for (const CacheNeed& need : cache_needs(model)) {
      caches_.emplace_back(need, capacity);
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
    const Vectors x =
        normalized(model_.final_norm, run_blocks(model_.blocks, rows, 0, embed(rows)));
    if (model_.draft_head) {
      keep_hidden(rows, x);
      run_draft_head(*model_.draft_head, rows);
    }
    if (outputs.empty()) {
      return;
    }
    Vectors wanted;
    for (const int row : outputs) {
      wanted.push_back(x[row]);
    }
    if (model_.final_mix) {
      wanted = mix_streams(pool_, *model_.final_mix, model_.hidden_size, wanted);
    }
    write_logits(wanted, logits);
  }

  void forward_draft_head(std::span<const HostRow> rows, std::span<float> logits) override {
    const Vectors x = run_draft_head(model_.draft_head.value(), rows);
    keep_hidden(rows, x);
    write_logits(x, logits);
  }

  Vectors run_blocks(std::span<const Block> blocks, std::span<const HostRow> rows,
                     std::size_t cache, Vectors x) {
    for (const Block& block : blocks) {
      Vectors sum(x.size(), std::vector<float>(x.front().size()));
      for (const Branch& branch : block.branches) {
        add_rows(sum, 1, run_branch(branch, rows, cache++, x));
      }
      add_rows(x, block.scale, block.after ? normalized(*block.after, sum) : sum);
      for (std::vector<float>& token : x) {
        scale(token, block.stream_scale);
      }
    }
    return x;
  }

  void keep_hidden(std::span<const HostRow> rows, const Vectors& x) const {
    for (std::size_t row = 0; row < rows.size(); ++row) {
      std::ranges::copy(x[row], caches_[operations_].at(rows[row], rows[row].position).begin());
    }
  }

  Vectors run_draft_head(const DraftHead& head, std::span<const HostRow> rows) {
    Vectors joined = normalized(head.embedding_norm, embed(rows));
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const int position = rows[row].position;
      if (head.blanks_first_token && position == 1) {
        std::ranges::fill(joined[row], 0.0F);
      }
      std::vector<float> hidden(model_.hidden_size);
      if (position > 0) {
        std::ranges::copy(caches_[operations_].at(rows[row], position - 1), hidden.begin());
      }
      normalize(head.hidden_norm, hidden);
      joined[row].insert(joined[row].end(), hidden.begin(), hidden.end());
    }
    const Vectors x = project(pool_, head.join, joined);
    return normalized(head.norm, run_blocks(head.blocks, rows, operations_ + 1, x));
  }

  void write_logits(const Vectors& x, std::span<float> logits) {
    auto out = logits.begin();
    for (const auto& row : project(pool_, model_.head, x)) {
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

  Vectors run_branch(const Branch& branch, std::span<const HostRow> rows, std::size_t cache,
                     const Vectors& x) {
    const Pass pass{pool_, rows, caches_[cache], x, [&](std::span<const int> experts) {
                      if (cache < operations_) {
                        record_routing(MoePath::gather, experts);
                      }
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
  std::size_t operations_ = model_.operations().size();
  std::vector<Cache> caches_;  // As cache_needs lists them.
};

}  // namespace

// Weights are read from their source at every step, so they take no memory here.
MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity) {
  constexpr std::int64_t kFloatBytes = sizeof(float);
  constexpr std::int64_t kLiveVectors = 8;  // A bound on what a block holds for each token.
  MemoryNeed need;
  int widest = model.streams * model.hidden_size;
  for (const Operation* operation : model.operations()) {
    for (const NamedWeights& named : facts_of(*operation).weights) {
      widest = std::max(widest, named.linear->weight->rows());
    }
  }
  for (const CacheNeed& cache : cache_needs(model)) {
    need.cache += Cache::floats(cache, capacity) * kFloatBytes;
  }
  need.scratch = (kLiveVectors * widest + model.vocab_size) * capacity.step_tokens * kFloatBytes;
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<ReferenceBackend>(device, model, capacity, policy);
}

}  // namespace moerun::reference
