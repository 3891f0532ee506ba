#include "backend/cpu/cpu.h"

#include <sys/auxv.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/cpu/draft_head.h"
#include "backend/cpu/streams.h"
#include "backend/host_backend.h"
#include "model/facts.h"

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

OperationNeed need_of_any(const Operation& operation, const Capacity& capacity) {
  return std::visit([&](const auto& source) { return need_of(source, capacity); }, operation);
}

// Enough for every block.
ScratchSizes scratch_sizes(const ModelDescription& model, const Capacity& capacity) {
  ScratchSizes most;
  const auto cover_mix = [&](const std::optional<StreamMix>& mix) {
    most.cover(mix ? PackedMix::need(*mix, capacity) : ScratchSizes{});
  };
  for (const Block& block : model.blocks) {
    for (const Branch& branch : block.branches) {
      most.cover(need_of_any(branch.operation, capacity).scratch);
      cover_mix(branch.mix);
    }
  }
  cover_mix(model.final_mix);
  if (model.draft_head) {
    most.cover(PackedDraftHead::need(*model.draft_head, capacity).scratch);
  }
  return most;
}

// The streams; and for blocks that are not plain, a branch's result and the branches' sum or the
// streams' mix.
int residual_copies(const ModelDescription& model) {
  return !model.final_mix && std::ranges::all_of(model.blocks, &Block::is_plain) ? 1 : 3;
}

std::int64_t residual_size(const ModelDescription& model, const Capacity& capacity) {
  return std::int64_t{capacity.step_tokens} * model.streams * model.hidden_size;
}

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
             const KernelPolicy& policy)
      : HostBackend(model.vocab_size, capacity, policy),
        pool_(device.threads),
        embedding_scale_(model.embedding_scale),
        logit_scale_(model.logit_scale),
        logit_cap_(model.logit_cap),
        final_norm_(model.final_mix ? Norm{} : model.final_norm),
        final_mix_(pack_mix(model.final_norm, model.final_mix)),
        head_(model.head, arena_, pool_),
        embedding_(model.embedding == model.head.weight
                       ? head_.weight
                       : std::make_shared<PackedMatrix>(*model.embedding, arena_, pool_)),
        residual_{arena_.allocate<float>(residual_copies(model) * residual_size(model, capacity)),
                  0, model.streams * model.hidden_size},
        scratch_(arena_, residual_size(model, capacity), scratch_sizes(model, capacity)) {
    const Loading loading{capacity, arena_, pool_, ropes_};
    for (const Block& block : model.blocks) {
      PackedBlock& packed = blocks_.emplace_back(
          PackedBlock{{}, block.is_plain(), block.scale, block.after, block.stream_scale});
      for (const Branch& branch : block.branches) {
        const Norm norm = branch.mix ? Norm{} : branch.norm;
        operations_.push_back(std::visit(
            [&](const auto& source) { return pack(norm, source, loading); }, branch.operation));
        packed.branches.push_back(
            {operations_.back().get(), branch.after, pack_mix(branch.norm, branch.mix)});
      }
    }
    if (model.draft_head) {
      draft_head_.emplace(*model.draft_head, loading);
    }
  }

  void copy_slot(int from, int to) override {
    if (from != to) {
      pool_.parallel_for(std::ssize(operations_),
                         [&](std::int64_t index, int) { operations_[index]->copy_slot(from, to); });
    }
  }

  void copy_page(int from, int to) override {
    for (const auto& operation : operations_) {
      operation->copy_page(from, to);
    }
    if (draft_head_) {
      draft_head_->copy_page(from, to);
    }
  }

 private:
  struct PackedBranch {
    PackedOperation* operation;
    std::optional<Norm> after;
    std::optional<PackedMix> mix;
  };

  struct PackedBlock {
    std::vector<PackedBranch> branches;
    bool is_plain;
    float scale;
    std::optional<Norm> after;
    float stream_scale;
  };

  std::optional<PackedMix> pack_mix(const Norm& norm, const std::optional<StreamMix>& mix) {
    return mix ? std::make_optional<PackedMix>(norm, *mix, arena_, pool_) : std::nullopt;
  }

  void forward(std::span<const HostRow> rows, std::span<const int> outputs,
               std::span<float> logits) override {
    const Machine machine{pool_, kernels_of(policy().tier), policy()};
    const std::vector<TokenPlace> places = embed(machine, rows);
    const Pass pass{
        machine, places, residual_, scratch_,
        [this](MoePath path, std::span<const int> experts) { record_routing(path, experts); }};
    for (const PackedBlock& block : blocks_) {
      const PackedBranch& first = block.branches.front();
      if (block.is_plain) {
        residual_.sums = residual_.values;
        residual_.scale = block.scale;
        first.operation->run(pass);
      } else if (first.mix) {
        const Residual mixed = mixed_residual(block.scale);
        const std::vector<float> weights = first.mix->read(machine, residual_, scratch_, mixed);
        first.operation->run({machine, places, mixed, scratch_, pass.record_routing});
        add_to_streams(machine, mixed, weights, residual_);
      } else {
        run_branches(block, pass);
      }
    }
    if (draft_head_) {
      draft_head_->keep_hidden(pass, final_norm_);
    }
    write_logits(machine, final_norm_, outputs, logits);
    if (draft_head_) {
      embed(machine, rows);
      draft_head_->fill_cache(pass);
    }
  }

  void forward_draft_head(std::span<const HostRow> rows, std::span<float> logits) override {
    const Machine machine{pool_, kernels_of(policy().tier), policy()};
    const std::vector<TokenPlace> places = embed(machine, rows);
    const Pass pass{machine, places, residual_, scratch_, [](MoePath, std::span<const int>) {}};
    PackedDraftHead& head = draft_head_.value();
    residual_.sums = residual_.values;
    residual_.scale = 1;
    head.run(pass);
    head.keep_hidden(pass, head.norm());
    std::vector<int> outputs(rows.size());
    std::iota(outputs.begin(), outputs.end(), 0);
    write_logits(machine, head.norm(), outputs, logits);
  }

  // What an operation sees in place of several streams.
  [[nodiscard]] Residual mixed_residual(float scale) const {
    const int width = embedding_->columns();
    float* const values = residual_.row(residual_.rows);
    return {values, residual_.rows, width, scale, values + std::int64_t{residual_.rows} * width};
  }

  void run_branches(const PackedBlock& block, const Pass& pass) {
    const std::int64_t size = std::int64_t{residual_.rows} * residual_.hidden_size;
    float* const result = residual_.values + size;
    float* const sum = result + size;
    // to = keeps * (to + weight * norm(from)), and `from` is left as zeros.
    const auto pour = [&](float* from, const std::optional<Norm>& norm, float weight, float* to,
                          float keeps) {
      pass.machine.for_ranges(residual_.rows, [&](std::int64_t first, std::int64_t last) {
        const int width = residual_.hidden_size;
        for (std::int64_t row = first; norm && row < last; ++row) {
          normalize(*norm, from + row * width, from + row * width);
        }
        for (std::int64_t i = first * width; i < last * width; ++i) {
          to[i] = keeps * (to[i] + weight * std::exchange(from[i], 0));
        }
      });
    };
    std::fill_n(result, 2 * size, 0.0F);
    residual_.sums = result;
    residual_.scale = 1;
    for (const PackedBranch& branch : block.branches) {
      branch.operation->run(pass);
      pour(result, branch.after, 1, sum, 1);
    }
    pour(sum, block.after, block.scale, residual_.values, block.stream_scale);
  }

  // Starts the residual stream, and works out what every block needs to know of the positions.
  std::vector<TokenPlace> embed(const Machine& machine, std::span<const HostRow> rows) {
    residual_.rows = static_cast<int>(rows.size());
    turns_.resize(rows.size() * 2 * ropes_.pairs());
    std::vector<TokenPlace> places(rows.size());
    machine.for_ranges(std::ssize(rows), [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t index = first; index < last; ++index) {
        const HostRow& row = rows[index];
        const std::span values(residual_.row(index), embedding_->columns());
        embedding_->read_values(0, row.token, values);
        for (float& value : values) {
          value *= embedding_scale_;
        }
        for (int copy = embedding_->columns(); copy < residual_.hidden_size;
             copy += embedding_->columns()) {
          std::ranges::copy(values, residual_.row(index) + copy);
        }
        float* turns = turns_.data() + index * 2 * ropes_.pairs();
        places[index] = {{row.slot, row.pages}, row.position, turns, row.token, row.is_draft};
        for (const RopePtr& rope : ropes_.tables()) {
          write_turns(*rope, row.position, turns);
          turns += 2 * rope->frequencies.size();
        }
      }
    });
    return places;
  }

  void write_logits(const Machine& machine, const Norm& norm, std::span<const int> outputs,
                    std::span<float> logits) {
    residual_.rows = static_cast<int>(outputs.size());
    for (int index = 0; index < residual_.rows; ++index) {
      if (outputs[index] != index) {
        std::copy_n(residual_.row(outputs[index]), residual_.hidden_size, residual_.row(index));
      }
    }
    const Residual last = final_mix_ ? mixed_residual(1) : residual_;
    if (final_mix_) {
      final_mix_->read(machine, residual_, scratch_, last);
    }
    scratch_.normalized.prepare_for({&head_});
    last.normalize_into(machine, norm, scratch_.normalized);
    project(machine, {{head_, {logits.data(), head_.weight->rows(), logit_scale_}}},
            scratch_.normalized, dense_batches(machine, residual_.rows));
    if (logit_cap_ > 0) {
      machine.for_ranges(std::ssize(logits), [&](std::int64_t first, std::int64_t end) {
        for (float& logit : logits.subspan(first, end - first)) {
          logit = logit_cap_ * std::tanh(logit / logit_cap_);
        }
      });
    }
  }

  Arena arena_;
  ThreadPool pool_;
  RopeTables ropes_;
  float embedding_scale_;
  float logit_scale_;
  float logit_cap_;
  Norm final_norm_;
  std::optional<PackedMix> final_mix_;
  PackedLinear head_;
  std::shared_ptr<const PackedMatrix> embedding_;
  std::vector<std::unique_ptr<PackedOperation>> operations_;
  std::vector<PackedBlock> blocks_;
  std::optional<PackedDraftHead> draft_head_;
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
  for (const Operation* operation : model.operations()) {
    need.cache += need_of_any(*operation, capacity).cache_bytes;
  }
  if (model.draft_head) {
    need.cache += PackedDraftHead::need(*model.draft_head, capacity).cache_bytes;
  }
  const std::int64_t residual = residual_size(model, capacity);
  need.scratch = residual_copies(model) * residual * bytes_of(FloatType::f32) +
                 Scratch::bytes(residual, scratch_sizes(model, capacity));
  return need;
}

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<CpuBackend>(device, model, capacity, policy);
}

}  // namespace moerun::cpu
