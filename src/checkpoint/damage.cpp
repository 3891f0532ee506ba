#include "checkpoint/damage.h"

#include <algorithm>
#include <array>

namespace moerun {
namespace {

// More than padding rows, or a zeroed projection of an 8B model, and quick to read.
constexpr std::int64_t kMaxZeroBytes = 128 << 20;
constexpr std::int64_t kTooFewToTell = 512;
constexpr std::int64_t kSampleBytes = 64;

constexpr std::array kMayBeZeros = {"bias", ".g_idx", ".weight_g_idx", ".qzeros", "zero_point"};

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

FileData::FileData(const std::string& file, StoredBytes data) : data_(std::move(data)) {
  if (count_zeros(data_, data_.size(), Direction::backward, kMaxZeroBytes) > kMaxZeroBytes) {
    refuse_damaged(file, "ends in zeros for over {} MiB, as an unfinished download does",
                   kMaxZeroBytes >> 20);
  }
}

void FileData::place(Tensor& tensor, std::int64_t offset, std::int64_t bytes) {
  tensor.data = data_.part(offset, bytes);
  tensor.home = shared_from_this();
  tensor.offset = offset;
  edges_.insert({offset, offset + bytes});
}

// Whoever zeroes weights on purpose, as in a merge, zeroes whole tensors. A download stops
// anywhere.
void FileData::check_zeros(const Tensor& tensor, std::int64_t offset) {
  const std::int64_t at = tensor.offset + offset;
  if (const auto run = meant_runs_.upper_bound(at); run != meant_runs_.end() && run->second <= at) {
    return;
  }
  const std::int64_t start = at - count_zeros(data_, at, Direction::backward, kMaxZeroBytes);
  const std::int64_t end = at + count_zeros(data_, at, Direction::forward, kMaxZeroBytes);
  if (end == data_.size() || end - start > kMaxZeroBytes ||
      cuts_values(start, start - kSampleBytes) || cuts_values(end, end)) {
    refuse_damaged(tensor.file, "{} zeros that cover tensor {}, as an unfinished download does",
                   end == data_.size() ? "ends in" : "has", tensor.name);
  }
  meant_runs_[end] = start;
}

// Whether the offset lies well inside a tensor, beside values as varied as trained ones are.
bool FileData::cuts_values(std::int64_t offset, std::int64_t values_start) const {
  constexpr std::size_t kLeastVariety = 8;
  const auto edge = edges_.upper_bound(offset - kSampleBytes);
  if (edge == edges_.end() || *edge < offset + kSampleBytes) {
    return false;
  }
  const std::string sample = data_.text(values_start, kSampleBytes);
  return std::set(sample.begin(), sample.end()).size() >= kLeastVariety;
}

// Real models have rows of zeros as padding, and some have zeros for a bias, a router, or the last
// projection of a layer that was added later. Half of any other matrix or gain is never zero.
void check_written(const Tensor& tensor, Role role) {
  const auto ends_it = [&](const char* ending) { return tensor.name.ends_with(ending); };
  if (role == Role::router || role == Role::down || role == Role::mixer_output ||
      std::ranges::any_of(kMayBeZeros, ends_it)) {
    return;
  }
  const StoredBytes& data = tensor.data;
  const std::int64_t allowed = std::clamp(data.size() / 2, kTooFewToTell, kMaxZeroBytes);
  // A longer run covers one of these offsets.
  for (std::int64_t offset = allowed; offset < data.size(); offset += allowed + 1) {
    const std::int64_t after = count_zeros(data, offset, Direction::forward, allowed);
    if (after > 0 && after + count_zeros(data, offset, Direction::backward, allowed) > allowed) {
      tensor.home->check_zeros(tensor, offset);
    }
  }
}

}  // namespace moerun
