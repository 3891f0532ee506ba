// Templates come from strangers, so all the work and memory of a rendering are counted.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moerun::jinja {

inline constexpr std::size_t kMaxTemplateBytes = std::size_t{1} << 20;
inline constexpr std::size_t kMaxTextBytes = std::size_t{64} << 20;
inline constexpr std::size_t kMaxMemoryBytes = std::size_t{512} << 20;
inline constexpr std::int64_t kMaxSteps = 100'000'000;
inline constexpr std::size_t kMaxArguments = 1024;
inline constexpr int kMaxNesting = 256;     // Of a template's syntax, and of a value.
inline constexpr int kMaxRecursion = 2000;  // Blocks and expressions in progress, through macros.

// While one exists, it pays for what its thread does. It must outlive the values made meanwhile.
class Budget {
 public:
  explicit Budget(std::int64_t max_steps);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  // A step is about the work of evaluating one node or of copying one value.
  static void spend(std::size_t steps);

  // For copying, comparing or searching text.
  static void spend_bytes(std::size_t bytes) { spend(1 + bytes / 16); }

  // Memory that counts until this is destroyed.
  class Allocation {
   public:
    explicit Allocation(std::size_t bytes);
    ~Allocation();
    Allocation(const Allocation&) = delete;
    Allocation& operator=(const Allocation&) = delete;

    void grow(std::size_t bytes);

   private:
    Budget* budget_;
    std::size_t bytes_ = 0;
  };

  // One level of recursion.
  class Descent {
   public:
    Descent();
    ~Descent();
    Descent(const Descent&) = delete;
    Descent& operator=(const Descent&) = delete;
  };

 private:
  std::int64_t max_steps_;
  std::int64_t steps_ = 0;
  std::size_t memory_bytes_ = 0;
  int recursion_ = 0;
};

}  // namespace moerun::jinja
