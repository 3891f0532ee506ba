#include "backend/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/host_backend.h"
#include "backend/reference/blocks.h"
#include "backend/reference/recurrent.h"
#include "backend/routing.h"

namespace moerun::reference {
namespace {

// The keys, or the values, of one layer. Its memory is never cleared, so the system commits only
// the pages that get written.
class HeadCache {
 public:
  HeadCache(const Attention& block, const Capacity& capacity)
      : layout_(layer_cache(block.reach(), capacity)),
        width_(block.kv_heads * block.head_size),
        values_(std::make_unique_for_overwrite<float[]>(size(block, capacity))) {}

  static std::int64_t size(const Attention& block, const Capacity& capacity) {
    const std::int64_t pages = layer_cache(block.reach(), capacity).pages;
    return pages * kPageTokens * block.kv_heads * block.head_size;
  }

  // [kv_heads, head_size]
  [[nodiscard]] std::span<float> at(const int* pages, int slot, int position) const {
    const std::int64_t page = layout_.page(pages, slot, position / kPageTokens);
    return {&values_[(page * kPageTokens + position % kPageTokens) * width_], width_};
  }

  void copy_ring(int from, int to) const {
    const std::size_t ring = width_ * layout_.ring_pages * kPageTokens;
    std::copy_n(values_.get() + from * ring, ring, values_.get() + to * ring);
  }

  void copy_page(int from, int to) const {
    const std::size_t page = layout_.ring_pages > 0 ? 0 : width_ * kPageTokens;
    std::copy_n(values_.get() + from * page, page, values_.get() + to * page);
  }

 private:
  LayerCache layout_;
  std::size_t width_;
  std::unique_ptr<float[]> values_;
};

struct AttentionCache {
  HeadCache keys;
  HeadCache values;
};

// The recurrent state of one layer. A slot's is cleared when a sequence starts there.
class StateCache {
 public:
  StateCache(const Mixer& mixer, const Capacity& capacity)
      : size_(state_floats(mixer)),
        values_(std::make_unique_for_overwrite<float[]>(size_ * capacity.slots)) {}

  [[nodiscard]] std::span<float> at(int slot) const {
    return {values_.get() + slot * size_, size_};
  }

 private:
  std::size_t size_;
  std::unique_ptr<float[]> values_;
};

struct MixerCache {
  StateCache states;
  std::optional<AttentionCache> attention{};
};

std::span<float> head_of(const Attention& block, std::span<float> heads, int head) {
  return part(heads, head, block.head_size);
}

int first_visible(const Attention& block, int position) {
  if (block.chunk > 0) {
    return position - position % block.chunk;
  }
  return block.window > 0 ? std::max(0, position + 1 - block.window) : 0;
}

float query_factor(const Attention& block, int position) {
  const int periods = (position + 1) / block.temperature_period;
  return 1 + block.temperature * std::log1p(static_cast<float>(periods));
}

// The most values that a block makes for one token.
struct Widest {
  int operator()(const Attention& block) const { return block.query.weight->rows(); }
  int operator()(const ShortConvolution& block) const { return block.input.weight->rows(); }
  int operator()(const Mamba2& block) const { return block.input.weight->rows(); }
  int operator()(const DeltaRule& block) const { return block.qkv.weight->rows(); }
  int operator()(const GatedMlp& block) const { return block.width(); }
  int operator()(const RoutedExperts& block) const {
    return std::max(block.experts.width(), block.shared ? block.shared->mlp.width() : 0);
  }
};

class ReferenceBackend final : public HostBackend {
 public:
  ReferenceBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
                   const KernelPolicy& policy)
      : HostBackend(model.vocab_size, capacity, policy), model_(model), pool_(device.threads) {
    for (const Layer& layer : model.layers) {
      MixerCache& cache = caches_.emplace_back(MixerCache{{layer.mixer, capacity}});
      if (const auto* block = std::get_if<Attention>(&layer.mixer)) {
        cache.attention = {{*block, capacity}, {*block, capacity}};
      }
    }
  }

  void copy_slot(int from, int to) override {
    if (from == to) {
      return;
    }
    for (const MixerCache& cache : caches_) {
      std::ranges::copy(cache.states.at(from), cache.states.at(to).begin());
      if (cache.attention) {
        cache.attention->keys.copy_ring(from, to);
        cache.attention->values.copy_ring(from, to);
      }
    }
  }

  void copy_page(int from, int to) override {
    for (const MixerCache& cache : caches_) {
      if (cache.attention) {
        cache.attention->keys.copy_page(from, to);
        cache.attention->values.copy_page(from, to);
      }
    }
  }

 private:
  void forward(std::span<const Row> rows, std::span<const int> outputs,
               std::span<float> logits) override {
    Vectors x = embed(rows);
    const auto add_to_stream = [&](const Vectors& branch) {
      for (std::size_t token = 0; token < x.size(); ++token) {
        add_scaled(x[token], model_.residual_scale, branch[token]);
      }
    };
    for (std::size_t i = 0; i < model_.layers.size(); ++i) {
      const Layer& layer = model_.layers[i];
      Vectors input = normalized(layer.mixer_norm, x);
      add_to_stream(std::visit(
          [&](const auto& block) { return mix(block, caches_[i], rows, input); }, layer.mixer));
      input = normalized(layer.feed_forward_norm, x);
      add_to_stream(std::visit([&](const auto& block) { return feed_forward(block, input); },
                               layer.feed_forward));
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

  [[nodiscard]] Vectors embed(std::span<const Row> rows) const {
    Vectors x;
    std::vector<float> stored(model_.hidden_size);
    for (const Row& row : rows) {
      model_.embedding->read_values(0, row.token, stored);
      add_scaled(x.emplace_back(stored.size()), model_.embedding_scale, stored);
    }
    return x;
  }

  template <class Recurrent>
  Vectors mix(const Recurrent& block, const MixerCache& cache, std::span<const Row> rows,
              const Vectors& x) {
    States states;
    for (const Row& row : rows) {
      states.push_back(cache.states.at(row.slot));
      if (row.position == 0) {
        std::ranges::fill(states.back(), 0);
      }
    }
    return run_mixer(pool_, block, states, x);
  }

  Vectors mix(const Attention& block, const MixerCache& caches, std::span<const Row> rows,
              const Vectors& x) {
    const AttentionCache& cache = caches.attention.value();
    Vectors queries = project(pool_, block.query, x);
    Vectors keys = project(pool_, block.key, x);
    const Vectors values = project(pool_, block.value, x);
    for (std::size_t token = 0; token < rows.size(); ++token) {
      const Row& row = rows[token];
      encode_position(block, block.query_norm, row.position, queries[token]);
      encode_position(block, block.key_norm, row.position, keys[token]);
      scale(queries[token], query_factor(block, row.position));
      std::ranges::copy(keys[token], cache.keys.at(row.pages, row.slot, row.position).begin());
      std::ranges::copy(values[token], cache.values.at(row.pages, row.slot, row.position).begin());
    }
    Vectors mixed(rows.size(), std::vector<float>(block.query.weight->rows()));
    pool_.parallel_for(std::ssize(rows) * block.heads, [&](std::int64_t task, int) {
      const std::int64_t token = task / block.heads;
      const int head = static_cast<int>(task % block.heads);
      attend_head(block, cache, rows[token], head, head_of(block, queries[token], head),
                  head_of(block, mixed[token], head));
    });
    if (block.gate) {
      Vectors gates = project(pool_, *block.gate, x);
      for (std::size_t token = 0; token < rows.size(); ++token) {
        std::ranges::transform(gates[token], gates[token].begin(), logistic);
        multiply(mixed[token], gates[token]);
      }
    }
    return project(pool_, block.output, mixed);
  }

  void encode_position(const Attention& block, const std::optional<Norm>& norm, int position,
                       std::span<float> heads) const {
    for (int head = 0; head < std::ssize(heads) / block.head_size; ++head) {
      if (norm) {
        normalize(*norm, head_of(block, heads, head));
      }
      if (block.rotary) {
        rotate(model_.rope, position, head_of(block, heads, head));
      }
    }
  }

  static void attend_head(const Attention& block, const AttentionCache& cache, const Row& row,
                          int head, std::span<const float> query, std::span<float> out) {
    const int kv_head = head / (block.heads / block.kv_heads);
    const auto cached = [&](const HeadCache& heads, int position) {
      return head_of(block, heads.at(row.pages, row.slot, position), kv_head);
    };
    const int first = first_visible(block, row.position);
    std::vector<float> scores;
    for (int position = first; position <= row.position; ++position) {
      scores.push_back(block.scale * dot(query, cached(cache.keys, position)));
    }
    if (!block.sinks.empty()) {
      scores.push_back(block.sinks[head]);
    }
    softmax(scores);
    for (int position = first; position <= row.position; ++position) {
      add_scaled(out, scores[position - first], cached(cache.values, position));
    }
  }

  Vectors feed_forward(const GatedMlp& block, const Vectors& x) { return run_mlp(pool_, block, x); }

  Vectors feed_forward(const RoutedExperts& block, const Vectors& x) {
    const Routing routing = route(pool_, block, x);
    record_routing(MoePath::gather, routing.experts);
    return run_experts(pool_, block, routing, x);
  }

  ModelDescription model_;
  ThreadPool pool_;
  std::vector<MixerCache> caches_;
};

}  // namespace

// Weights are read from their source at every step, so they take no memory here.
MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity) {
  constexpr std::int64_t kFloatBytes = sizeof(float);
  constexpr std::int64_t kLiveVectors = 8;  // A bound on what a block holds for each token.
  MemoryNeed need;
  int widest = model.hidden_size;
  for (const Layer& layer : model.layers) {
    if (const auto* attention = std::get_if<Attention>(&layer.mixer)) {
      need.cache += 2 * HeadCache::size(*attention, capacity) * kFloatBytes;
    }
    need.cache += state_floats(layer.mixer) * capacity.slots * kFloatBytes;
    widest = std::max(
        {widest, std::visit(Widest{}, layer.mixer), std::visit(Widest{}, layer.feed_forward)});
  }
  need.scratch = (kLiveVectors * widest + model.vocab_size) * capacity.step_tokens * kFloatBytes;
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<ReferenceBackend>(device, model, capacity, policy);
}

}  // namespace moerun::reference
