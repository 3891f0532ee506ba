#include "backend/cpu/cpu.h"

#include <sys/auxv.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "backend/cpu/attention.h"
#include "backend/cpu/convolution.h"
#include "backend/cpu/feed_forward.h"
#include "backend/cpu/recurrent.h"
#include "backend/host_backend.h"

namespace moerun::cpu {
namespace {

const Kernels& kernels_of([[maybe_unused]] Tier tier) {
#if defined(__x86_64__)
  if (tier == Tier::avx512) {
    return avx512_kernels();
  }
  if (tier == Tier::avx2) {
    return avx2_kernels();
  }
#elif defined(__aarch64__)
  if (tier == Tier::neon) {
    return neon_kernels();
  }
#endif
  return portable_kernels();
}

// The class that runs a kind of mixer.
template <class Source>
using BlockFor = std::conditional_t<std::is_same_v<Source, Attention>, AttentionBlock,
                                    std::conditional_t<std::is_same_v<Source, ShortConvolution>,
                                                       ShortConvolutionBlock, RecurrentBlock>>;

MixerNeed need_of(const Mixer& mixer, const Capacity& capacity) {
  return std::visit(
      [&]<class Source>(const Source& source) { return BlockFor<Source>::need(source, capacity); },
      mixer);
}

// Enough for every block.
ScratchSizes scratch_sizes(const ModelDescription& model, const Capacity& capacity) {
  ScratchSizes most;
  for (const Layer& layer : model.layers) {
    for (const ScratchSizes& sizes : {need_of(layer.mixer, capacity).scratch,
                                      FeedForwardBlock::scratch_sizes(layer, capacity)}) {
      most.inner_values = std::max(most.inner_values, sizes.inner_values);
      most.floats = std::max(most.floats, sizes.floats);
      most.shared_inner_values = std::max(most.shared_inner_values, sizes.shared_inner_values);
    }
  }
  return most;
}

std::int64_t residual_size(const ModelDescription& model, const Capacity& capacity) {
  return std::int64_t{capacity.step_tokens} * model.hidden_size;
}

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
             const KernelPolicy& policy)
      : HostBackend(model.vocab_size, capacity, policy),
        pool_(device.threads),
        rope_(model.rope),
        embedding_scale_(model.embedding_scale),
        logit_scale_(model.logit_scale),
        final_norm_(model.final_norm),
        head_(model.head, arena_, pool_),
        embedding_(model.embedding == model.head.weight
                       ? head_.weight
                       : std::make_shared<PackedMatrix>(*model.embedding, arena_, pool_)),
        residual_{arena_.allocate<float>(residual_size(model, capacity)), 0, model.hidden_size,
                  model.residual_scale},
        scratch_(arena_, residual_size(model, capacity), scratch_sizes(model, capacity)) {
    for (const Layer& layer : model.layers) {
      const auto pack = [&]<class Source>(const Source& source) -> std::unique_ptr<MixerBlock> {
        return std::make_unique<BlockFor<Source>>(layer.mixer_norm, source, capacity, arena_,
                                                  pool_);
      };
      layers_.push_back({std::visit(pack, layer.mixer), {layer, arena_, pool_}});
    }
  }

  void copy_slot(int from, int to) override {
    if (from != to) {
      pool_.parallel_for(std::ssize(layers_), [&](std::int64_t layer, int) {
        layers_[layer].mixer->copy_slot(from, to);
      });
    }
  }

  void copy_page(int from, int to) override {
    for (const Blocks& layer : layers_) {
      layer.mixer->copy_page(from, to);
    }
  }

 private:
  struct Blocks {
    std::unique_ptr<MixerBlock> mixer;
    FeedForwardBlock feed_forward;
  };

  void forward(std::span<const Row> rows, std::span<const int> outputs,
               std::span<float> logits) override {
    const Machine machine{pool_, kernels_of(policy().tier), policy()};
    residual_.rows = static_cast<int>(rows.size());
    const std::vector<TokenPlace> places = embed(machine, rows);
    for (Blocks& layer : layers_) {
      layer.mixer->run(machine, places, residual_, scratch_);
      const Routing routing = layer.feed_forward.run(machine, residual_, scratch_);
      if (routing.path != MoePath::none) {
        record_routing(routing.path, routing.experts);
      }
    }
    write_logits(machine, outputs, logits);
  }

  // Starts the residual stream, and works out what every layer needs to know of the positions.
  std::vector<TokenPlace> embed(const Machine& machine, std::span<const Row> rows) {
    const std::size_t pairs = rope_.frequencies.size();
    turns_.resize(rows.size() * 2 * pairs);
    std::vector<TokenPlace> places(rows.size());
    machine.for_ranges(std::ssize(rows), [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t index = first; index < last; ++index) {
        const Row& row = rows[index];
        const std::span values(residual_.row(index), residual_.hidden_size);
        embedding_->read_values(0, row.token, values);
        for (float& value : values) {
          value *= embedding_scale_;
        }
        float* const turns = turns_.data() + index * 2 * pairs;
        for (std::size_t pair = 0; pair < pairs; ++pair) {
          const float angle = static_cast<float>(row.position) * rope_.frequencies[pair];
          turns[pair] = rope_.amplitude * std::cos(angle);
          turns[pair + pairs] = rope_.amplitude * std::sin(angle);
        }
        places[index] = {{row.slot, row.pages}, row.position, turns};
      }
    });
    return places;
  }

  void write_logits(const Machine& machine, std::span<const int> outputs, std::span<float> logits) {
    residual_.rows = static_cast<int>(outputs.size());
    for (int index = 0; index < residual_.rows; ++index) {
      if (outputs[index] != index) {
        std::copy_n(residual_.row(outputs[index]), residual_.hidden_size, residual_.row(index));
      }
    }
    scratch_.normalized.prepare_for({&head_});
    residual_.normalize_into(machine, final_norm_, scratch_.normalized);
    project(machine, {{head_, {logits.data(), head_.weight->rows(), logit_scale_}}},
            scratch_.normalized, dense_batches(machine, residual_.rows));
  }

  Arena arena_;
  ThreadPool pool_;
  Rope rope_;
  float embedding_scale_;
  float logit_scale_;
  Norm final_norm_;
  PackedLinear head_;
  std::shared_ptr<const PackedMatrix> embedding_;
  std::vector<Blocks> layers_;
  Residual residual_;
  Scratch scratch_;
  std::vector<float> turns_;  // What TokenPlace::turns points into.
};

}  // namespace

Tier best_tier() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Tier::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    return Tier::avx2;
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) {
    return Tier::neon;
  }
#endif
  return Tier::portable;
}

MemoryNeed memory_need(const ModelDescription& model, const Capacity& capacity) {
  MemoryNeed need;
  need.weights = weight_bytes(model);
  for (const Layer& layer : model.layers) {
    need.cache += need_of(layer.mixer, capacity).cache_bytes;
  }
  const std::int64_t residual = residual_size(model, capacity);
  need.scratch = residual * bytes_of(FloatType::f32) +
                 Scratch::bytes(residual, scratch_sizes(model, capacity));
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<CpuBackend>(device, model, capacity, policy);
}

}  // namespace moerun::cpu
