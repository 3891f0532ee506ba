#include "backend/gpu/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "backend/gpu/runtime.h"
#include "base/fail.h"
#include "base/size_text.h"

namespace moerun::gpu {
namespace {

constexpr std::int64_t kHugePageBytes = 2 << 20;
constexpr std::int64_t kPageBytes = 4 << 10;

}  // namespace

PinQuota pin_quota_from_environment() {
  constexpr const char* kVariable = "MOERUN_MAX_PINNED";
  const char* value = std::getenv(kVariable);
  return value == nullptr || *value == '\0' ? std::numeric_limits<PinQuota>::max()
                                            : parse_size(value, kVariable);
}

HostMemory::HostMemory(std::int64_t bytes, PinQuota& quota, ThreadPool& pool)
    : bytes_(round_up(bytes, kPageBytes)), quota_(quota) {
  void* const start =
      mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail("cannot take {} of the host's memory: {}", size_text(bytes_), std::strerror(errno));
  }
  data_ = static_cast<std::uint8_t*>(start);
  madvise(start, bytes_, MADV_HUGEPAGE);
  // The driver would fault the pages in on one thread.
  pool.parallel_for(ceil_div(bytes_, kHugePageBytes), [&](std::int64_t piece, int /*thread*/) {
    const std::int64_t end = std::min(bytes_, (piece + 1) * kHugePageBytes);
    for (std::int64_t at = piece * kHugePageBytes; at < end; at += kPageBytes) {
      data_[at] = 0;
    }
  });
  if (bytes_ <= quota_ && cudaHostRegister(start, bytes_, cudaHostRegisterMapped) == cudaSuccess) {
    quota_ -= bytes_;
    check(cudaHostGetDevicePointer(reinterpret_cast<void**>(&on_device_), start, 0),
          "mapping pinned memory");
  }
  static_cast<void>(cudaGetLastError());
}

HostMemory::~HostMemory() {
  if (on_device_ != nullptr) {
    static_cast<void>(cudaHostUnregister(data_));
    quota_ += bytes_;
  }
  munmap(data_, bytes_);
}

ExpertHomes::ExpertHomes(std::int64_t most_missed_bytes, PinQuota& quota, int threads)
    : quota_(quota),
      pool_(threads),
      buffer_bytes_(most_missed_bytes),
      buffer_(std::make_unique<HostMemory>(buffer_bytes_ + sizeof(int) * (1 + kMaxExperts), quota,
                                           pool_)) {
  if (buffer_->on_device() == nullptr) {
    fail("cannot pin the {} of host memory that experts pass through: use --device cpu",
         size_text(buffer_bytes_));
  }
}

ExpertHome ExpertHomes::add(int experts, std::int64_t expert_bytes) {
  const std::int64_t bytes = experts * expert_bytes;
  Home& home = homes_.emplace_back(
      Home{this, bytes, expert_bytes, std::make_unique<HostMemory>(bytes, quota_, pool_)});
  if (home.memory->on_device() != nullptr) {
    return {home.memory->data(), home.memory->on_device()};
  }
  return {home.memory->data(),
          buffer_->on_device(),
          reinterpret_cast<int*>(buffer_->on_device() + buffer_bytes_),
          {bring, &home}};
}

void ExpertHomes::finish() {
  if (std::ranges::all_of(homes_, [](const Home& home) { return home.memory->on_device(); })) {
    buffer_.reset();
  }
}

std::span<const std::uint8_t> ExpertHomes::pinned_sample() const {
  return buffer_ ? std::span(buffer_->data(), buffer_bytes_)
                 : std::span(homes_.front().memory->data(), homes_.front().bytes);
}

void ExpertHomes::bring(void* home) {
  constexpr std::int64_t kPieceBytes = 256 << 10;
  const Home& own = *static_cast<const Home*>(home);
  std::uint8_t* const buffer = own.owner->buffer_->data();
  const auto* wanted = reinterpret_cast<const int*>(buffer + own.owner->buffer_bytes_);
  const std::int64_t pieces = ceil_div(own.expert_bytes, kPieceBytes);
  own.owner->pool_.parallel_for(wanted[0] * pieces, [&](std::int64_t task, int /*thread*/) {
    const std::int64_t rank = task / pieces;
    const std::int64_t first = task % pieces * kPieceBytes;
    std::memcpy(buffer + rank * own.expert_bytes + first,
                own.memory->data() + wanted[1 + rank] * own.expert_bytes + first,
                std::min(kPieceBytes, own.expert_bytes - first));
  });
}

}  // namespace moerun::gpu
