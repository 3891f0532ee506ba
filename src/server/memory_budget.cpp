#include "server/memory_budget.h"

#include <malloc.h>

namespace moerun::server {

MemoryBudget::MemoryBudget(std::size_t bytes) : bytes_(bytes) {
  // Left to itself, glibc raises these to 32 and 64 MiB, for each thread's heap.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
}

void MemoryBudget::trim_heaps() {
  if (freed_ >= bytes_ / 8) {
    freed_ = 0;
    malloc_trim(0);
  }
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  resize(0);
  budget_ = other.budget_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

bool Reservation::try_resize(std::size_t bytes, Claim claim) {
  if (bytes <= bytes_) {
    resize(bytes);
    return true;
  }
  const std::size_t all = budget_->bytes();
  const std::size_t small_limit = claim == Claim::answer ? all : all - all / 16;
  const std::size_t limit = bytes > all / 64 ? budget_->large_limit() : small_limit;
  const std::size_t more = bytes - bytes_;
  std::size_t used = budget_->used_;
  while (used + more <= limit) {
    if (budget_->used_.compare_exchange_weak(used, used + more)) {
      bytes_ = bytes;
      return true;
    }
  }
  return false;
}

Reservation Reservation::split_off(std::size_t bytes) {
  Reservation part(*budget_);
  part.bytes_ = bytes;
  bytes_ -= bytes;
  return part;
}

void Reservation::resize(std::size_t bytes) {
  if (bytes > bytes_) {
    budget_->used_ += bytes - bytes_;
  } else if (bytes < bytes_) {
    budget_->used_ -= bytes_ - bytes;
    budget_->freed_ += bytes_ - bytes;
  }
  bytes_ = bytes;
}

}  // namespace moerun::server
