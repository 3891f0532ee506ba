#include "backend/cpu/products.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moerun::cpu {

void Machine::for_ranges(std::int64_t count,
                         const std::function<void(std::int64_t, std::int64_t)>& work) const {
  std::vector<std::int64_t> bounds{0};
  while (bounds.back() < count) {
    bounds.push_back(bounds.back() +
                     ceil_div<std::int64_t>(count - bounds.back(), 3 * pool.size()));
  }
  pool.parallel_for(std::ssize(bounds) - 1,
                    [&](std::int64_t range, int) { work(bounds[range], bounds[range + 1]); });
}

void append_batches(const Batch& whole, int limit, std::vector<Batch>& batches) {
  for (int done = 0, left = ceil_div(whole.count, limit); left > 0; --left) {
    batches.push_back({whole.expert, whole.first + done, ceil_div(whole.count - done, left)});
    done += batches.back().count;
  }
}

std::vector<Batch> dense_batches(const Machine& machine, int count) {
  const bool tiled = choose_product_path(machine.policy, count) == ProductPath::tiled;
  std::vector<Batch> batches;
  append_batches({0, 0, count}, tiled ? kBatchInputs : 1, batches);
  return batches;
}

Inputs::Inputs(Arena& arena, std::int64_t values)
    : floats_(arena.allocate<float>(values)),
      blocks_(arena.allocate<InputBlock>(values / kBlockColumns)) {}

std::int64_t Inputs::bytes(std::int64_t values) {
  return values * sizeof(float) + values / kBlockColumns * sizeof(InputBlock);
}

void Inputs::prepare_for(std::initializer_list<const PackedLinear*> readers) {
  keeps_floats_ = false;
  keeps_blocks_ = false;
  for (const PackedLinear* reader : readers) {
    width_ = reader->weight->columns();
    const bool floats = reader->weight->format().encoding == Encoding::floats;
    (floats ? keeps_floats_ : keeps_blocks_) = true;
  }
}

void Inputs::store(const Kernels& kernels, std::int64_t row, int first_column,
                   std::span<const float> values) {
  const std::int64_t first = row * width_ + first_column;
  if (keeps_floats_) {
    std::ranges::copy(values, floats_ + first);
  }
  if (keeps_blocks_) {
    kernels.quantize(values.data(),
                     {blocks_ + first / kBlockColumns, values.size() / kBlockColumns});
  }
}

StripProduct::StripProduct(const Kernels& kernels, const PackedLinear& linear, int strip,
                           const Batch& batch, const Inputs& inputs, std::span<const int> rows)
    : count_(batch.count),
      width_(std::min(kStripRows, linear.weight->rows() - strip * kStripRows)) {
  const PackedMatrix& matrix = *linear.weight;
  const int first_row = strip * kStripRows;
  std::array<float, kStripRows> bias{};
  if (!linear.bias.empty()) {
    std::copy_n(&linear.bias[std::int64_t{batch.expert} * matrix.rows() + first_row], width_,
                bias.begin());
  }
  const auto run = [&]<class Input>(void (*multiply)(const PanelProduct<Input>&),
                                    const Input* (Inputs::*form)(std::int64_t) const) {
    std::array<const Input*, kBatchInputs> starts;
    for (int index = 0; index < count_; ++index) {
      const int place = batch.first + index;
      starts[index] = (inputs.*form)(rows.empty() ? place : rows[place]);
      std::ranges::copy(bias, &sums_[index * kStripRows]);
    }
    for (int row = 0; row < width_; row += kPanelRows) {
      multiply({matrix.panel(batch.expert, first_row + row), matrix.format(), 0, matrix.columns(),
                std::span(starts).first(count_), &sums_[row], kStripRows});
    }
  };
  if (matrix.format().encoding == Encoding::floats) {
    run(kernels.multiply_floats, &Inputs::floats);
  } else {
    run(kernels.multiply_codes, &Inputs::blocks);
  }
}

void Destination::write(std::int64_t row, int strip, std::span<const float> results) const {
  float* __restrict const out = values + row * stride + strip * kStripRows;
  for (std::size_t i = 0; i < results.size(); ++i) {
    out[i] = adds ? out[i] + scale * results[i] : scale * results[i];
  }
}

void project(const Machine& machine, std::initializer_list<Projection> projections,
             const Inputs& inputs, std::span<const Batch> batches) {
  int strips = 0;
  for (const Projection& projection : projections) {
    strips += strip_count(projection.linear);
  }
  machine.for_ranges(std::ssize(batches) * strips, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t piece = first; piece < last; ++piece) {
      const Batch& batch = batches[piece / strips];
      int strip = static_cast<int>(piece % strips);
      const Projection* projection = projections.begin();
      for (; strip >= strip_count(projection->linear); ++projection) {
        strip -= strip_count(projection->linear);
      }
      const StripProduct product(machine.kernels, projection->linear, strip, batch, inputs);
      for (int index = 0; index < batch.count; ++index) {
        projection->destination.write(batch.first + index, strip, product.of(index));
      }
    }
  });
}

void normalize(const Norm& norm, const float* values, float* out) {
  const std::size_t size = norm.gain.size();
  // Unlike a plain loop, this may add in an order that keeps the processor busy.
  const float squares = std::transform_reduce(values, values + size, values, 0.0F);
  const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + norm.epsilon);
  for (std::size_t i = 0; i < size; ++i) {
    out[i] = values[i] * factor * norm.gain[i];
  }
}

void Residual::normalize_into(const Machine& machine, const Norm& norm, Inputs& inputs) const {
  machine.for_ranges(rows, [&](std::int64_t first, std::int64_t last) {
    std::vector<float> normalized(hidden_size);
    for (std::int64_t index = first; index < last; ++index) {
      normalize(norm, row(index), normalized.data());
      inputs.store(machine.kernels, index, 0, normalized);
    }
  });
}

}  // namespace moerun::cpu
