#include "conformance/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

namespace moerun::conformance {
namespace {

// Cuts off what the type cannot hold, and flushes to zero what f16 would make subnormal.
void write_float(FloatType type, std::uint8_t* array, std::int64_t index, float value) {
  if (type == FloatType::f32) {
    std::memcpy(array + index * 4, &value, 4);
    return;
  }
  std::uint16_t bits = to_bf16(value);
  if (type == FloatType::f16) {
    const std::uint32_t magnitude = (bits_of(std::abs(value)) >> 13) - (112 << 10);
    bits = (bits & 0x8000) | (std::abs(value) < 0x1p-14F ? 0 : magnitude);
  }
  std::memcpy(array + index * 2, &bits, 2);
}

// Fills a zeroed row, given its index in the whole stack.
using RowWriter = std::function<void(std::int64_t row, const RowBuffers& out)>;

class WrittenMatrix final : public Matrix {
 public:
  WrittenMatrix(MatrixShape shape, Format format, RowWriter writer)
      : Matrix("test matrix", shape, format), writer_(std::move(writer)) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const auto zeroed = [](std::uint8_t* part, int row, std::int64_t bytes) {
      return std::fill_n(part + row * bytes, bytes, 0) - bytes;
    };
    for (int row = 0; row < count; ++row) {
      writer_(std::int64_t{expert} * rows() + first_row + row,
              {zeroed(out.codes, row, format().code_bytes(columns())),
               zeroed(out.scales, row, format().scale_bytes(columns())),
               zeroed(out.biases, row, format().bias_bytes(columns()))});
    }
  }

 private:
  RowWriter writer_;
};

MatrixPtr written_matrix(MatrixShape shape, Format format, RowWriter writer) {
  return std::make_shared<WrittenMatrix>(shape, format, std::move(writer));
}

// Unlike synthetic weights, the groups are not centred, so a bias cannot be inferred from a scale.
void write_random_row(const Format& format, int columns, std::uint64_t seed,
                      const RowBuffers& out) {
  const SyntheticRecipe recipe{seed, 1 / std::sqrt(static_cast<float>(columns))};
  if (format.encoding == Encoding::floats) {
    const std::vector<float> values = random_values(columns, recipe.deviation, seed);
    for (int column = 0; column < columns; ++column) {
      write_float(format.type, out.codes, column, values[column]);
    }
    return;
  }
  const std::int64_t bytes = format.code_bytes(columns);
  for (std::int64_t byte = 0; byte < bytes; byte += 8) {
    const std::uint64_t codes = synthetic_codes(recipe, format, byte / 8);
    std::memcpy(out.codes + byte, &codes, std::min<std::int64_t>(8, bytes - byte));
  }
  for (int index = 0; index < columns / format.group; ++index) {
    const SyntheticGroup group = synthetic_group(recipe, format, index);
    if (format.has_byte_scales()) {
      out.scales[index] = static_cast<std::uint8_t>(group.scale);
      continue;
    }
    const auto varied = [&](std::uint16_t value, std::uint64_t stream) {
      return from_bf16(value) * (0.9F + 0.2F * random_unit(seed + stream, index));
    };
    write_float(format.type, out.scales, index, varied(group.scale, 1));
    write_float(format.type, out.biases, index, varied(group.bias, 2));
  }
}

void write_selector_row(const Format& format, int column, const RowBuffers& out) {
  if (format.encoding == Encoding::floats) {
    write_float(format.type, out.codes, column, 1);
  } else if (format.encoding == Encoding::affine) {
    out.codes[column * format.bits / 8] = 1 << (column * format.bits % 8);
    write_float(format.type, out.scales, column / format.group, 1);
  } else {
    constexpr int kOneInE2m1 = 2;
    constexpr int kOneInE4m3 = 0x38;
    const int code = format.encoding == Encoding::mxfp8 ? kOneInE4m3 : kOneInE2m1;
    out.codes[column * format.bits / 8] = code << (column * format.bits % 8);
    out.scales[column / format.group] = format.encoding == Encoding::nvfp4 ? kOneInE4m3 : 127;
  }
}

}  // namespace

std::vector<Format> all_formats() {
  std::vector<Format> formats{Format::mxfp4(), Format::mxfp8(), Format::nvfp4()};
  for (const FloatType type : {FloatType::bf16, FloatType::f16, FloatType::f32}) {
    formats.push_back(Format::floats(type));
    int turn = static_cast<int>(type);
    for (const int bits : {2, 3, 4, 5, 6, 8}) {
      formats.push_back(Format::affine(bits, 32 << (turn++ % 3), type));
    }
  }
  return formats;
}

std::string describe(const Format& format) {
  if (format.encoding != Encoding::affine) {
    return format_name(format);
  }
  return format_name(format) + " with " + format_name(Format::floats(format.type)) + " scales";
}

std::vector<float> random_values(std::int64_t count, float deviation, std::uint64_t seed) {
  std::vector<float> values(count);
  for (std::int64_t index = 0; index < count; ++index) {
    values[index] = (random_unit(seed, index) - 0.5F) * std::sqrt(12.0F) * deviation;
  }
  return values;
}

MatrixPtr random_matrix(MatrixShape shape, Format format, std::uint64_t seed) {
  // Synthetic weights are the quicker to make, and at real sizes they test that a GPU's own agree.
  constexpr int kRealSize = 1 << 20;
  if (std::int64_t{shape.rows} * shape.columns >= kRealSize && format.type == FloatType::bf16) {
    const float deviation = 1 / std::sqrt(static_cast<float>(shape.columns));
    return synthetic_matrix("synthetic test matrix", shape, format, {seed, deviation});
  }
  return written_matrix(shape, format, [=](std::int64_t row, const RowBuffers& out) {
    write_random_row(format, shape.columns, random_bits(seed, row), out);
  });
}

Linear random_linear(MatrixShape shape, Format format, bool biased, std::uint64_t seed) {
  const int biases = biased ? shape.experts * shape.rows : 0;
  return {random_matrix(shape, format, seed), random_values(biases, 0.15F, ~seed)};
}

MatrixPtr selector_matrix(MatrixShape shape, Format format, int shift) {
  return written_matrix(shape, format, [=](std::int64_t row, const RowBuffers& out) {
    write_selector_row(format, static_cast<int>((row + shift) % shape.columns), out);
  });
}

MatrixPtr zero_matrix(MatrixShape shape) {
  return written_matrix(shape, Format::floats(FloatType::bf16),
                        [](std::int64_t, const RowBuffers&) {});
}

MatrixPtr matrix_of(std::vector<float> values, int columns) {
  const MatrixShape shape{1, static_cast<int>(values.size()) / columns, columns};
  auto writer = [values = std::move(values), columns](std::int64_t row, const RowBuffers& out) {
    std::memcpy(out.codes, &values[row * columns], columns * sizeof(float));
  };
  return written_matrix(shape, Format::floats(FloatType::f32), std::move(writer));
}

MatrixPtr embedding_table(std::vector<float> values, int columns) {
  for (float& value : values) {
    value = from_bf16(to_bf16(value));
  }
  return matrix_of(std::move(values), columns);
}

}  // namespace moerun::conformance
