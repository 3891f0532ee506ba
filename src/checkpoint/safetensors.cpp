#include "checkpoint/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "base/json_limits.h"
#include "base/lfs_pointer.h"
#include "checkpoint/weight_files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kLengthBytes = 8;

// More than padding rows, or a zeroed projection of an 8B model, and quick to read.
constexpr std::uint64_t kMaxZeroTailBytes = 128 << 20;

template <class... Args>
[[noreturn]] void reject(const std::string& file, fmt::format_string<Args...> fault,
                         Args&&... args) {
  fail("{} {}. Download it again", file, fmt::format(fault, std::forward<Args>(args)...));
}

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
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  auto operator<=>(const Extent&) const = default;
};

// Fills in the tensor's type and shape, and returns where its bytes lie after the header.
Extent read_entry(const Json& entry, Tensor& tensor) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !holds_sizes(entry, "shape") ||
      !holds_sizes(entry, "data_offsets") || entry["data_offsets"].size() != 2) {
    reject(tensor.file, "is damaged: tensor {} lacks a valid dtype, shape or data_offsets",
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
      reject(tensor.file, "is damaged: the shape of tensor {} is too large", tensor.name);
    }
  }
  const Extent extent{entry["data_offsets"][0].get<std::uint64_t>(),
                      entry["data_offsets"][1].get<std::uint64_t>()};
  if (extent.end < extent.begin || bits % 8 != 0 || extent.end - extent.begin != bits / 8) {
    reject(tensor.file, "is damaged: tensor {} needs {} bytes, but its offsets are {} and {}",
           tensor.name, static_cast<double>(bits) / 8, extent.begin, extent.end);
  }
  return extent;
}

std::string_view header_text(const std::string& file, std::string_view bytes) {
  refuse_lfs_pointer(bytes, file);
  if (bytes.starts_with("GGUF")) {
    refuse_gguf(file);
  }
  if (bytes.size() < kLengthBytes) {
    reject(file, "is cut short: it has {} bytes", bytes.size());
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length == 0) {
    reject(file, "starts with zeros, as an unfinished download does");
  }
  if (length > kMaxJsonBytes) {
    reject(file, "is not a safetensors file, or its header is longer than {} MB",
           kMaxJsonBytes / 1'000'000);
  }
  if (length > bytes.size() - kLengthBytes) {
    reject(file, "is cut short: it ends inside its header");
  }
  return bytes.substr(kLengthBytes, length);
}

Json parse_header(const std::string& file, std::string_view text) {
  try {
    Json header = parse_json(text, "its header");
    if (!header.is_object()) {
      fail("its header is no JSON object");
    }
    return header;
  } catch (const Error& error) {
    reject(file, "is not a safetensors file: {}", error.what());
  }
}

// Where the zeros that end the data begin.
std::uint64_t start_of_zero_tail(const std::string& file, std::string_view data) {
  const std::uint64_t first = data.size() - std::min<std::uint64_t>(data.size(), kMaxZeroTailBytes);
  const std::size_t last = data.substr(first).find_last_not_of('\0');
  if (last == data.npos && first > 0) {
    refuse_zero_tail(file, fmt::format("for over {} MiB", kMaxZeroTailBytes >> 20));
  }
  return last == data.npos ? 0 : first + last + 1;
}

void release(const std::uint8_t* start, std::uint64_t bytes) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(start) % getpagesize();
  madvise(const_cast<std::uint8_t*>(start - lead), lead + bytes, MADV_DONTNEED);
}

std::shared_ptr<const std::uint8_t> map_bytes(const fs::path& path, std::uint64_t size) {
  if (size == 0) {
    return nullptr;  // mmap refuses that length.
  }
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  }
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int reason = errno;
  close(descriptor);
  if (address == MAP_FAILED) {
    fail("cannot map {}: {}", path.string(), std::generic_category().message(reason));
  }
  const auto unmap = [address, size](const std::uint8_t*) { munmap(address, size); };
  return {static_cast<const std::uint8_t*>(address), unmap};
}

Tensors map_file(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) {
    reject(path, "is missing");
  }
  if (error) {
    fail("cannot read {}: {}", path.string(), error.message());
  }
  const std::shared_ptr<const std::uint8_t> bytes = map_bytes(path, size);
  Tensors tensors = read_tensors(path, bytes, size);
  release(bytes.get(), size);
  return tensors;
}

}  // namespace

void Tensor::release_pages() const {
  release(data.get(), bytes);
}

Tensors read_tensors(const std::string& file, const std::shared_ptr<const std::uint8_t>& bytes,
                     std::uint64_t size) {
  const std::string_view whole(reinterpret_cast<const char*>(bytes.get()), size);
  const std::string_view text = header_text(file, whole);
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
  std::uint64_t end = 0;
  for (const auto& [extent, tensor] : placed) {
    if (extent.begin != end) {
      reject(file, "is damaged: tensor {} {}", tensor->name,
             extent.begin < end ? "overlaps another" : "has a gap before it");
    }
    end = extent.end;
  }
  const std::uint64_t data_start = kLengthBytes + text.size();
  if (data_start + end != size) {
    reject(file, "is {}: it has {} bytes, and its header calls for {}",
           size < data_start + end ? "cut short" : "too long", size, data_start + end);
  }
  const std::uint64_t zeros_start = start_of_zero_tail(file, whole.substr(data_start));
  for (const auto& [extent, tensor] : placed) {
    tensor->data = {bytes, bytes.get() + data_start + extent.begin};
    tensor->bytes = extent.end - extent.begin;
    tensor->tail_zeros = extent.end - std::clamp(zeros_start, extent.begin, extent.end);
  }
  return tensors;
}

Tensors map_tensors(const fs::path& folder) {
  const WeightFiles files = choose_weight_files(names_in(folder), folder);
  Tensors tensors;
  for (const std::string& name : files.names) {
    Tensors own = map_file(folder / name);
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
      reject(file, "lacks tensor {}, which {} places there", tensor, kWeightIndex);
    }
  }
  return tensors;
}

void refuse_zero_tail(const std::string& file, std::string_view extent) {
  reject(file, "ends in zeros {}, as an unfinished download does", extent);
}

}  // namespace moerun
