#include "checkpoint/gguf/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/parse_number.h"
#include "checkpoint/damage.h"

namespace moerun::gguf {
namespace {

[[noreturn]] void reject_shape(const Tensor& tensor, std::string_view expected) {
  fail("{}: tensor {} has shape [{}], but the metadata calls for {}", tensor.file, tensor.name,
       fmt::join(tensor.shape, ", "), expected);
}

// Converters drop sizes of one, or add them.
TensorShape squeezed(TensorShape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

Weights::Weights(const File& file, const Translation& translation)
    : file_(file), translation_(translation) {}

StoredOrder Weights::order() const {
  return {.splits_gate_and_up = true,
          .cycles_key_heads = translation_.cycles_key_heads,
          .splits_qkv_and_z = translation_.splits_qkv_and_z,
          .splits_indexer = true};
}

Linear Weights::linear(const LinearRequest& request) {
  const MatrixShape& shape = request.shape;
  const Found weight = find(request.name(), request.stacked(), {".weight"});
  const BlockRows rows = take_rows(weight, request, /*is_bias=*/false);
  check_written(*weight.tensor, request.role);
  std::vector<float> scales;
  if (const auto scale = file_.tensors.find(weight.place.name + ".scale");
      scale != file_.tensors.end() && weight.tensor->type == "NVFP4") {
    const bool is_shared = value_count(scale->second.shape) == 1;
    scales = take_values(scale->second, is_shared ? 1 : shape.experts);
    scales.resize(shape.experts, scales[0]);
  }
  Linear result{block_matrix(weight.tensor->name, shape, *weight.tensor, rows, scales), {}};
  if (request.biased) {
    const Found bias = find(request.name(), request.stacked(), {".bias"});
    const BlockRows places = take_rows(bias, request, /*is_bias=*/true);
    const std::vector<float> values = values_of(*bias.tensor);
    for (int expert = 0; expert < shape.experts; ++expert) {
      for (int row = 0; row < shape.rows; ++row) {
        result.bias.push_back(values[places.selection.index(expert, places.stored(row))]);
      }
    }
  }
  return result;
}

std::vector<float> Weights::vector(const VectorRequest& request) {
  const std::string_view name = request.tensor;
  const std::string_view module = name.substr(0, name.rfind('.'));
  const Found found = name.ends_with(".weight") ? find(module, false, {".weight"})
                      : name.ends_with(".bias") ? find(module, false, {".bias"})
                                                : find(name, false, {"", ".bias", ".weight"});
  const Tensor& tensor = *found.tensor;
  std::vector<float> values = take_values(tensor, request.size);
  if (name.ends_with("norm.weight")) {
    check_written(tensor, request.role);
  } else if (name.ends_with(".A_log")) {
    for (float& value : values) {
      if (!(value <= 0)) {
        fail("{}: tensor {} holds {}, but a decay is never above zero", tensor.file, tensor.name,
             value);
      }
      value = std::log(-value);
    }
  } else if (name.ends_with(".per_expert_scale")) {
    // Beside NVFP4 experts this is their own scale, which `linear` applies.
    const auto down = file_.tensors.find(tensor.name.substr(0, tensor.name.rfind('.')) + ".weight");
    if (down != file_.tensors.end() && down->second.type == "NVFP4") {
      std::ranges::fill(values, 1.0F);
    }
  }
  return values;
}

// These are metadata.
std::vector<std::int64_t> Weights::integers(const IntegerRequest& request) {
  const std::string key = file_.architecture() + "." + key_of_integers(request.tensor);
  std::vector<std::int64_t> values = file_.metadata.integers(key);
  if (values.size() != request.made_up.size()) {
    file_.keys().reject(key,
                        fmt::format("it must be a list of {} numbers", request.made_up.size()));
  }
  return values;
}

Weights::Found Weights::find(std::string_view module, bool is_stack,
                             std::initializer_list<const char*> endings) const {
  const std::vector<Place> places =
      places_of(with_draft_head_in(translation_.layers, module), is_stack);
  for (const Place& place : places) {
    for (const char* ending : endings) {
      if (const auto found = file_.tensors.find(place.name + ending);
          found != file_.tensors.end()) {
        return {&found->second, place};
      }
    }
  }
  fail("{} has no tensor {}{}, which its metadata calls for", file_.name(),
       places.empty() ? module : places[0].name, *endings.begin());
}

BlockRows Weights::take_rows(const Found& found, const LinearRequest& request, bool is_bias) {
  const Tensor& tensor = *found.tensor;
  const std::int64_t experts = request.shape.experts;
  const std::int64_t rows = request.shape.rows;
  const std::int64_t columns = is_bias ? 1 : request.shape.columns;
  const std::int64_t stored_rows =
      found.place.is_joined ? value_count(tensor.shape) / (experts * columns) : rows;
  const int from_end = found.place.from_end;
  if (squeezed(tensor.shape) != squeezed({experts, stored_rows, columns}) ||
      (!is_bias && tensor.shape.back() != columns) || stored_rows < std::max(from_end, 1) * rows) {
    reject_shape(tensor, fmt::format("[{}]{}", fmt::join(squeezed({experts, rows, columns}), ", "),
                                     found.place.is_joined ? " as a part of it" : ""));
  }
  used_values_[&tensor] += experts * rows * columns;
  const bool turns = request.name().ends_with(".q_proj") || request.name().ends_with(".k_proj");
  const auto first = static_cast<int>(from_end == 0 ? 0 : stored_rows - from_end * rows);
  return {{stored_rows, first}, turns ? translation_.paired_head_size : 0};
}

std::vector<float> Weights::take_values(const Tensor& tensor, std::int64_t count) {
  if (value_count(tensor.shape) != count) {
    reject_shape(tensor, fmt::format("{} values", count));
  }
  used_values_[&tensor] = count;
  return values_of(tensor);
}

// Vision and audio, the draft head, which may be read in part, what the config has taken, and
// scales of activations.
bool Weights::is_for_another_part(std::string_view name) const {
  constexpr std::array kStarts = {"v.", "mm.", "a.", "mtp.", "rope_freqs.", "rope_factors_"};
  constexpr std::array kEndings = {".input_scale", ".k_scale", ".v_scale"};
  constexpr std::string_view kBlock = "blk.";
  if (name.starts_with(kBlock)) {
    const std::string_view rest = name.substr(kBlock.size());
    const int layer = parse_number<int>(rest.substr(0, rest.find('.'))).value_or(0);
    if (layer >= translation_.layers && layer < translation_.blocks) {
      return true;
    }
  }
  return std::ranges::any_of(kStarts, [&](const char* start) { return name.starts_with(start); }) ||
         std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); });
}

void Weights::check_all_used() const {
  for (const auto& [name, tensor] : file_.tensors) {
    const auto used = used_values_.find(&tensor);
    if (is_for_another_part(name)) {
      continue;
    }
    if (used == used_values_.end()) {
      fail("{}: tensor {} has no place in the model that the metadata describes", tensor.file,
           name);
    }
    if (used->second != value_count(tensor.shape)) {
      reject_shape(tensor, fmt::format("{} values", used->second));
    }
  }
}

}  // namespace moerun::gguf
