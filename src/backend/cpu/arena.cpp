#include "backend/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/fail.h"
#include "base/numeric.h"

namespace moerun::cpu {

Arena::~Arena() {
  for (const std::span<std::byte> mapping : mappings_) {
    munmap(mapping.data(), mapping.size());
  }
}

// `ulimit -v` counts pages that are never touched, and a memory plan does not.
void Arena::give_back_unused() {
  const auto page = static_cast<std::size_t>(getpagesize());
  if (unused_.size() >= page) {
    std::span<std::byte>& last = mappings_.back();
    const std::size_t kept = round_up(last.size() - unused_.size(), page);
    munmap(last.data() + kept, last.size() - kept);
    last = last.first(kept);
  }
  unused_ = {};
}

void* Arena::allocate_bytes(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 64;
  constexpr std::size_t kSmallestMapping = 128 << 20;  // Small matrices share huge pages.
  bytes = round_up(bytes, kCacheLine);
  if (bytes > unused_.size()) {
    give_back_unused();
    const std::size_t size = std::max(bytes, kSmallestMapping);
    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      fail("cannot reserve {} MiB of memory: {}", size >> 20, std::strerror(errno));
    }
    madvise(start, size, MADV_HUGEPAGE);  // Only a wish: small pages work too.
    unused_ = mappings_.emplace_back(static_cast<std::byte*>(start), size);
  }
  void* const start = unused_.data();
  unused_ = unused_.subspan(bytes);
  return start;
}

}  // namespace moerun::cpu
