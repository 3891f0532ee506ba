#pragma once

#include <cstdint>
#include <fstream>
#include <span>
#include <string>

namespace moerun::cli {

// A NumPy file of [rows, columns] floats, whose rows may be written in any order. Every method
// throws an Error that names the file if writing fails.
class NpyWriter {
 public:
  NpyWriter(std::string path, std::int64_t rows, int columns);

  void write_row(std::int64_t row, std::span<const float> values);
  void close();

 private:
  void check() const;

  std::string path_;
  std::ofstream file_;
  std::int64_t next_row_ = 0;
};

}  // namespace moerun::cli
