#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "base/lfs_pointer.h"
#include "checkpoint/damage.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/gguf/types.h"

namespace moerun::gguf {
namespace {

constexpr std::uint32_t kMaxDimensions = 4;
constexpr std::int64_t kMaxValues = std::int64_t{1} << 50;

void read_magic(Cursor& cursor) {
  const std::string head = cursor.bytes().head(64);
  refuse_lfs_pointer(head, cursor.file());
  if (const std::string_view magic = cursor.take(kMagic.size()); magic != kMagic) {
    refuse_damaged(cursor.file(), "{}",
                   magic.find_first_not_of('\0') == magic.npos
                       ? "starts with zeros, as an unfinished download does"
                       : "is not a GGUF file");
  }
  // Version 3 differs from 2 only in that it may be big-endian.
  const auto version = cursor.number<std::uint32_t>();
  if (version == 3U << 24) {
    fail("{} is big-endian, which is not supported", cursor.file());
  }
  if (version != 2 && version != 3) {
    fail("{} has version {} of GGUF, and moerun reads 2 and 3", cursor.file(), version);
  }
}

// Files that often lie beside a model.
void refuse_other_kinds(const Metadata& metadata) {
  const Config& keys = metadata.keys();
  const auto kind = keys.get<std::string>("general.type", "model");
  if (kind == "mmproj" || keys.get<std::string>("general.architecture", "") == "clip") {
    fail(
        "{} is a mmproj file, which holds a model's vision or audio part. Give the model's own "
        "file",
        keys.file());
  }
  if (kind == "adapter" || kind == "imatrix") {
    fail("{} is an {}, and not a model. Give the model's own file", keys.file(), kind);
  }
  if (metadata.has_key_under("prism.hadamard.")) {
    fail("{} has rotated weights (prism.hadamard), which are not supported", keys.file());
  }
}

struct Entry {
  Tensor tensor;
  std::int64_t offset = 0;  // From the start of the data.
  std::int64_t bytes = 0;
};

Entry read_entry(Cursor& cursor) {
  Entry entry;
  Tensor& tensor = entry.tensor;
  tensor.name = cursor.text();
  tensor.file = cursor.file();
  const auto refuse = [&](std::string_view fault) {
    refuse_damaged(tensor.file, "is damaged: tensor {:.100} has {}", tensor.name, fault);
  };
  const auto dimensions = cursor.number<std::uint32_t>();
  if (tensor.name.empty() || dimensions > kMaxDimensions) {
    refuse("no name, or more than 4 dimensions");
  }
  std::int64_t values = 1;
  for (std::uint32_t i = 0; i < dimensions; ++i) {
    const auto size = cursor.number<std::int64_t>();
    if (size < 0 || size > std::numeric_limits<int>::max() ||
        __builtin_mul_overflow(values, size, &values) || values > kMaxValues) {
      refuse("too large a shape");
    }
    tensor.shape.insert(tensor.shape.begin(), size);
  }
  tensor.shape.resize(std::max(dimensions, 1U), 1);
  const auto id = cursor.number<std::uint32_t>();
  const Type* const type = find_type(id);
  if (type == nullptr) {
    fail(
        "{}: tensor {:.100} has {}, which is not supported. Use another of the model's files, "
        "such as Q4_K_M",
        tensor.file, tensor.name, unsupported_type_text(id));
  }
  if (tensor.shape.back() % type->block_weights != 0) {
    refuse(fmt::format("rows of {}, which are not whole blocks of {}", tensor.shape.back(),
                       type->name));
  }
  tensor.type = type->name;
  entry.bytes = type->bytes_of(values);
  entry.offset = cursor.number<std::int64_t>();
  if (entry.offset < 0 || entry.offset > kMaxValues) {
    refuse("too large an offset");
  }
  return entry;
}

Tensors read_tensors(Cursor& cursor, std::int64_t count, std::int64_t alignment) {
  const std::string& file = cursor.file();
  std::vector<Entry> entries;
  entries.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    entries.push_back(read_entry(cursor));
  }
  if (entries.empty()) {
    return {};
  }
  std::ranges::sort(entries, {}, [](const Entry& one) { return std::pair(one.offset, one.bytes); });
  std::int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.offset != round_up(end, alignment)) {
      refuse_damaged(file, "is damaged: tensor {:.100} {}", entry.tensor.name,
                     entry.offset < end ? "overlaps another" : "has a gap before it");
    }
    end = entry.offset + entry.bytes;
  }
  // A badly resumed download has spare bytes, and its weights are moved.
  const std::int64_t start = round_up(cursor.offset(), alignment);
  if (const std::int64_t size = cursor.bytes().size();
      size < start + end || size > start + round_up(end, alignment)) {
    refuse_damaged(file, "is {}: it has {} bytes, and its header calls for {}",
                   size < start + end ? "cut short" : "too long", size, start + end);
  }
  const auto home = std::make_shared<FileData>(file, cursor.bytes().part(start, end));
  Tensors tensors;
  for (auto& [tensor, offset, bytes] : entries) {
    home->place(tensor, offset, bytes);
    if (!tensors.try_emplace(tensor.name, tensor).second) {
      refuse_damaged(file, "is damaged: it has tensor {:.100} twice", tensor.name);
    }
  }
  return tensors;
}

File read_part(const std::string& name, const Opener& open_part) {
  Cursor cursor(name, open_part(name));
  read_magic(cursor);
  const std::int64_t tensors = cursor.count(kMaxTensors, "tensors");
  const std::int64_t keys = cursor.count(kMaxKeys, "keys");
  File part{Metadata(cursor, keys), {}};
  refuse_other_kinds(part.metadata);
  const int alignment = part.keys().size("general.alignment", 32);
  if (!std::has_single_bit(static_cast<unsigned>(alignment))) {
    part.keys().reject("general.alignment", "it must be a power of two");
  }
  part.tensors = read_tensors(cursor, tensors, alignment);
  return part;
}

void require_place(const File& part, int index, int count) {
  const Config& keys = part.keys();
  if (keys.get<int>("split.no", 0) != index || keys.get<int>("split.count", 0) != count) {
    refuse_damaged(part.name(), "is not part {} of {}, as its name says", index + 1, count);
  }
}

}  // namespace

File File::open(const std::string& name, const Opener& open_part) {
  File given = read_part(name, open_part);
  const int count = given.keys().get<int>("split.count", 0);
  if (count <= 1) {
    return given;
  }
  const std::vector<std::string> names = part_names(name);
  if (std::ssize(names) != count) {
    fail("{} is one of a model's {} parts, which must be named as in NAME-00001-of-{:05}.gguf",
         name, count, count);
  }
  File whole = name == names[0] ? std::move(given) : read_part(names[0], open_part);
  require_place(whole, 0, count);
  for (int index = 1; index < count; ++index) {
    File part = read_part(names[index], open_part);
    require_place(part, index, count);
    whole.tensors.merge(part.tensors);
    if (!part.tensors.empty()) {
      refuse_damaged(part.name(), "has tensor {:.100}, which an earlier part has too",
                     part.tensors.begin()->first);
    }
  }
  if (const int all = static_cast<int>(whole.tensors.size());
      whole.keys().get<int>("split.tensors.count", all) != all) {
    whole.keys().reject("split.tensors.count",
                        fmt::format("the parts have {}. Check that they are of one model", all));
  }
  return whole;
}

std::string File::architecture() const {
  return keys().get<std::string>("general.architecture");
}

}  // namespace moerun::gguf
