#include "checkpoint/shard_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>
#include <string_view>

#include "base/thread_pool.h"
#include "checkpoint/output_file.h"
#include "checkpoint/weight_files.h"

namespace moerun {
namespace {

using Table = nlohmann::json;
using Shard = std::span<const OutputTensor>;

constexpr int kValuesPerTask = 1 << 20;

const char* type_name(FloatType type) {
  constexpr std::array kNames{"F32", "F16", "BF16"};
  return kNames.at(static_cast<int>(type));
}

// One of a matrix's arrays, as the header describes it.
struct Part {
  std::string name;
  const char* type;
  std::int64_t row_elements;
  std::int64_t row_bytes;
};

// Codes, scales and biases, as far as the format has them.
std::vector<Part> parts_of(const OutputTensor& tensor) {
  const Format& format = tensor.values->format();
  const int columns = tensor.values->columns();
  const std::int64_t code_bytes = format.code_bytes(columns);
  if (format.encoding == Encoding::floats) {
    const char* const type = tensor.type != nullptr ? tensor.type : type_name(format.type);
    return {{tensor.name, type, tensor.shape.back(), code_bytes}};
  }
  const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
  const char* const scale_type = format.has_byte_scales() ? "U8" : type_name(format.type);
  const int groups = columns / format.group;
  std::vector<Part> parts{{tensor.name, "U32", code_bytes / 4, code_bytes},
                          {module + ".scales", scale_type, groups, format.scale_bytes(columns)}};
  if (format.encoding == Encoding::affine) {
    parts.push_back({module + ".biases", scale_type, groups, format.bias_bytes(columns)});
  }
  return parts;
}

std::vector<Shard> split(Shard tensors, std::int64_t shard_bytes) {
  std::vector<Shard> shards;
  while (!tensors.empty()) {
    std::size_t count = 1;
    std::int64_t bytes = tensors[0].values->bytes();
    for (; count < tensors.size(); ++count) {
      bytes += tensors[count].values->bytes();
      if (bytes > shard_bytes) {
        break;
      }
    }
    shards.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return shards;
}

// With its length before it, and padded so that the data is aligned.
std::string header_of(Shard shard) {
  Table header = {{"__metadata__", {{"format", "mlx"}}}};
  std::int64_t offset = 0;
  for (const OutputTensor& tensor : shard) {
    for (const Part& part : parts_of(tensor)) {
      TensorShape shape = tensor.shape;
      shape.back() = part.row_elements;
      const std::int64_t end =
          offset + part.row_bytes * tensor.values->experts() * tensor.values->rows();
      header[part.name] = {{"dtype", part.type}, {"shape", shape}, {"data_offsets", {offset, end}}};
      offset = end;
    }
  }
  std::string text = header.dump();
  const auto length = round_up<std::uint64_t>(text.size(), 8);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

void write_tensor(const OutputTensor& tensor, const OutputFile& file, std::int64_t offset,
                  ThreadPool& pool) {
  const Matrix& matrix = *tensor.values;
  const std::vector<Part> parts = parts_of(tensor);
  const int task_rows = std::min(ceil_div(kValuesPerTask, matrix.columns()), matrix.rows());
  const std::int64_t tasks_per_expert = ceil_div(matrix.rows(), task_rows);
  pool.parallel_for(matrix.experts() * tasks_per_expert, [&](std::int64_t task, int /*thread*/) {
    const int expert = static_cast<int>(task / tasks_per_expert);
    const int first_row = static_cast<int>(task % tasks_per_expert) * task_rows;
    const int count = std::min(task_rows, matrix.rows() - first_row);
    std::array<std::vector<std::uint8_t>, 3> arrays;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      arrays.at(i).resize(count * parts[i].row_bytes);
    }
    matrix.read_rows(expert, first_row, count,
                     {arrays[0].data(), arrays[1].data(), arrays[2].data()});
    std::int64_t start = offset;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const std::int64_t row_bytes = parts[i].row_bytes;
      file.write_at(start + (std::int64_t{expert} * matrix.rows() + first_row) * row_bytes,
                    {reinterpret_cast<const char*>(arrays.at(i).data()), arrays.at(i).size()});
      start += row_bytes * matrix.experts() * matrix.rows();
    }
  });
}

}  // namespace

void write_shards(const std::filesystem::path& folder, const std::vector<OutputTensor>& tensors,
                  const WriteProgress& progress, std::int64_t shard_bytes) {
  // mlx-lm reads every model*.safetensors, and would take a model with these tensors for one that
  // it has yet to convert.
  std::vector<OutputTensor> ordered = tensors;
  const Shard draft_head = std::ranges::stable_partition(
      ordered, [](const OutputTensor& tensor) { return !tensor.name.starts_with("mtp."); });
  std::vector<Shard> shards =
      split(Shard(ordered).first(ordered.size() - draft_head.size()), shard_bytes);
  std::vector<std::string> names;
  names.reserve(shards.size() + 1);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    names.push_back(shards.size() == 1 && draft_head.empty()
                        ? kSingleWeights
                        : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size()));
  }
  if (!draft_head.empty()) {
    shards.push_back(draft_head);
    names.emplace_back("mtp.safetensors");
  }
  ThreadPool pool;
  Table index;
  std::int64_t written = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string& name = names[i];
    const OutputFile file(folder / name, IfExists::fail);
    const std::string header = header_of(shards[i]);
    file.write_at(0, header);
    std::int64_t offset = std::ssize(header);
    for (const OutputTensor& tensor : shards[i]) {
      progress(tensor.name, written);
      write_tensor(tensor, file, offset, pool);
      offset += tensor.values->bytes();
      written += tensor.values->bytes();
      for (const Part& part : parts_of(tensor)) {
        index["weight_map"][part.name] = name;
      }
    }
    file.sync();
  }
  index["metadata"]["total_size"] = written;
  write_new_file(folder / kWeightIndex, index.dump(2) + "\n");
}

}  // namespace moerun
