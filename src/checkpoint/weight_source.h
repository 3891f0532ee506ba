// How a model asks for its weights. Files, quantize-on-load and random weights all answer.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/matrix.h"

namespace moerun {

// What a weight does. It picks formats and the sizes of random values, and tells if zeros are sane.
enum class Role : std::uint8_t {
  embedding,
  head,
  query,
  key,
  value,
  mixer_output,
  router,
  gate,
  up,
  down,
  norm,
  query_norm,
  final_norm,
  sinks,
  ngram_table,
};

// The same matrix under another module's name.
struct OtherModule {
  std::string module;
};

enum class RowShare : std::uint8_t { all, first_half, second_half, even, odd };

// Some or all of the rows of one tensor of floats, [experts, rows, columns]. `tensor`_blocks and
// `tensor`_scales stand in for it in MXFP4, and `tensor`_bias is its bias.
struct FusedStack {
  std::string tensor;
  RowShare share = RowShare::all;
  bool transposed = false;  // The floats are [experts, columns, rows]. Blocks never are.
};

// One module for each expert, named `list`.N.`projection`; or else the stack that transformers
// merges them into.
struct ModulePerExpert {
  std::string list;
  std::string projection;
  FusedStack merged = {};
};

using Layout = std::variant<std::monostate, OtherModule, ModulePerExpert, FusedStack>;

struct LinearRequest {
  std::string scope;   // Goes before every name here: "model.layers.3.", or nothing.
  std::string module;  // As MLX names it.
  MatrixShape shape;
  Role role = Role::head;
  bool biased = false;
  Layout fallback = {};      // Where it is, if not under `module`. Experts always have one.
  bool stays_float = false;  // MLX cannot load it quantized.

  [[nodiscard]] std::string name() const { return scope + module; }
  [[nodiscard]] bool stacked() const {
    return std::holds_alternative<ModulePerExpert>(fallback) ||
           std::holds_alternative<FusedStack>(fallback);
  }
};

struct VectorRequest {
  std::string tensor;
  int size = 0;
  Role role = Role::norm;
  // If not 0, the values are the taps of a depthwise convolution. They are stored as [channels, 1,
  // width], or by MLX as [channels, width, 1], in the same order.
  int convolution_width = 0;
  bool is_centred = false;  // A norm's gain that is stored less one, and so may be all zeros.
};

struct IntegerRequest {
  std::string tensor;
  std::vector<std::int64_t> made_up;  // What random weights give. A file must hold as many.
};

// What a source's files have arranged otherwise than MLX does, and the source cannot undo.
struct StoredOrder {
  bool splits_gate_and_up = false;  // Even where MLX has them in one matrix.
  bool cycles_key_heads = false;    // As DeltaRule::cycles_keys.
  bool splits_qkv_and_z = false;    // Of a delta rule, and with the rows in plain order.
  bool splits_indexer = false;      // Into q_proj and k_proj.
};

class WeightSource {
 public:
  WeightSource() = default;
  virtual ~WeightSource() = default;
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;

  // What these return outlives the source. An Error names the tensor at fault.
  virtual Linear linear(const LinearRequest& request) = 0;
  virtual std::vector<float> vector(const VectorRequest& request) = 0;
  virtual std::vector<std::int64_t> integers(const IntegerRequest& request) = 0;

  // Says that the model has no use for this module, which a file may hold all the same.
  virtual void skip(const std::string& /*module*/) {}

  [[nodiscard]] virtual StoredOrder order() const { return {}; }
};

}  // namespace moerun
