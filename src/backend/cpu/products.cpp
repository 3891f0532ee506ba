#include "backend/cpu/products.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moerun::cpu {
namespace {

// A row of whole nvfp4 groups may fill only half of its last block.
std::int64_t most_blocks(std::int64_t values) {
  return values / Format::nvfp4().group;
}

}  // namespace

void Machine::for_ranges(std::int64_t count,
                         const std::function<void(std::int64_t, std::int64_t)>& work) const {
  constexpr std::array kEighths{0, 6, 7, 8};  // The bounds of the ranges in a thread's share.
  constexpr int kRanges = kEighths.size() - 1;
  const int threads = pool.size();
  if (count <= threads) {
    pool.parallel_for(count, [&](std::int64_t index, int) { work(index, index + 1); });
    return;
  }
  pool.parallel_for(threads * kRanges, [&](std::int64_t index, int) {
    const std::int64_t start = count * (index / kRanges) / threads;
    const std::int64_t size = count * (index / kRanges + 1) / threads - start;
    const std::int64_t first = start + size * kEighths[index % kRanges] / kEighths.back();
    const std::int64_t last = start + size * kEighths[index % kRanges + 1] / kEighths.back();
    if (first < last) {
      work(first, last);
    }
  });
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
      blocks_(arena.allocate<InputBlock>(most_blocks(values))) {}

std::int64_t Inputs::bytes(std::int64_t values) {
  return values * sizeof(float) + most_blocks(values) * sizeof(InputBlock);
}

void Inputs::prepare_for(std::initializer_list<const PackedLinear*> readers) {
  keeps_floats_ = false;
  keeps_blocks_ = false;
  for (const PackedLinear* reader : readers) {
    add_reader(*reader);
  }
}

void Inputs::add_reader(const PackedLinear& reader) {
  width_ = reader.weight->columns();
  (takes_floats(reader.weight->format()) ? keeps_floats_ : keeps_blocks_) = true;
}

void Inputs::store(const Kernels& kernels, std::int64_t row, int first_column,
                   std::span<const float> values) {
  if (keeps_floats_) {
    std::ranges::copy(values, floats_ + row * width_ + first_column);
  }
  if (!keeps_blocks_) {
    return;
  }
  InputBlock* const out =
      blocks_ + row * ceil_div(width_, kBlockColumns) + first_column / kBlockColumns;
  const std::size_t whole = values.size() / kBlockColumns;
  kernels.quantize(values.data(), {out, whole});
  if (values.size() % kBlockColumns != 0) {
    std::array<float, kBlockColumns> last{};
    std::ranges::copy(values.subspan(whole * kBlockColumns), last.begin());
    kernels.quantize(last.data(), {out + whole, 1});
  }
}

PanelResults::PanelResults(const Kernels& kernels, const PackedLinear& linear, int panel,
                           const Batch& batch, const Inputs& inputs, std::span<const int> rows)
    : count_(batch.count),
      width_(std::min(kPanelRows, linear.weight->rows() - panel * kPanelRows)) {
  const PackedMatrix& matrix = *linear.weight;
  const int first_row = panel * kPanelRows;
  if (!linear.bias.empty()) {
    const float* const bias = &linear.bias[std::int64_t{batch.expert} * matrix.rows() + first_row];
    std::copy_n(bias, width_, bias_.begin());
    // The next panel's. Waiting for them took 3% of gpt-oss's decode.
    __builtin_prefetch(bias + kPanelRows * 3 / 2);
    __builtin_prefetch(bias + kPanelRows * 2);
  }
  // Row scales must not reach the bias, which is then added last.
  static constexpr std::array<float, kPanelRows> kZeros{};
  const bool has_row_scales = matrix.format().has_row_scales;
  const auto run = [&]<class Input>(void (*multiply)(const PanelProduct<Input>&),
                                    const Input* (Inputs::*form)(std::int64_t) const) {
    std::array<const Input*, kBatchInputs> starts;
    for (int index = 0; index < count_; ++index) {
      const int place = batch.first + index;
      starts[index] = (inputs.*form)(rows.empty() ? place : rows[place]);
      std::ranges::copy(has_row_scales ? kZeros : bias_, &sums_[index * kPanelRows]);
    }
    multiply({matrix.panel(batch.expert, first_row), matrix.format(), 0, matrix.columns(),
              std::span(starts).first(count_), sums_.data()});
  };
  if (takes_floats(matrix.format())) {
    run(kernels.multiply_floats, &Inputs::floats);
  } else {
    run(kernels.multiply_codes, &Inputs::blocks);
  }
  if (has_row_scales) {
    scale_rows(matrix.row_scales(batch.expert, first_row));
  }
}

void PanelResults::scale_rows(const float* __restrict scales) {
  for (int index = 0; index < count_; ++index) {
    for (int row = 0; row < kPanelRows; ++row) {
      float& sum = sums_[index * kPanelRows + row];
      sum = bias_[row] + scales[row] * sum;
    }
  }
}

void PanelResults::scale_inputs(const float* factors) {
  for (int index = 0; index < count_; ++index) {
    for (int row = 0; row < kPanelRows; ++row) {
      float& sum = sums_[index * kPanelRows + row];
      sum = bias_[row] + factors[index] * (sum - bias_[row]);
    }
  }
}

void Destination::write(std::int64_t row, int panel, std::span<const float> results) const {
  float* __restrict const out = values + row * stride + panel * kPanelRows;
  for (std::size_t i = 0; i < results.size(); ++i) {
    out[i] = adds ? out[i] + scale * results[i] : scale * results[i];
  }
}

std::vector<Projection> side_by_side(std::span<const PackedLinear> linears, Destination first) {
  std::vector<Projection> projections;
  for (const PackedLinear& linear : linears) {
    projections.push_back({linear, first});
    first.values += linear.weight->rows();
  }
  return projections;
}

void project(const Machine& machine, const std::vector<Projection>& projections,
             const Inputs& inputs, std::span<const Batch> batches) {
  int panels = 0;
  for (const Projection& projection : projections) {
    panels += panel_count(projection.linear);
  }
  machine.pool.parallel_for(std::ssize(batches) * panels, [&](std::int64_t piece, int) {
    const Batch& batch = batches[piece / panels];
    int panel = static_cast<int>(piece % panels);
    const Projection* projection = projections.data();
    for (; panel >= panel_count(projection->linear); ++projection) {
      panel -= panel_count(projection->linear);
    }
    const PanelResults product(machine.kernels, projection->linear, panel, batch, inputs);
    for (int index = 0; index < batch.count; ++index) {
      projection->destination.write(batch.first + index, panel, product.of(index));
    }
  });
}

void normalize(const Norm& norm, const float* values, float* out) {
  const std::size_t size = norm.gain.size() / norm.groups;
  if (!norm.bias.empty()) {
    const float mean = std::reduce(values, values + size) / static_cast<float>(size);
    std::transform(values, values + size, out, [mean](float value) { return value - mean; });
    values = out;
  }
  for (std::size_t first = 0; first < norm.gain.size(); first += size) {
    const float* const group = values + first;
    // Unlike a plain loop, this may add in an order that keeps the processor busy.
    const float squares = std::transform_reduce(group, group + size, group, 0.0F);
    const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + norm.epsilon);
    for (std::size_t i = first; i < first + size; ++i) {
      out[i] = values[i] * factor * norm.gain[i];
    }
  }
  std::transform(norm.bias.begin(), norm.bias.end(), out, out, std::plus());
}

void Residual::normalize_into(const Machine& machine, const Norm& norm, Inputs& inputs) const {
  machine.for_ranges(rows, [&](std::int64_t first, std::int64_t last) {
    std::vector<float> normalized(hidden_size);
    for (std::int64_t index = first; index < last; ++index) {
      normalize(norm, row(index), normalized.data());
      inputs.store(machine.kernels, index, 0,
                   {norm.gain.empty() ? row(index) : normalized.data(), normalized.size()});
    }
  });
}

void Residual::project_normalized(const Machine& machine, const Norm& norm, Inputs& inputs,
                                  std::span<const PackedLinear> linears,
                                  const Destination& first) const {
  inputs.prepare_for({});
  for (const PackedLinear& linear : linears) {
    inputs.add_reader(linear);
  }
  normalize_into(machine, norm, inputs);
  project(machine, side_by_side(linears, first), inputs, dense_batches(machine, rows));
}

}  // namespace moerun::cpu
