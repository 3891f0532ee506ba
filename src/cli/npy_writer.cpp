#include "cli/npy_writer.h"

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/fail.h"

namespace moerun::cli {
namespace {

// Version 1.0: a magic string, the version, the length of what follows, and a padded dictionary.
constexpr int kHeaderBytes = 128;
constexpr int kDictionaryBytes = kHeaderBytes - 10;

}  // namespace

NpyWriter::NpyWriter(std::string path, std::int64_t rows, int columns)
    : path_(std::move(path)), file_(path_, std::ios::binary) {
  check();
  const std::string dictionary =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows, columns);
  file_ << "\x93NUMPY" << '\1' << '\0' << char{kDictionaryBytes} << '\0'
        << fmt::format("{:{}}\n", dictionary, kDictionaryBytes - 1);
}

void NpyWriter::write_row(std::int64_t row, std::span<const float> values) {
  const auto bytes = static_cast<std::streamsize>(values.size_bytes());
  if (row != next_row_) {  // A pipe cannot seek, and takes rows that come in order.
    file_.seekp(kHeaderBytes + row * bytes);
  }
  file_.write(reinterpret_cast<const char*>(values.data()), bytes);
  next_row_ = row + 1;
  check();
}

void NpyWriter::close() {
  file_.close();
  check();
}

void NpyWriter::check() const {
  if (!file_) {
    fail("cannot write {}: {}", path_, std::generic_category().message(errno));
  }
}

}  // namespace moerun::cli
