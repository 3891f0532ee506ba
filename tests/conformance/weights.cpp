#include "conformance/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

namespace moerun::conformance {
namespace {

// Fills a zeroed row, given its index in the whole stack.
using RowWriter = std::function<void(std::int64_t row, const RowBuffers& out)>;

class WrittenMatrix final : public Matrix {
 public:
  WrittenMatrix(MatrixShape shape, Format format, RowWriter writer)
      : Matrix("test matrix", shape, format), writer_(std::move(writer)) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    std::fill_n(out.codes, count * format().code_bytes(columns()), 0);
    std::fill_n(out.scales, count * format().scale_bytes(columns()), 0);
    std::fill_n(out.biases, count * format().bias_bytes(columns()), 0);
    std::fill_n(out.headers, count * format().header_bytes(columns()), 0);
    for (int row = 0; row < count; ++row) {
      writer_(std::int64_t{expert} * rows() + first_row + row,
              format().skip_rows(out, row, columns()));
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
  const std::int64_t bytes = format.code_bytes(columns);
  for (std::int64_t byte = 0; byte < bytes; byte += 8) {
    const std::uint64_t codes = synthetic_codes(recipe, format, byte / 8);
    std::memcpy(out.codes + byte, &codes, std::min<std::int64_t>(8, bytes - byte));
  }
  write_synthetic_factors(recipe, format, columns, 0, out);
  const auto vary = [&](std::uint8_t* floats, int count, std::uint64_t stream) {
    for (int index = 0; index < count; ++index) {
      const float factor = 0.9F + 0.2F * random_unit(seed + stream, index);
      write_float(format.type, floats, index, read_float(format.type, floats, index) * factor);
    }
  };
  if (format.encoding == Encoding::affine) {
    vary(out.scales, columns / format.group, 1);
    vary(out.biases, columns / format.group, 2);
  } else if (format.encoding == Encoding::nested_affine) {
    vary(out.headers, 2 * columns / kSpanColumns, 1);
  }
}

// The codes that stand for 0 and for 1, under a scale of 1 and no bias.
std::pair<int, int> zero_and_one(const Format& format) {
  const int centre = 1 << (format.bits - 1);
  switch (format.encoding) {
    case Encoding::centred:
    case Encoding::nested_centred:
      return {centre, centre + 1};
    case Encoding::fp8:
    case Encoding::mxfp8:
      return {0, e4m3_below(1)};
    case Encoding::mxfp4:
    case Encoding::nvfp4:
      return {0, 2};
    default:
      return {0, 1};
  }
}

void write_selector_row(const Format& format, int column, const RowBuffers& out) {
  const int weight = format.has_row_scales ? 2 : 1;
  if (format.has_row_scales) {
    write_float(FloatType::f32, out.row_scales, 0, 0.5F);
  }
  if (format.encoding == Encoding::floats) {
    write_float(format.type, out.codes, column, weight);
    return;
  }
  const int group = column / format.group;
  const auto [zero, one] = zero_and_one(format);
  for (int bit = group * format.group * format.bits; bit < (group + 1) * format.group * format.bits;
       ++bit) {
    const int code = bit / format.bits == column ? one : zero;
    out.codes[bit / 8] |= (code >> (bit % format.bits) & 1) << (bit % 8);
  }
  if (format.has_headers()) {
    out.scales[group] = weight;
    write_float(FloatType::f16, out.headers + format.header_bytes(column), 0, 1);
  } else if (format.has_byte_scales()) {
    out.scales[group] = format.encoding == Encoding::nvfp4 ? e4m3_below(weight) : 126 + weight;
  } else {
    write_float(format.type, out.scales, group, weight);
  }
}

}  // namespace

std::vector<Format> file_formats() {
  return {Format::centred(4),
          Format::centred(5),
          Format::centred(8),
          Format::centred(4, 128, FloatType::bf16),
          Format::centred(8, 64, FloatType::f32),
          Format::affine(4, 32, FloatType::f16),
          Format::affine(5, 32, FloatType::f16),
          Format::zero_point(4, 128, FloatType::f16),
          Format::zero_point(4, 32, FloatType::bf16),
          Format::zero_point(8, 64, FloatType::f16),
          Format::table(),
          Format::fp8(),
          Format::fp8(32).with_row_scales(),
          Format::nvfp4().with_row_scales(),
          Format::nested_affine(2),
          Format::nested_affine(4),
          Format::nested_affine(5),
          Format::nested_centred(3),
          Format::nested_centred(6),
          Format::nested_centred(6).with_row_scales(),
          Format::nested_centred(8).with_row_scales(),
          Format::nested_table(),
          Format::grid(Encoding::iq2_xs),
          Format::grid(Encoding::iq3_xxs),
          Format::grid(Encoding::iq3_s)};
}

std::vector<Format> all_formats() {
  std::vector<Format> formats = file_formats();
  formats.insert(formats.end(), {Format::mxfp4(), Format::mxfp8(), Format::nvfp4()});
  for (const FloatType type : {FloatType::bf16, FloatType::f16, FloatType::f32}) {
    formats.push_back(Format::floats(type));
    int turn = static_cast<int>(type);
    for (const int bits : {2, 3, 4, 5, 6, 8}) {
      formats.push_back(Format::affine(bits, 32 << (turn++ % 3), type));
    }
  }
  return formats;
}

int width_for(const Format& format, int least) {
  return format.has_headers() ? round_up(least, kSpanColumns) : least;
}

Format format_of_selectors(const Format& format) {
  const bool has_zero = format.encoding != Encoding::table &&
                        format.encoding != Encoding::nested_table && !format.is_grid();
  return has_zero ? format : Format::floats(FloatType::bf16);
}

std::string describe(const Format& format) {
  std::string text = format_name(format);
  if (format.encoding >= Encoding::affine && format.encoding <= Encoding::zero_point) {
    text += " with " + format_name(Format::floats(format.type)) + " scales";
  }
  return text + (format.encoding == Encoding::zero_point ? " and zero points" : "") +
         (format.has_row_scales ? " and row scales" : "");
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
  if (std::int64_t{shape.rows} * shape.columns >= kRealSize) {
    const float deviation = 1 / std::sqrt(static_cast<float>(shape.columns));
    return synthetic_matrix("synthetic test matrix", shape, format, {seed, deviation});
  }
  return written_matrix(shape, format, [=](std::int64_t row, const RowBuffers& out) {
    write_random_row(format, shape.columns, random_bits(seed, row), out);
  });
}

MatrixPtr matrix_of_repeated_codes(MatrixShape shape, Format format) {
  return written_matrix(shape, format, [=](std::int64_t row, const RowBuffers& out) {
    write_random_row(format, shape.columns, row, out);
    std::fill_n(out.codes, format.code_bytes(shape.columns), row % 256);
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
