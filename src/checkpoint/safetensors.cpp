#include "checkpoint/safetensors.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "base/json_limits.h"
#include "base/lfs_pointer.h"
#include "checkpoint/damage.h"
#include "checkpoint/weight_files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kLengthBytes = 8;

// 0 for a type that the format lacks.
std::uint64_t element_bits(std::string_view type) {
  static const std::map<std::string_view, std::uint64_t> sizes = {
      {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},    {"BF16", 16},
      {"U32", 32},        {"I32", 32},    {"F32", 32},    {"U64", 64},    {"I64", 64},
      {"F64", 64},        {"C64", 64}};
  const auto found = sizes.find(type);
  return found == sizes.end() ? 0 : found->second;
}

bool holds_sizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  return entry.contains(key) && entry[key].is_array() &&
         std::all_of(entry[key].begin(), entry[key].end(), is_size);
}

struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  auto operator<=>(const Extent&) const = default;
};

// Fills in the tensor's type and shape, and returns where its bytes lie after the header.
Extent read_entry(const Json& entry, Tensor& tensor) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !holds_sizes(entry, "shape") ||
      !holds_sizes(entry, "data_offsets") || entry["data_offsets"].size() != 2) {
    refuse_damaged(tensor.file, "is damaged: tensor {} lacks a valid dtype, shape or data_offsets",
                   tensor.name);
  }
  tensor.type = entry["dtype"].get<std::string>();
  tensor.shape = entry["shape"].get<TensorShape>();
  std::uint64_t bits = element_bits(tensor.type);
  if (bits == 0) {
    fail("{}: tensor {} has the unknown type {}. Use a checkpoint in BF16, F16 or F32", tensor.file,
         tensor.name, tensor.type);
  }
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) {
      refuse_damaged(tensor.file, "is damaged: the shape of tensor {} is too large", tensor.name);
    }
  }
  const Extent extent{entry["data_offsets"][0].get<std::int64_t>(),
                      entry["data_offsets"][1].get<std::int64_t>()};
  if (extent.end < extent.begin || bits % 8 != 0 ||
      std::cmp_not_equal(extent.end - extent.begin, bits / 8)) {
    refuse_damaged(tensor.file,
                   "is damaged: tensor {} needs {} bytes, but its offsets are {} and {}",
                   tensor.name, static_cast<double>(bits) / 8, extent.begin, extent.end);
  }
  return extent;
}

std::string header_text(const std::string& file, const StoredBytes& bytes) {
  const std::string head = bytes.head(64);
  refuse_lfs_pointer(head, file);
  if (head.starts_with("GGUF")) {
    fail("{} is GGUF, despite its name. Give the file itself as the model", file);
  }
  if (bytes.size() < kLengthBytes) {
    refuse_damaged(file, "is cut short: it has {} bytes", bytes.size());
  }
  std::uint64_t length = 0;
  bytes.read(0, sizeof length, &length);
  if (length == 0) {
    refuse_damaged(file, "starts with zeros, as an unfinished download does");
  }
  if (length > kMaxJsonBytes) {
    refuse_damaged(file, "is not a safetensors file, or its header is longer than {} MB",
                   kMaxJsonBytes / 1'000'000);
  }
  if (std::cmp_greater(length, bytes.size() - kLengthBytes)) {
    refuse_damaged(file, "is cut short: it ends inside its header");
  }
  return bytes.text(kLengthBytes, static_cast<std::int64_t>(length));
}

Json parse_header(const std::string& file, std::string_view text) {
  try {
    Json header = parse_json(text, "its header");
    if (!header.is_object()) {
      fail("its header is no JSON object");
    }
    return header;
  } catch (const Error& error) {
    refuse_damaged(file, "is not a safetensors file: {}", error.what());
  }
}

}  // namespace

Tensors read_tensors(const std::string& file, const StoredBytes& bytes) {
  const std::string text = header_text(file, bytes);
  const Json header = parse_header(file, text);
  Tensors tensors;
  std::vector<std::pair<Extent, Tensor*>> placed;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") {
      Tensor& tensor = tensors[name] = Tensor{name, file, {}, {}, {}};
      placed.emplace_back(read_entry(entry, tensor), &tensor);
    }
  }
  std::ranges::sort(placed, {}, &std::pair<Extent, Tensor*>::first);
  // The format allows no spare bytes. A badly resumed download has some, and its weights are moved.
  std::int64_t end = 0;
  for (const auto& [extent, tensor] : placed) {
    if (extent.begin != end) {
      refuse_damaged(file, "is damaged: tensor {} {}", tensor->name,
                     extent.begin < end ? "overlaps another" : "has a gap before it");
    }
    end = extent.end;
  }
  const std::int64_t data_start = kLengthBytes + std::ssize(text);
  const StoredBytes data = bytes.part(data_start, bytes.size() - data_start);
  if (data.size() != end) {
    refuse_damaged(file, "is {}: it has {} bytes, and its header calls for {}",
                   data.size() < end ? "cut short" : "too long", bytes.size(),
                   static_cast<std::uint64_t>(end) + data_start);
  }
  const auto home = std::make_shared<FileData>(file, data);
  for (const auto& [extent, tensor] : placed) {
    home->place(*tensor, extent.begin, extent.end - extent.begin);
  }
  return tensors;
}

Tensors open_tensors(const fs::path& folder) {
  const WeightFiles files = choose_weight_files(names_in(folder), folder);
  Tensors tensors;
  for (const std::string& name : files.names) {
    Tensors own = read_tensors(folder / name, StoredBytes::of_file(folder / name));
    tensors.merge(own);
    if (!own.empty()) {
      const Tensor& twice = own.begin()->second;
      fail("tensor {} is in both {} and {}. Move away the file that does not belong to the model",
           twice.name, tensors.at(twice.name).file, twice.file);
    }
  }
  for (const auto& [tensor, name] : files.places) {
    const std::string file = folder / name;
    if (const auto found = tensors.find(tensor);
        found == tensors.end() || found->second.file != file) {
      refuse_damaged(file, "lacks tensor {}, which {} places there", tensor, kWeightIndex);
    }
  }
  return tensors;
}

}  // namespace moerun
