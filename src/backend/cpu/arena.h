#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace moerun::cpu {

// Zeroed memory that lives as long as the arena. It lies on huge pages where the system has them,
// and takes up no room until it is touched.
class Arena {
 public:
  Arena() = default;
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Aligned to a cache line.
  template <class T>
  T* allocate(std::int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  void give_back_unused();
  void* allocate_bytes(std::size_t bytes);

  std::vector<std::span<std::byte>> mappings_;
  std::span<std::byte> unused_;  // Of the last mapping.
};

}  // namespace moerun::cpu
