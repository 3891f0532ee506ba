#include "backend/gpu/uploader.h"

#include <algorithm>

#include "backend/gpu/kernels/formats/repack.h"
#include "base/load_progress.h"

namespace moerun::gpu {
namespace {

constexpr std::int64_t kPieceBytes = 32 << 20;
constexpr std::int64_t kAreaBytes = kPieceBytes + Format::kLayoutPadding;  // One for each source.
constexpr int kRowsOfTask = 64;

}  // namespace

Uploader::Uploader(Queue& queue, int threads, ExpertHomes* homes, std::span<std::uint8_t> workbench)
    : queue_(queue),
      homes_(homes),
      workbench_(workbench),
      pool_(threads),
      host_(allocate_pinned(2 * kAreaBytes)),
      device_(allocate_on_device(2 * kAreaBytes)) {}

void Uploader::upload(const Matrix& first, const Matrix* second, ExpertRange experts,
                      const PackedPlace& place) {
  const int sources = second == nullptr ? 1 : 2;
  const std::int64_t fitting_rows = kPieceBytes / first.format().row_bytes(first.columns());
  const int piece_experts = std::max(1, static_cast<int>(fitting_rows / first.rows()));
  const int piece_rows = fitting_rows >= first.rows()
                             ? first.rows()
                             : static_cast<int>(fitting_rows / kStripRows * kStripRows);
  for (int expert = experts.first; expert < experts.end; expert += piece_experts) {
    for (int row = 0; row < first.rows(); row += piece_rows) {
      const Piece piece{expert, std::min(piece_experts, experts.end - expert), row,
                        std::min(piece_rows, first.rows() - row)};
      const int first_strip = row * sources / kStripRows;
      const bool is_last = row + piece.rows == first.rows();
      PackedPlace part = place;
      part.first_strip += expert * place.expert_strips + first_strip;
      part.strips = is_last ? place.strips - first_strip : piece.rows * sources / kStripRows;
      if (!first.recipe() || (second != nullptr && !second->recipe())) {
        queue_.wait();  // The last piece has left the host's staging area.
      }
      launch_repack(queue_,
                    {.first = stage(first, piece, 0),
                     .second = second == nullptr ? RowBuffers{} : stage(*second, piece, kAreaBytes),
                     .format = first.format(),
                     .experts = piece.experts,
                     .rows = piece.rows,
                     .columns = first.columns(),
                     .place = part});
    }
  }
}

RowBuffers Uploader::stage(const Matrix& matrix, const Piece& piece, std::int64_t offset) {
  const Format& format = matrix.format();
  const std::int64_t rows = std::int64_t{piece.experts} * piece.rows;
  const RowBuffers on_device = format.lay_out(device_.get() + offset, rows, matrix.columns());
  LoadProgress::add(rows * format.row_bytes(matrix.columns()));
  if (const auto recipe = matrix.recipe()) {
    const std::int64_t first = std::int64_t{piece.first_expert} * matrix.rows() + piece.first_row;
    launch_synthesis(queue_, {*recipe, matrix.format(), first, rows, matrix.columns(), on_device});
    return on_device;
  }
  const RowBuffers host = format.lay_out(host_.get() + offset, rows, matrix.columns());
  const std::int64_t expert_tasks = ceil_div(piece.rows, kRowsOfTask);
  pool_.parallel_for(piece.experts * expert_tasks, [&](std::int64_t task, int /*thread*/) {
    const int expert = static_cast<int>(task / expert_tasks);
    const int row = static_cast<int>(task % expert_tasks) * kRowsOfTask;
    matrix.read_rows(
        piece.first_expert + expert, piece.first_row + row, std::min(kRowsOfTask, piece.rows - row),
        format.skip_rows(host, std::int64_t{expert} * piece.rows + row, matrix.columns()));
  });
  queue_.copy(on_device.codes, host.codes, format.laid_out_bytes(rows, matrix.columns()));
  return on_device;
}

}  // namespace moerun::gpu
