// The one budget for the memory that requests cause, from their first byte until their answers are
// sent. Any thread may use it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace moerun::server {

constexpr const char* kBudgetSpent = "the server's memory for requests is in use: try again later";

class MemoryBudget {
 public:
  // From now on the process's allocator returns large blocks to the system as they are freed.
  explicit MemoryBudget(std::size_t bytes);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::size_t used() const { return used_; }

  // Large reservations stop here together, so that small requests still get through.
  [[nodiscard]] std::size_t large_limit() const { return bytes_ - bytes_ / 8; }

  // Once an eighth of the budget has been freed, also returns the small ones, which each thread's
  // heap would keep for itself. It then takes milliseconds.
  void trim_heaps();

 private:
  friend class Reservation;

  std::size_t bytes_;
  std::atomic<std::size_t> used_ = 0;
  std::atomic<std::size_t> freed_ = 0;  // Since the last trim.
};

// The last sixteenth of the budget is only for answers that have begun.
enum class Claim : std::uint8_t { new_request, answer };

// A share of a budget, which outlives it. One thread at a time may use it.
class Reservation {
 public:
  Reservation() = default;
  explicit Reservation(MemoryBudget& budget) : budget_(&budget) {}
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { resize(0); }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] MemoryBudget& budget() const { return *budget_; }

  // Returns false, and stays as it is, if the budget lacks the room.
  [[nodiscard]] bool try_resize(std::size_t bytes, Claim claim = Claim::new_request);

  // Moves that many of its bytes to a new reservation.
  Reservation split_off(std::size_t bytes);

  // For less memory, or for memory that another reservation is about to give up.
  void resize(std::size_t bytes);

 private:
  MemoryBudget* budget_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace moerun::server
