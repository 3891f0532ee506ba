// Matrix products, cut into pieces that threads share. No result depends on the number of threads.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packed_matrix.h"
#include "backend/kernel_choice.h"
#include "model/description.h"

namespace moerun::cpu {

// What runs a step.
struct Machine {
  ThreadPool& pool;
  const Kernels& kernels;
  const KernelPolicy& policy;

  // Covers [0, count) with ranges, for work that costs something to start: a long one for each
  // thread, and then short ones that let the threads finish together.
  void for_ranges(std::int64_t count,
                  const std::function<void(std::int64_t first, std::int64_t last)>& work) const;
};

// A piece of a product is a panel times a batch of inputs. A panel's results are one block of the
// next product's input, and a batch's inputs stay in a core's own cache.
static_assert(kPanelRows == kBlockColumns);

inline int panel_count(const PackedLinear& linear) {
  return ceil_div(linear.weight->rows(), kPanelRows);
}

// Places [first, first + count) of a list of inputs, which go through the same expert.
struct Batch {
  int expert = 0;
  int first = 0;
  int count = 0;
};

// Appends `whole`, cut into even batches of at most `limit`.
void append_batches(const Batch& whole, int limit, std::vector<Batch>& batches);

// The batches of a dense product, by the policy.
std::vector<Batch> dense_batches(const Machine& machine, int count);

// Rows of activations, kept in the forms that their readers need: as they are, or as int8 blocks.
class Inputs {
 public:
  // With room for this many values, in rows of any width.
  Inputs(Arena& arena, std::int64_t values);
  static std::int64_t bytes(std::int64_t values);

  // Starts over, for these readers, which have the same number of columns.
  void prepare_for(std::initializer_list<const PackedLinear*> readers);
  void add_reader(const PackedLinear& reader);

  // `first_column` starts a block. Threads may store different blocks at once.
  void store(const Kernels& kernels, std::int64_t row, int first_column,
             std::span<const float> values);

  [[nodiscard]] const float* floats(std::int64_t row) const { return floats_ + row * width_; }
  [[nodiscard]] const InputBlock* blocks(std::int64_t row) const {
    return blocks_ + row * ceil_div(width_, kBlockColumns);
  }

 private:
  float* floats_;
  InputBlock* blocks_;
  int width_ = 0;
  bool keeps_floats_ = false;
  bool keeps_blocks_ = false;
};

// One panel times one batch, with the bias added.
class PanelResults {
 public:
  // `rows` gives the row of `inputs` for each place. If it is empty, a place is its own row.
  PanelResults(const Kernels& kernels, const PackedLinear& linear, int panel, const Batch& batch,
               const Inputs& inputs, std::span<const int> rows = {});

  // The results for the batch's index-th input: fewer than kPanelRows at the end of a matrix.
  [[nodiscard]] std::span<const float> of(int index) const {
    return {&sums_[index * kPanelRows], static_cast<std::size_t>(width_)};
  }

  // Makes the results those of the batch's inputs times these factors, one for each.
  void scale_inputs(const float* factors);

  // All of them, each padded to kPanelRows.
  [[nodiscard]] std::span<float> padded() { return std::span(sums_).first(count_ * kPanelRows); }

 private:
  void scale_rows(const float* scales);

  alignas(64) std::array<float, kBatchInputs * kPanelRows> sums_;
  std::array<float, kPanelRows> bias_{};
  int count_;
  int width_;
};

// Where a product's results go: row p of `values` gets `scale` times those of place p.
struct Destination {
  float* values = nullptr;
  std::int64_t stride = 0;
  float scale = 1;
  bool adds = false;  // To what is there.

  void write(std::int64_t row, int panel, std::span<const float> results) const;
};

struct Projection {
  const PackedLinear& linear;
  Destination destination;
};

// Puts the results of each matrix after those of the one before, in the same rows.
std::vector<Projection> side_by_side(std::span<const PackedLinear> linears, Destination first);

// Multiplies the same inputs by each matrix, all in one job.
void project(const Machine& machine, const std::vector<Projection>& projections,
             const Inputs& inputs, std::span<const Batch> batches);

// `out` may be `values`.
void normalize(const Norm& norm, const float* values, float* out);

// The residual stream of a step, which each block reads through its norm and adds to.
struct Residual {
  float* values = nullptr;  // [rows, hidden_size]
  int rows = 0;
  int hidden_size = 0;
  float scale = 1;        // Of what a block adds.
  float* sums = nullptr;  // Where it adds it: `values`, or other rows of that shape.

  [[nodiscard]] float* row(std::int64_t index) const { return values + index * hidden_size; }
  [[nodiscard]] Destination destination(float weight = 1) const {
    return {sums, hidden_size, scale * weight, true};
  }

  // A norm without a gain leaves the rows as they are.
  void normalize_into(const Machine& machine, const Norm& norm, Inputs& inputs) const;

  // Norms the rows into `inputs`, and multiplies them by the matrices, side by side.
  void project_normalized(const Machine& machine, const Norm& norm, Inputs& inputs,
                          std::span<const PackedLinear> linears, const Destination& first) const;
};

}  // namespace moerun::cpu
