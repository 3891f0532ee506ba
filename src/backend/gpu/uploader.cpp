#include "backend/gpu/uploader.h"

#include <algorithm>

#include "backend/gpu/kernels/repack.h"

namespace moerun::gpu {
namespace {

constexpr std::int64_t kPieceBytes = 32 << 20;
constexpr std::int64_t kPartAlignment = 16;
constexpr std::int64_t kAreaBytes = kPieceBytes + 3 * kPartAlignment;  // One for each source.
constexpr int kRowsOfTask = 64;

// The three arrays of `rows` rows from `start` on, each advanced to `row`.
RowBuffers lay_out(const Matrix& matrix, std::uint8_t* start, std::int64_t rows, std::int64_t row) {
  const std::int64_t codes = matrix.format().code_bytes(matrix.columns());
  const std::int64_t scales = matrix.format().scale_bytes(matrix.columns());
  const std::int64_t biases = matrix.format().bias_bytes(matrix.columns());
  std::uint8_t* all_scales = start + round_up(rows * codes, kPartAlignment);
  std::uint8_t* all_biases = all_scales + round_up(rows * scales, kPartAlignment);
  return {start + row * codes, all_scales + row * scales, all_biases + row * biases};
}

}  // namespace

Uploader::Uploader(Queue& queue, int threads)
    : queue_(queue),
      pool_(threads),
      host_(allocate_pinned(2 * kAreaBytes)),
      device_(allocate_on_device(2 * kAreaBytes)) {}

void Uploader::upload(const Matrix& first, const Matrix* second, const PackedPlace& place) {
  const int sources = second == nullptr ? 1 : 2;
  const std::int64_t fitting_rows = kPieceBytes / first.format().row_bytes(first.columns());
  const int piece_experts = std::max(1, static_cast<int>(fitting_rows / first.rows()));
  const int piece_rows = fitting_rows >= first.rows()
                             ? first.rows()
                             : static_cast<int>(fitting_rows / kStripRows * kStripRows);
  for (int expert = 0; expert < first.experts(); expert += piece_experts) {
    for (int row = 0; row < first.rows(); row += piece_rows) {
      const Piece piece{expert, std::min(piece_experts, first.experts() - expert), row,
                        std::min(piece_rows, first.rows() - row)};
      const int first_strip = row * sources / kStripRows;
      const bool is_last = row + piece.rows == first.rows();
      if (!first.recipe() || (second != nullptr && !second->recipe())) {
        queue_.wait();  // The last piece has left the host's staging area.
      }
      launch_repack(
          queue_,
          {.first = stage(first, piece, 0),
           .second = second == nullptr ? RowBuffers{} : stage(*second, piece, kAreaBytes),
           .format = first.format(),
           .experts = piece.experts,
           .rows = piece.rows,
           .columns = first.columns(),
           .strips = is_last ? place.strips - first_strip : piece.rows * sources / kStripRows,
           .strip_tiles = place.strip_tiles,
           .tiles = place.tiles + expert * place.expert_stride + first_strip * place.strip_bytes,
           .expert_stride = place.expert_stride});
    }
  }
}

void Uploader::upload(std::span<const float> values, float* to) {
  queue_.copy(to, values.data(), values.size_bytes());
}

RowBuffers Uploader::stage(const Matrix& matrix, const Piece& piece, std::int64_t offset) {
  const std::int64_t rows = std::int64_t{piece.experts} * piece.rows;
  const RowBuffers on_device = lay_out(matrix, device_.get() + offset, rows, 0);
  if (const auto recipe = matrix.recipe()) {
    const std::int64_t first = std::int64_t{piece.first_expert} * matrix.rows() + piece.first_row;
    launch_synthesis(queue_, {*recipe, matrix.format(), first, rows, matrix.columns(), on_device});
    return on_device;
  }
  std::uint8_t* host = host_.get() + offset;
  const std::int64_t expert_tasks = ceil_div(piece.rows, kRowsOfTask);
  pool_.parallel_for(piece.experts * expert_tasks, [&](std::int64_t task, int /*thread*/) {
    const int expert = static_cast<int>(task / expert_tasks);
    const int row = static_cast<int>(task % expert_tasks) * kRowsOfTask;
    matrix.read_rows(piece.first_expert + expert, piece.first_row + row,
                     std::min(kRowsOfTask, piece.rows - row),
                     lay_out(matrix, host, rows, std::int64_t{expert} * piece.rows + row));
  });
  queue_.copy(on_device.codes, host, lay_out(matrix, host, rows, rows).biases - host);
  return on_device;
}

}  // namespace moerun::gpu
