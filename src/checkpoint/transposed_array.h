#pragma once

#include <cstdint>

#include "checkpoint/stored_bytes.h"

namespace moerun {

// Reads rows of an array that is stored as [experts, columns, rows]. Callers ask for a few rows at
// a time, and each column would take a read of its own, so a thread keeps the last band of rows.
class TransposedArray {
 public:
  // Arrays that are read in turns must be of different parts, since each part keeps one band.
  enum class Part : std::uint8_t { codes, scales, biases };

  // Elements have 2 or 4 bytes.
  TransposedArray(StoredBytes elements, int element_bytes, std::int64_t rows, std::int64_t columns,
                  Part part = Part::codes);

  // `count` rows, `step` apart.
  void read(int expert, std::int64_t first_row, int step, int count, std::uint8_t* out) const;

 private:
  struct Band;
  [[nodiscard]] const Band& band_with(int expert, std::int64_t row) const;

  StoredBytes elements_;
  int element_bytes_;
  std::int64_t rows_;
  std::int64_t columns_;
  Part part_;
  std::uint64_t number_;  // Tells whose a band is. Unlike an address, it is never used again.
};

}  // namespace moerun
