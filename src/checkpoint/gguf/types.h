// GGUF's types of tensors. Each holds its rows as blocks of a fixed size.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/format.h"

namespace moerun::gguf {

// Writes consecutive blocks to the arrays of a format, all but its row scales.
using Unpack = void (*)(const std::uint8_t* blocks, std::int64_t count, const RowBuffers& out);

struct Type {
  std::uint32_t id;
  std::string_view name;
  int block_weights;
  int block_bytes;
  Format format;
  Unpack unpack = nullptr;  // Floats need none.
  float row_scale = 1;      // If the format has row scales.

  [[nodiscard]] std::int64_t bytes_of(std::int64_t weights) const {
    return weights / block_weights * block_bytes;
  }
};

// Null for a type that moerun does not read.
const Type* find_type(std::uint32_t id);

// `name` is that of a type that it does read.
const Type& type_named(std::string_view name);

// For `inspect`: says so if the format holds a type in more bits than a file does. Or else empty.
std::string_view widening_note(const Format& format);

// As "type 34 (TQ1_0)".
std::string unsupported_type_text(std::uint32_t id);

}  // namespace moerun::gguf
