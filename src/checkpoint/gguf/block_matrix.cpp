#include "checkpoint/gguf/block_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "checkpoint/config.h"
#include "checkpoint/gguf/types.h"

namespace moerun::gguf {
namespace {

class BlockMatrix final : public Matrix {
 public:
  BlockMatrix(std::string name, MatrixShape shape, const Type& type, StoredBytes blocks,
              BlockRows rows, std::vector<float> expert_scales)
      : Matrix(std::move(name), shape,
               type.format.with_row_scales(type.format.has_row_scales || !expert_scales.empty())),
        type_(type),
        blocks_(std::move(blocks)),
        rows_(rows),
        expert_scales_(std::move(expert_scales)) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const int run = rows_.paired_head_size == 0 ? count : 1;
    for (int done = 0; done < count; done += run) {
      read_run(rows_.selection.index(expert, rows_.stored(first_row + done)), run,
               format().skip_rows(out, done, columns()));
    }
    const float scale = type_.row_scale * (expert_scales_.empty() ? 1 : expert_scales_[expert]);
    for (int row = 0; format().has_row_scales && row < count; ++row) {
      std::memcpy(out.row_scales + row * sizeof scale, &scale, sizeof scale);
    }
  }

 private:
  void read_run(std::int64_t stored_row, int count, const RowBuffers& out) const {
    const std::int64_t start = type_.bytes_of(stored_row * columns());
    const std::int64_t bytes = type_.bytes_of(std::int64_t{count} * columns());
    if (type_.unpack == nullptr) {
      blocks_.read(start, bytes, out.codes);
      return;
    }
    // Enough to make a read cheap, and little enough to stay in the core's cache.
    std::array<std::uint8_t, 1 << 16> buffer;
    const std::int64_t batch = std::ssize(buffer) / type_.block_bytes;
    const std::int64_t blocks = bytes / type_.block_bytes;
    const Format unpacked = format().with_row_scales(false);
    for (std::int64_t done = 0; done < blocks; done += batch) {
      const std::int64_t now = std::min(batch, blocks - done);
      blocks_.read(start + done * type_.block_bytes, now * type_.block_bytes, buffer.data());
      type_.unpack(buffer.data(), now, unpacked.skip_rows(out, done, type_.block_weights));
    }
  }

  const Type& type_;
  StoredBytes blocks_;
  BlockRows rows_;
  std::vector<float> expert_scales_;
};

}  // namespace

int BlockRows::stored(int row) const {
  if (paired_head_size == 0) {
    return row;
  }
  const int within = row % paired_head_size;
  const int half = paired_head_size / 2;
  return row - within + within % half * 2 + within / half;
}

MatrixPtr block_matrix(std::string name, MatrixShape shape, const Tensor& tensor, BlockRows rows,
                       std::vector<float> expert_scales) {
  return std::make_shared<BlockMatrix>(std::move(name), shape, type_named(tensor.type), tensor.data,
                                       rows, std::move(expert_scales));
}

std::vector<float> values_of(const Tensor& tensor) {
  const std::int64_t count = value_count(tensor.shape);
  if (count == 0 || count > Config::kMaxSize) {
    fail("{}: tensor {} has {} values, which cannot be", tensor.file, tensor.name, count);
  }
  const MatrixShape shape{1, 1, static_cast<int>(count)};
  std::vector<float> values(count);
  block_matrix(tensor.name, shape, tensor, {{1}})->read_values(0, 0, values);
  return values;
}

}  // namespace moerun::gguf
