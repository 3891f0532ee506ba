#include "checkpoint/damage.h"

#include <algorithm>

namespace moerun {
namespace {

// More than padding rows, or a zeroed projection of an 8B model, and quick to read.
constexpr std::int64_t kMaxZeroBytes = 128 << 20;
constexpr std::int64_t kTooFewToTell = 512;

enum class Direction : std::uint8_t { backward, forward };

// The zeros in a row before the offset, or from it on. Counting stops soon after `enough`.
std::int64_t count_zeros(const StoredBytes& data, std::int64_t offset, Direction direction,
                         std::int64_t enough) {
  constexpr std::int64_t kLargestStep = 1 << 20;
  const bool forward = direction == Direction::forward;
  const std::int64_t most = std::min(forward ? data.size() - offset : offset, enough + 1);
  std::int64_t count = 0;
  while (count < most) {
    const std::int64_t step = std::min({count + 64, kLargestStep, most - count});
    const std::string bytes = data.text(forward ? offset + count : offset - count - step, step);
    const std::size_t other =
        forward ? bytes.find_first_not_of('\0') : bytes.find_last_not_of('\0');
    if (other != bytes.npos) {
      return count + static_cast<std::int64_t>(forward ? other : step - 1 - other);
    }
    count += step;
  }
  return count;
}

}  // namespace

std::int64_t start_of_zero_tail(const std::string& file, const StoredBytes& data) {
  const std::int64_t zeros = count_zeros(data, data.size(), Direction::backward, kMaxZeroBytes);
  if (zeros > kMaxZeroBytes) {
    refuse_damaged(file, "ends in zeros for over {} MiB, as an unfinished download does",
                   kMaxZeroBytes >> 20);
  }
  return data.size() - zeros;
}

// Real models have rows of zeros as padding, and some have zeros for a bias, a router, or the last
// projection of a layer that was added later. Half of any other matrix or gain is never zero.
void check_written(const Tensor& tensor, Role role) {
  if (role == Role::router || role == Role::down || role == Role::mixer_output ||
      tensor.name.ends_with("bias")) {
    return;
  }
  const StoredBytes& data = tensor.data;
  const std::int64_t allowed = std::clamp(data.size() / 2, kTooFewToTell, kMaxZeroBytes);
  // A longer run covers one of these offsets.
  for (std::int64_t offset = allowed; offset < data.size(); offset += allowed + 1) {
    const std::int64_t after = count_zeros(data, offset, Direction::forward, allowed);
    if (after > 0 && after + count_zeros(data, offset, Direction::backward, allowed) > allowed) {
      refuse_damaged(tensor.file, "{} zeros that cover tensor {}, as an unfinished download does",
                     tensor.tail_zeros > allowed ? "ends in" : "has", tensor.name);
    }
  }
}

}  // namespace moerun
