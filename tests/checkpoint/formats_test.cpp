// Format names, the quantizers and random matrices.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "checkpoint/fixtures.h"
#include "checkpoint/quantize.h"
#include "checkpoint/stored_matrix.h"

namespace moerun::fixtures {
namespace {

using Values = std::vector<float>;

constexpr int kColumns = 384;

MatrixPtr float_matrix(const Values& values, int columns = kColumns) {
  const MatrixShape shape{1, static_cast<int>(values.size()) / columns, columns};
  return matrix_of_floats("weights", shape, FloatType::f32, values.data());
}

Values round_trip(const Values& values, Format format) {
  return values_of(*quantized_matrix(float_matrix(values), format));
}

template <class Distribution>
Values draw(Distribution distribution) {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  Values values(200 * kColumns);
  std::ranges::generate(values, [&] { return 0.02F * distribution(generator); });
  return values;
}

double squared_distance(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                            [](double x, double y) { return (x - y) * (x - y); });
}

const Values kE2m1Levels{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
const Values kE4m3Levels = [] {
  Values levels(127);
  for (int code = 0; code < 127; ++code) {
    levels[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
  }
  return levels;
}();

float nearest_level(const Values& levels, float magnitude) {
  const auto above = std::lower_bound(levels.begin() + 1, levels.end() - 1, magnitude);
  return *above - magnitude < magnitude - above[-1] ? *above : above[-1];
}

// Rounds a group by MLX's rules.
void round_as_mlx(std::span<float> group, const Format& format) {
  const auto [low, high] = std::ranges::minmax(group);
  const float edge = std::abs(low) > std::abs(high) ? low : high;
  if (format.has_byte_scales()) {
    const Values& levels = format.bits == 8 ? kE4m3Levels : kE2m1Levels;
    const float spanning = std::abs(edge) / levels.back();
    const float scale = format.encoding == Encoding::nvfp4
                            ? nearest_level(kE4m3Levels, spanning)
                            : std::exp2(std::round(std::log2(spanning)));
    for (float& value : group) {
      value = std::copysign(scale * nearest_level(levels, std::abs(value) / scale), value);
    }
    return;
  }
  const float top = (1 << format.bits) - 1;
  const float scale = edge / std::round(edge / ((edge == low ? high - low : low - high) / top));
  for (float& value : group) {
    const float code = std::clamp(std::round((value - edge) / scale), 0.0F, top);
    value = from_bf16(to_bf16(scale)) * code + from_bf16(to_bf16(edge));
  }
}

// A number from `low` to `high`. RapidCheck's own ranges start narrow, and grow with each case.
rc::Gen<int> between(int low, int high) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

Format any_format() {
  const std::vector<Format> formats = quantized_formats();
  // The three minifloats, which come last, are drawn as often as all the affine formats.
  const int last = static_cast<int>(formats.size()) - 1;
  return formats[*rc::gen::oneOf(between(0, last - 3), between(last - 2, last))];
}

// Groups of any spread and offset that nvfp4 holds, some with outliers, zeros or repeats.
Values any_row() {
  const int exponent = *between(-40, -6);
  const int offset = *rc::gen::oneOf(rc::gen::just(0), between(-(1 << 16), 1 << 16));
  const int spread = 1 << *between(0, 16);
  const auto whole = rc::gen::weightedOneOf<int>(
      {{100, between(-spread, spread)}, {1, between(-(1 << 16), 1 << 16)}});
  Values row;
  for (const int number : *rc::gen::container<std::vector<int>>(kColumns, whole)) {
    row.push_back(std::ldexp(static_cast<float>(number + offset), exponent));
  }
  return row;
}

// The squared error of a grid that spans the group, which the quantizer's choice must not exceed.
double error_bound(std::span<const float> group, const Format& format) {
  const auto [low, high] = std::ranges::minmax(group);
  const double largest = std::max(-low, high);
  const double range = double{high} - low;
  double sum = 0;
  for (const double value : group) {
    // Half a step, and the rounding of the bias and the scale to bf16.
    double error = range / ((1 << format.bits) - 1) / 2 + (largest + range) * 0x1p-8;
    if (format.has_byte_scales()) {
      // Half the last bit of the value, or of a subnormal one under the next scale up.
      const Values& levels = format.bits == 8 ? kE4m3Levels : kE2m1Levels;
      const double scale =
          2 * largest / levels.back() + (format.encoding == Encoding::nvfp4 ? 0x1p-8 : 0);
      error = std::max(std::abs(value) / (format.bits == 8 ? 16 : 4), scale * levels[1] / 2);
    }
    sum += error * error;
  }
  return sum;
}

// One row's arrays, and the values that the format's definition gives them, read bit by bit.
struct PackedRow {
  explicit PackedRow(const Matrix& matrix) : format(matrix.format()) {
    matrix.read_rows(0, 0, 1, {codes.data(), scales.data(), biases.data()});
  }

  [[nodiscard]] float value(int column) const {
    int code = 0;
    for (int bit = 0, at = column * format.bits; bit < format.bits; ++bit, ++at) {
      code |= (codes[at / 8] >> at % 8 & 1) << bit;
    }
    const int group = column / format.group;
    if (format.encoding == Encoding::affine) {
      return read_float(format.type, scales.data(), group) * code +
             read_float(format.type, biases.data(), group);
    }
    const int sign = 1 << (format.bits - 1);
    const float level = (format.bits == 8 ? kE4m3Levels : kE2m1Levels).at(code % sign);
    const float scale = format.encoding == Encoding::nvfp4 ? kE4m3Levels.at(scales[group])
                                                           : std::ldexp(1.0F, scales[group] - 127);
    return (code < sign ? level : -level) * scale;
  }

  Format format;
  std::array<std::uint8_t, kColumns> codes{};
  std::array<std::uint8_t, kColumns> scales{};
  std::array<std::uint8_t, kColumns> biases{};
};

RC_GTEST_PROP(Formats, ARoundTripStaysWithinTheFormatsBound, ()) {
  const Format format = any_format();
  const Values row = any_row();
  const Values rounded = round_trip(row, format);
  for (int first = 0; first < kColumns; first += format.group) {
    const Values before(&row[first], &row[first] + format.group);
    const Values after(&rounded[first], &rounded[first] + format.group);
    RC_ASSERT(squared_distance(before, after) <= error_bound(before, format));
  }
}

RC_GTEST_PROP(Formats, CodesArePackedAsALittleEndianBitStream, ()) {
  const Format format = any_format();
  const auto seed = *rc::gen::arbitrary<std::uint64_t>();
  for (const MatrixPtr& matrix : {quantized_matrix(float_matrix(any_row()), format),
                                  synthetic_matrix("m", {1, 1, kColumns}, format, {seed, 1})}) {
    const PackedRow packed(*matrix);
    const Values decoded = values_of(*matrix);
    for (int column = 0; column < kColumns; ++column) {
      RC_ASSERT(decoded[column] == packed.value(column));
    }
  }
}

RC_GTEST_PROP(Formats, Bf16IsTheNearestValueAndEvenOnATie, ()) {
  const int below = *between(0, 0x7f7e) + *between(0, 1) * 0x8000;
  const int rest = *rc::gen::oneOf(between(0, 0xffff), between(0x7fff, 0x8001));
  const float value = float_from_bits(static_cast<std::uint32_t>(below) << 16 | rest);
  const double down = std::abs(double{value} - from_bf16(below));
  const double up = std::abs(double{value} - from_bf16(below + 1));
  RC_ASSERT(int{to_bf16(value)} == below + (down == up ? below % 2 : int{up < down}));
}

TEST(FormatNames, RoundTrip) {
  for (const Format& format : quantized_formats()) {
    EXPECT_EQ(parse_format(format_name(format)), format);
  }
  EXPECT_EQ(parse_format("q4"), Format::affine(4, 64, FloatType::bf16));
  EXPECT_EQ(parse_format("q4g64"), parse_format("q4"));
  EXPECT_EQ(parse_format("q8g32"), Format::affine(8, 32));
  EXPECT_EQ(format_name(Format::floats(FloatType::f16)), "f16");
  EXPECT_TRUE(fails_with([] { parse_format("q7"); }, {"'q7'", "q4g32", "mxfp4"}));
}

TEST(Quantizer, LosesLessThanMlx) {
  for (const Values& values :
       {draw(std::normal_distribution<float>()), draw(std::normal_distribution<float>(5, 1)),
        draw(std::student_t_distribution<float>(3))}) {
    for (const Format& format : quantized_formats()) {
      Values by_mlx = values;
      for (std::size_t i = 0; i < values.size(); i += format.group) {
        round_as_mlx(std::span(by_mlx).subspan(i, format.group), format);
      }
      EXPECT_LE(squared_distance(round_trip(values, format), values),
                squared_distance(by_mlx, values))
          << format_name(format);
    }
  }
}

TEST(Quantizer, KeepsWhatTheFormatCanHold) {
  Values ramp;
  Values mxfp4;
  Values mxfp8;
  Values nvfp4;
  for (int i = 0; i < kColumns; ++i) {
    ramp.push_back(static_cast<float>(i % 16 - 5) / 8);
    const float e2m1 = kE2m1Levels[i % 8] * (i % 16 < 8 ? 1 : -1);
    mxfp4.push_back(std::ldexp(e2m1, i / 32 * 20 - 110));
    mxfp8.push_back(std::ldexp(i % 32 == 0 ? -448 : kE4m3Levels[i % 127], i / 32 * 20 - 110));
    nvfp4.push_back(e2m1 * kE4m3Levels[126 - i / 16 * 125 / 23]);
  }
  EXPECT_EQ(round_trip(ramp, Format::affine(4)), ramp);
  EXPECT_EQ(round_trip(mxfp4, Format::mxfp4()), mxfp4);
  EXPECT_EQ(round_trip(mxfp8, Format::mxfp8()), mxfp8);
  EXPECT_EQ(round_trip(nvfp4, Format::nvfp4()), nvfp4);
  for (const Format& format : quantized_formats()) {
    for (const float constant : {0.0F, -0.0F, -3.0F}) {
      EXPECT_EQ(round_trip(Values(kColumns, constant), format), Values(kColumns, constant));
    }
  }
}

TEST(Quantizer, HandlesAnyMagnitude) {
  for (const Format& format : quantized_formats()) {
    if (format.encoding == Encoding::nvfp4) {
      continue;  // Its scales span only 2^-9 to 448.
    }
    const double allowed = std::max(0.02, 3.0 / (1 << (2 * format.bits)));
    for (const int exponent : {-140, -120, -60, 60, 120}) {
      Values values = draw(std::normal_distribution<float>());
      std::ranges::for_each(values, [&](float& value) { value = std::ldexp(value, exponent); });
      const double energy = squared_distance(values, Values(values.size()));
      // Steps too small for a normal float are lost.
      EXPECT_LT(squared_distance(round_trip(values, format), values), allowed * energy + 0x1p-220)
          << format_name(format) << " at 2^" << exponent;
    }
  }
}

TEST(Quantizer, RefusesValuesThatAreNotFinite) {
  for (const float bad : {std::nanf(""), HUGE_VALF}) {
    Values values(kColumns, 1);
    values[70] = bad;
    EXPECT_TRUE(fails_with([&] { round_trip(values, Format::affine(4)); }, {"weights", "finite"}));
  }
}

TEST(Quantizer, RefusesValuesBeyondNvfp4) {
  EXPECT_TRUE(fails_with([] { round_trip(Values(kColumns, -3000), Format::nvfp4()); },
                         {"weights", "too large for nvfp4"}));
}

TEST(Quantizer, LeavesWhatItCannotOrNeedNotQuantize) {
  const MatrixPtr ragged = float_matrix(Values(96), 96);
  EXPECT_EQ(quantized_matrix(ragged, Format::affine(4)), ragged);
  const MatrixPtr quantized = quantized_matrix(ragged, Format::affine(8, 32));
  EXPECT_EQ(quantized->format(), Format::affine(8, 32));
  EXPECT_EQ(quantized_matrix(quantized, Format::mxfp4()), quantized);
}

TEST(Matrices, RowsDoNotDependOnHowTheyAreRead) {
  const MatrixShape shape{3, 200, kColumns};
  const MatrixPtr floats = synthetic_matrix("m", shape, Format::floats(FloatType::bf16), {1, 1});
  for (const Format& format : quantized_formats()) {
    for (const MatrixPtr& matrix :
         {floats, quantized_matrix(floats, format), synthetic_matrix("m", shape, format, {1, 1})}) {
      const Values whole = values_of(*matrix, 2);
      Values some(3 * kColumns);
      matrix->read_values(2, 171, some);
      EXPECT_TRUE(std::equal(some.begin(), some.end(), whole.begin() + 171 * kColumns));
      EXPECT_NE(whole, values_of(*matrix, 1));
    }
  }
}

TEST(SyntheticMatrix, KeepsADeviationBelowTheSmallestNvfp4Scale) {
  const Values values =
      values_of(*synthetic_matrix("m", {1, 200, kColumns}, Format::nvfp4(), {5, 0.003F}));
  EXPECT_NEAR(std::sqrt(squared_distance(values, Values(values.size())) / values.size()), 0.003,
              0.0002);
}

// A GPU makes the weights from these functions, so the host must index them as documented.
TEST(SyntheticMatrix, IndexesThroughAStackOfMoreThan32Bits) {
  const MatrixShape shape{1024, 1 << 20, 128};
  const Format format = Format::affine(4);
  const SyntheticRecipe recipe{9, 1};
  Values row(128);
  synthetic_matrix("m", shape, format, recipe)->read_values(1000, 5, row);
  const std::uint64_t index = (1000ULL * shape.rows + 5) * 128 + 64;
  std::uint8_t scales[4];
  std::uint8_t biases[4];
  write_synthetic_factors(recipe, format, 128, index / 128, {nullptr, scales, biases});
  const float code = synthetic_codes(recipe, format, index / 16) & 15;
  EXPECT_EQ(row[64],
            read_float(format.type, scales, 1) * code + read_float(format.type, biases, 1));
}

}  // namespace
}  // namespace moerun::fixtures
