// The n-gram embedding. Its table stays in its source, of which a token reads a row for each head.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/cpu/convolution.h"
#include "backend/cpu/routing.h"
#include "model/ngram_rows.h"

namespace moerun::cpu {
namespace {

int earlier_ids(const NgramHash& hash) {
  return static_cast<int>(hash.multipliers.size()) - 1;
}

float gate_of(float match) {
  const float root = std::sqrt(std::max(std::abs(match), 1e-6F));
  return logistic(match == 0 ? 0 : std::copysign(root, match));
}

// A token's row of scratch.floats first holds its rows of the table. Then it holds its keys, which
// the convolution's inputs replace, and its value.
class NgramBlock final : public PackedOperation {
 public:
  NgramBlock(Norm norm, const NgramEmbedding& source, const Loading& loading)
      : norm_(std::move(norm)),
        hash_(source.hash),
        table_(source.table),
        projections_{PackedLinear(source.key, loading.arena, loading.pool),
                     PackedLinear(source.value, loading.arena, loading.pool)},
        key_norm_(source.key_norm),
        convolution_norm_(source.convolution_norm),
        ids_(1, earlier_ids(hash_), loading.capacity, loading.arena),
        convolution_(source.convolution, loading.capacity, loading.arena) {}

  void run(const Pass& pass) override {
    const Machine& machine = pass.machine;
    const int rows = pass.residual.rows;
    const std::vector<Sequence> sequences = sequences_of(pass.places);
    const Residual found{pass.scratch.floats, rows, projections_[0].weight->columns()};
    look_up(pass, sequences, found);
    const Residual projected{pass.scratch.floats, rows, convolution_.channels() + value_size()};
    found.project_normalized(machine, {}, pass.scratch.inner, projections_,
                             {projected.values, projected.hidden_size});
    machine.for_ranges(rows, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t row = first; row < last; ++row) {
        add_gated(pass.residual, row, projected.row(row));
      }
    });
    const int tasks = ceil_div(convolution_.channels(), kTaskChannels);  // Of each sequence.
    machine.pool.parallel_for(std::ssize(sequences) * tasks, [&](std::int64_t task, int) {
      add_convolved(pass, {projected.values, projected.hidden_size}, sequences[task / tasks],
                    static_cast<int>(task % tasks) * kTaskChannels);
    });
  }

  void copy_slot(int from, int to) override {
    ids_.copy_slot(from, to);
    convolution_.copy_slot(from, to);
  }

 private:
  static constexpr int kTaskChannels = 8 * kPanelRows;

  [[nodiscard]] int value_size() const { return projections_[1].weight->rows(); }

  void look_up(const Pass& pass, std::span<const Sequence> sequences, const Residual& found) {
    std::vector<float> step_ids;  // Floats hold them exactly.
    for (const TokenPlace& place : pass.places) {
      step_ids.push_back(static_cast<float>(place.token));
    }
    const StepRows id_rows{step_ids.data(), 1};
    std::vector<int> rows;
    for (const Sequence& sequence : sequences) {
      for (int token = 0; token < sequence.tokens; ++token) {
        std::vector<int> ids(1 + std::min(earlier_ids(hash_), sequence.position + token));
        for (int back = 0; back < std::ssize(ids); ++back) {
          ids[back] = static_cast<int>(*ids_.input(id_rows, sequence, token - back));
        }
        std::ranges::copy(ngram_rows(hash_, ids), std::back_inserter(rows));
      }
      ids_.remember(id_rows, sequence, 0, 1);
    }
    // Each may have to wait for a disk, so even one token's rows are shared out.
    const std::size_t width = table_->columns();
    pass.machine.pool.parallel_for(std::ssize(rows), [&](std::int64_t index, int) {
      table_->read_values(0, rows[index], {found.values + index * width, width});
    });
  }

  void add_gated(const Residual& residual, std::int64_t row, float* keys) const {
    const std::size_t size = value_size();
    std::vector<float> queries(residual.hidden_size);
    const std::span<const float> value(keys + queries.size(), size);
    normalize(norm_, residual.row(row), queries.data());
    normalize(key_norm_, keys, keys);
    for (std::size_t first = 0; first < queries.size(); first += size) {
      float* const key = keys + first;
      const float gate = gate_of(std::transform_reduce(key, key + size, &queries[first], 0.0F));
      Destination{key, 0, gate}.write(0, 0, value);
    }
    residual.destination().write(row, 0, {keys, queries.size()});
    normalize(convolution_norm_, keys, keys);
  }

  void add_convolved(const Pass& pass, const StepRows& inputs, const Sequence& sequence,
                     int first_channel) {
    const Kernels& kernels = pass.machine.kernels;
    std::array<float, kTaskChannels> padded{};
    const int count = std::min(kTaskChannels, convolution_.channels() - first_channel);
    const std::span<float> results(padded.data(), count);
    for (int token = 0; token < sequence.tokens; ++token) {
      convolution_.apply(kernels, inputs, sequence, token, first_channel, results);
      kernels.silu(padded);
      pass.residual.destination().write(sequence.first_row + token, first_channel / kPanelRows,
                                        results);
    }
    convolution_.remember(inputs, sequence, first_channel, count);
  }

  Norm norm_;
  NgramHash hash_;
  MatrixPtr table_;
  std::array<PackedLinear, 2> projections_;  // Key and value.
  Norm key_norm_;
  Norm convolution_norm_;
  SlotHistory ids_;
  SlotConvolution convolution_;
};

}  // namespace

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const NgramEmbedding& source,
                                      const Loading& loading) {
  return std::make_unique<NgramBlock>(norm, source, loading);
}

template <>
OperationNeed need_of(const NgramEmbedding& source, const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const int found = round_up(source.key.weight->columns(), kBlockColumns);
  const int projected = source.key.weight->rows() + source.value.weight->rows();
  return {{tokens * found, tokens * std::max(found, projected)},
          SlotHistory::bytes(1, earlier_ids(source.hash), capacity) +
              SlotConvolution::bytes(source.convolution, capacity)};
}

}  // namespace moerun::cpu
