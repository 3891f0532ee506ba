#include "checkpoint/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

// These objects have tens of thousands of keys, too many for Json's linear look-ups. Nothing here
// copies or prints a value, so their depth is harmless.
using Table = nlohmann::json;

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct MappedFile {
  std::string path;
  std::shared_ptr<const std::uint8_t> bytes;
  std::uint64_t size = 0;

  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes.get()), size};
  }
};

MappedFile map_file(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) {
    fail("cannot read {}: {}", path.string(), error.message());
  }
  if (size < kLengthBytes) {
    fail("{} is cut short: it has {} bytes", path.string(), size);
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
  return {path.string(), {static_cast<const std::uint8_t*>(address), unmap}, size};
}

// 0 for a type that we do not know.
std::uint64_t element_bytes(std::string_view type) {
  static const std::map<std::string_view, std::uint64_t> sizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},     {"I32", 4},
      {"F32", 4},  {"U64", 8}, {"I64", 8}, {"F64", 8}};
  const auto found = sizes.find(type);
  return found == sizes.end() ? 0 : found->second;
}

bool holds_sizes(const Table& entry, const char* key) {
  const auto is_size = [](const Table& value) {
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
Extent read_entry(const Table& entry, Tensor& tensor) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !holds_sizes(entry, "shape") ||
      !holds_sizes(entry, "data_offsets") || entry["data_offsets"].size() != 2) {
    fail("{}: tensor {} lacks a valid dtype, shape or data_offsets", tensor.file, tensor.name);
  }
  tensor.type = entry["dtype"].get<std::string>();
  tensor.shape = entry["shape"].get<TensorShape>();
  std::uint64_t bytes = element_bytes(tensor.type);
  if (bytes == 0) {
    fail("{}: tensor {} has the unsupported type {}", tensor.file, tensor.name, tensor.type);
  }
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      fail("{}: the shape of tensor {} is too large", tensor.file, tensor.name);
    }
  }
  const Extent extent{entry["data_offsets"][0].get<std::uint64_t>(),
                      entry["data_offsets"][1].get<std::uint64_t>()};
  if (extent.end < extent.begin || extent.end - extent.begin != bytes) {
    fail("{}: tensor {} needs {} bytes, but its offsets are {} and {}", tensor.file, tensor.name,
         bytes, extent.begin, extent.end);
  }
  return extent;
}

std::string_view header_of(const MappedFile& file) {
  if (file.text().starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights: run `git lfs pull` there", file.path);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.bytes.get(), sizeof length);
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file", file.path);
  }
  if (length > file.size - kLengthBytes) {
    fail("{} is cut short: it ends inside its header", file.path);
  }
  return file.text().substr(kLengthBytes, length);
}

void add_file(const fs::path& path, Tensors& tensors) {
  const MappedFile file = map_file(path);
  const std::string_view text = header_of(file);
  const Table header = Table::parse(text, nullptr, false);
  if (!header.is_object()) {
    fail("{} is not a safetensors file: its header is no JSON object", file.path);
  }
  const std::uint64_t data_start = kLengthBytes + text.size();
  std::vector<std::pair<Extent, Tensor*>> placed;
  for (const auto& [name, entry] : header.get_ref<const Table::object_t&>()) {
    if (name == "__metadata__") {
      continue;
    }
    const auto [found, is_new] = tensors.try_emplace(name, Tensor{name, file.path, {}, {}, {}});
    if (!is_new) {
      fail("tensor {} is in both {} and {}", name, found->second.file, file.path);
    }
    placed.emplace_back(read_entry(entry, found->second), &found->second);
  }
  std::ranges::sort(placed);
  if (!placed.empty() && placed.back().first.end > file.size - data_start) {
    fail("{} is cut short: it has {} of {} bytes", file.path, file.size,
         data_start + placed.back().first.end);
  }
  std::uint64_t taken = 0;
  for (const auto& [extent, tensor] : placed) {
    if (extent.begin < taken || extent.end > placed.back().first.end) {
      fail("{}: tensor {} overlaps another", file.path, tensor->name);
    }
    taken = extent.end;
    tensor->data = {file.bytes, file.bytes.get() + data_start + extent.begin};
    tensor->bytes = extent.end - extent.begin;
  }
}

Tensors map_indexed(const fs::path& index_path) {
  const Table index = Table::parse(read_file(index_path), nullptr, false);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    fail("{} is not JSON with a weight_map", index_path.string());
  }
  Tensors tensors;
  std::set<fs::path> mapped;
  for (const auto& [name, value] : index["weight_map"].get_ref<const Table::object_t&>()) {
    if (!value.is_string()) {
      fail("{} has no file name for tensor {}", index_path.string(), name);
    }
    // Only the name is judged: the hub cache's files are links that do lead out of the folder.
    const fs::path file = fs::path(value.get<std::string>()).lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      fail("{} names '{}', which is outside its folder", index_path.string(), file.string());
    }
    const fs::path path = index_path.parent_path() / file;
    if (mapped.insert(path).second) {
      add_file(path, tensors);
    }
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.file != path.string()) {
      fail("{} lacks tensor {}, which {} places there", path.string(), name, index_path.string());
    }
  }
  return tensors;
}

// A shard's name tells how many there are, so a gap can be named without an index.
void add_sibling_shards(const std::string& name, std::set<std::string>& names) {
  constexpr std::string_view kPattern = "model-00000-of-00000.safetensors";
  const auto fits = [](char found, char pattern) {
    return pattern == '0' ? found >= '0' && found <= '9' : found == pattern;
  };
  if (!std::ranges::equal(name, kPattern, fits)) {
    return;
  }
  // Numbering starts at 1, except in gpt-oss, where it starts at 0 and ends at the same number.
  const int count = std::stoi(name.substr(kPattern.rfind('-') + 1));
  for (int shard = 1; shard <= count; ++shard) {
    names.insert(fmt::format("model-{:05}-of-{:05}.safetensors", shard, count));
  }
}

std::set<std::string> unindexed_files(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with("model") && name.ends_with(".safetensors") && names.insert(name).second) {
      add_sibling_shards(name, names);
    }
  }
  if (error) {
    fail("cannot read {}: {}", folder.string(), error.message());
  }
  if (names.empty()) {
    fail("{} is missing, and there are no shards of it; only safetensors weights are read",
         (folder / kSingleFile).string());
  }
  return names;
}

}  // namespace

void Tensor::release_pages() const {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(data.get()) % getpagesize();
  madvise(const_cast<std::uint8_t*>(data.get() - lead), lead + bytes, MADV_DONTNEED);
}

Tensors map_tensors(const fs::path& folder) {
  const auto present = [&folder](std::string_view name) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(folder / name, ignored));
  };
  // As in transformers, a single file wins over an index, which conversions often leave stale.
  Tensors tensors;
  if (present(kSingleFile)) {
    add_file(folder / kSingleFile, tensors);
  } else if (present(kIndexFile)) {
    tensors = map_indexed(folder / kIndexFile);
  } else {
    for (const std::string& name : unindexed_files(folder)) {
      add_file(folder / name, tensors);
    }
  }
  return tensors;
}

}  // namespace moerun
