#include "backend/cpu/streams.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "backend/cpu/routing.h"

namespace moerun::cpu {
namespace {

// Of the results of down and inject, with room for a whole panel after down's.
int low_stride(int rank, int streams) {
  return round_up(rank + streams, kPanelRows);
}

}  // namespace

PackedMix::PackedMix(Norm norm, const StreamMix& source, Arena& arena, ThreadPool& pool)
    : norm_(std::move(norm)), up_(source.up, arena, pool) {
  inputs_.emplace_back(source.down, arena, pool);
  if (source.inject.weight) {
    inputs_.emplace_back(source.inject, arena, pool);
  }
}

ScratchSizes PackedMix::need(const StreamMix& source, const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const Matrix& down = *source.down.weight;
  const int low = low_stride(down.rows(), source.inject.weight ? source.inject.weight->rows() : 0);
  return {tokens * low, tokens * (down.columns() + low)};
}

std::vector<float> PackedMix::read(const Machine& machine, const Residual& streams,
                                   Scratch& scratch, const Residual& mixed) const {
  const int rank = up_.weight->columns();
  const int injected = inputs_.size() > 1 ? inputs_.back().weight->rows() : 0;
  const Residual normed{scratch.floats, streams.rows, streams.hidden_size};
  const Residual low{normed.row(normed.rows), streams.rows, low_stride(rank, injected)};
  scratch.normalized.prepare_for({&inputs_.front(), &inputs_.back()});
  machine.for_ranges(streams.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      normalize(norm_, streams.row(row), normed.row(row));
      scratch.normalized.store(machine.kernels, row, 0, {normed.row(row), norm_.gain.size()});
    }
  });
  project(machine, side_by_side(inputs_, {low.values, low.hidden_size}), scratch.normalized,
          dense_batches(machine, streams.rows));

  std::vector<float> weights(std::int64_t{streams.rows} * injected);
  scratch.inner.prepare_for({&up_});
  machine.for_ranges(streams.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      const std::span values(low.row(row), low.hidden_size);
      std::ranges::transform(values.subspan(rank, injected), weights.begin() + row * injected,
                             [](float logit) { return 2 * logistic(logit); });
      machine.kernels.silu(values);
      scratch.inner.store(machine.kernels, row, 0, values.first(rank));
    }
  });
  apply_shares(machine, scratch.inner, normed);

  const std::size_t width = mixed.hidden_size;
  machine.for_ranges(streams.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      for (int column = 0; column < normed.hidden_size; column += mixed.hidden_size) {
        Destination{mixed.values, mixed.hidden_size, 1, column > 0}.write(
            row, 0, {normed.row(row) + column, width});
      }
      std::fill_n(mixed.sums + row * width, width, 0.0F);
    }
  });
  return weights;
}

void PackedMix::apply_shares(const Machine& machine, const Inputs& low,
                             const Residual& normed) const {
  const std::vector<Batch> batches = dense_batches(machine, normed.rows);
  const int panels = panel_count(up_);
  machine.pool.parallel_for(std::ssize(batches) * panels, [&](std::int64_t piece, int) {
    const Batch& batch = batches[piece / panels];
    const int panel = static_cast<int>(piece % panels);
    PanelResults shares(machine.kernels, up_, panel, batch, low);
    machine.kernels.activate({.curve = Curve::sigmoid}, shares.padded(), nullptr);
    for (int index = 0; index < batch.count; ++index) {
      float* const values = normed.row(batch.first + index) + panel * kPanelRows;
      const std::span<const float> own = shares.of(index);
      std::transform(own.begin(), own.end(), values, values, std::multiplies());
    }
  });
}

void add_to_streams(const Machine& machine, const Residual& mixed, std::span<const float> weights,
                    const Residual& streams) {
  const std::size_t width = mixed.hidden_size;
  const int count = streams.hidden_size / mixed.hidden_size;
  machine.for_ranges(streams.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t index = first * count; index < last * count; ++index) {
      Destination{streams.values, mixed.hidden_size, weights[index], true}.write(
          index, 0, {mixed.sums + index / count * width, width});
    }
  });
}

}  // namespace moerun::cpu
