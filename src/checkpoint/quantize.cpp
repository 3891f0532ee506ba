#include "checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "checkpoint/conversion.h"

namespace moerun {
namespace {

// Four floats, which every processor that we run on handles in one instruction.
using Lanes = float __attribute__((vector_size(16)));
using IntLanes = int __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kLargestGroup = 128;

using Group = std::span<const float>;
using Codes = std::array<int, kLargestGroup>;

Lanes load(Group values, std::size_t first) {
  Lanes lanes;
  std::memcpy(&lanes, &values[first], sizeof lanes);
  return lanes;
}

void store(IntLanes lanes, Codes& codes, std::size_t first) {
  std::memcpy(&codes[first], &lanes, sizeof lanes);
}

Lanes smaller(Lanes a, Lanes b) {
  return a < b ? a : b;
}

Lanes larger(Lanes a, Lanes b) {
  return a > b ? a : b;
}

float total(Lanes lanes) {
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

// For magnitudes below 2^22: the sum has no bits left for a fraction.
template <class T>
T nearest_whole(T value) {
  return (value + 0x1.8p23F) - 0x1.8p23F;
}

struct Summary {
  float low = 0;
  float high = 0;
  float sum = 0;
};

Summary summarize(Group values) {
  Lanes low = load(values, 0);
  Lanes high = low;
  Lanes sum{};
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    const Lanes lanes = load(values, i);
    low = smaller(low, lanes);
    high = larger(high, lanes);
    sum += lanes;
  }
  return {std::min({low[0], low[1], low[2], low[3]}),
          std::max({high[0], high[1], high[2], high[3]}), total(sum)};
}

// The values scale * code + bias. Codes are chosen after the rounding to bf16, to make up for it.
class Grid {
 public:
  Grid(float scale, float bias, float top_code)
      : scale_(from_bf16(to_bf16(scale))),
        bias_(from_bf16(to_bf16(bias))),
        inverse_(std::isnormal(scale_) ? 1 / scale_ : 0),
        top_code_(Lanes{} + top_code) {}

  [[nodiscard]] float scale() const { return scale_; }
  [[nodiscard]] float bias() const { return bias_; }

  // Where values lie, in steps from the bias.
  [[nodiscard]] Lanes steps(Lanes values) const { return (values - bias_) * inverse_; }
  [[nodiscard]] Lanes codes(Lanes steps) const {
    return nearest_whole(smaller(larger(steps, Lanes{}), top_code_));
  }

 private:
  float scale_;
  float bias_;
  float inverse_;
  Lanes top_code_;
};

// A grid, and sums over a group of what its codes leave over, in steps.
struct Trial {
  Grid grid;
  float codes = 0;
  float squared_codes = 0;
  float misses = 0;
  float misses_by_code = 0;
  float squared_misses = 0;

  [[nodiscard]] double error() const {
    return static_cast<double>(squared_misses) * grid.scale() * grid.scale();
  }
};

Trial try_grid(Group values, const Grid& grid) {
  std::array<Lanes, 5> sums{};
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    const Lanes steps = grid.steps(load(values, i));
    const Lanes codes = grid.codes(steps);
    const Lanes misses = steps - codes;
    sums[0] += codes;
    sums[1] += codes * codes;
    sums[2] += misses;
    sums[3] += misses * codes;
    sums[4] += misses * misses;
  }
  return {grid, total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3]), total(sums[4])};
}

// The least-squares line through the values, with the trial's codes held fixed.
Grid refit(const Trial& trial, float count, float top_code) {
  const float spread = count * trial.squared_codes - trial.codes * trial.codes;
  if (spread <= 0) {
    return trial.grid;
  }
  const float slope = (count * trial.misses_by_code - trial.codes * trial.misses) / spread;
  const float shift = (trial.misses - slope * trial.codes) / count;
  const float scale = trial.grid.scale();
  return {scale + scale * slope, trial.grid.bias() + scale * shift, top_code};
}

// Starts from the better of two grids that begin at the end of larger magnitude: one spans the
// range, and the other is MLX's, stretched to put zero on a step. Then refits it if that helps.
Grid choose_grid(Group values, const Summary& summary, float top_code) {
  const bool from_low = std::abs(summary.low) > std::abs(summary.high);
  const float edge = from_low ? summary.low : summary.high;
  const float step = ((from_low ? summary.high : summary.low) - edge) / top_code;
  if (!std::isnormal(step)) {
    return {0, edge, top_code};
  }
  Trial best = try_grid(values, {step, edge, top_code});
  const auto consider = [&](const Grid& grid) {
    const Trial trial = try_grid(values, grid);
    if (std::isnormal(grid.scale()) && trial.error() < best.error()) {
      best = trial;
    }
  };
  consider({edge / nearest_whole(edge / step), edge, top_code});
  consider(refit(best, values.size(), top_code));
  return best.grid;
}

void quantize_affine(Group values, const Summary& summary, int bits, Codes& codes,
                     std::uint8_t* scale_out, std::uint8_t* bias_out) {
  const Grid grid = choose_grid(values, summary, (1 << bits) - 1);
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    store(__builtin_convertvector(grid.codes(grid.steps(load(values, i))), IntLanes), codes, i);
  }
  const std::uint16_t scale = to_bf16(grid.scale());
  const std::uint16_t bias = to_bf16(grid.bias());
  std::memcpy(scale_out, &scale, sizeof scale);
  std::memcpy(bias_out, &bias, sizeof bias);
}

// A float of a few bits, with a sign and subnormal values.
struct Minifloat {
  int mantissa_bits;
  int sign_bit;  // As a mask.
  float smallest_normal;
  float largest;
};

constexpr Minifloat kE2m1{1, 8, 1, 6};
constexpr Minifloat kE4m3{3, 128, 0x1p-6F, 448};

// Writes the nearest codes to the values times `inverse_scale`, and returns the squared error in
// units of the scale.
float encode(Group values, const Minifloat& type, float inverse_scale, Codes& codes) {
  const int first_binade = static_cast<int>(bits_of(type.smallest_normal));
  const int spare_bits = 23 - type.mantissa_bits;
  Lanes error{};
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    const Lanes scaled = load(values, i) * inverse_scale;
    const Lanes magnitude = larger(scaled, -scaled);
    const Lanes clipped = smaller(magnitude, Lanes{} + type.largest);
    const IntLanes binade =
        std::bit_cast<IntLanes>(larger(clipped, Lanes{} + type.smallest_normal)) & 0x7f800000;
    // The last bit of this float is worth one step of the binade, so adding it rounds to a step.
    const IntLanes pivot = binade + (spare_bits << 23);
    const Lanes sum = clipped + std::bit_cast<Lanes>(pivot);
    const Lanes miss = magnitude - (sum - std::bit_cast<Lanes>(pivot));
    error += miss * miss;
    const IntLanes code =
        (std::bit_cast<IntLanes>(sum) - pivot) + ((binade - first_binade) >> spare_bits);
    store(code | ((scaled < 0) & type.sign_bit), codes, i);
  }
  return total(error);
}

// Takes the better of the two scales around the one that just spans the values; MLX takes the
// nearer. Returns its byte.
std::uint8_t quantize_minifloats(Group values, float largest, const Format& format, Codes& codes) {
  const Minifloat& type = format.encoding == Encoding::mxfp8 ? kE4m3 : kE2m1;
  const float spanning = largest / type.largest;
  const bool exponent = format.encoding != Encoding::nvfp4;
  const auto error_under = [&](int byte, Codes& out) {
    const double scale = exponent ? 1.0 / float_from_bits((254 - byte) << 23) : from_e4m3(byte);
    return encode(values, type, static_cast<float>(1 / scale), out) * scale * scale;
  };
  const int finer = exponent ? static_cast<int>(bits_of(spanning) >> 23)
                             : std::clamp(e4m3_below(spanning), 1, e4m3_below(kE4m3.largest) - 1);
  Codes coarser;
  if (error_under(finer + 1, coarser) < error_under(finer, codes)) {
    std::copy_n(coarser.begin(), values.size(), codes.begin());
    return finer + 1;
  }
  return finer;
}

void pack(const Codes& codes, const Format& format, std::uint8_t* __restrict out) {
  const std::int64_t bytes = format.code_bytes(format.group);
  if (format.bits == 8) {
    std::copy_n(codes.begin(), bytes, out);
  } else if (format.bits == 4) {
    for (std::int64_t i = 0; i < bytes; ++i) {
      out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
  } else {
    // Eight codes fill as many bytes as one has bits.
    for (std::int64_t run = 0; run < format.group / 8; ++run) {
      std::uint64_t word = 0;
      for (int i = 0; i < 8; ++i) {
        word |= static_cast<std::uint64_t>(codes[8 * run + i]) << (i * format.bits);
      }
      std::memcpy(out + run * format.bits, &word, format.bits);
    }
  }
}

class QuantizedMatrix final : public Matrix {
 public:
  QuantizedMatrix(MatrixPtr source, Format format)
      : Matrix(source->name(), {source->experts(), source->rows(), source->columns()}, format),
        source_(std::move(source)) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const int batch = std::min(count, rows_per_batch());
    const auto buffer = std::make_unique_for_overwrite<float[]>(std::int64_t{batch} * columns());
    std::int64_t group = 0;
    for (int done = 0; done < count; done += batch) {
      const std::span values(buffer.get(), std::int64_t{std::min(batch, count - done)} * columns());
      source_->read_values(expert, first_row + done, values);
      for (std::size_t i = 0; i < values.size(); i += format().group) {
        quantize_group(values.subspan(i, format().group), group++, out);
      }
    }
  }

 private:
  void quantize_group(Group values, std::int64_t index, const RowBuffers& out) const {
    const Summary summary = summarize(values);
    if (!std::isfinite(summary.sum) || !std::isfinite(summary.high - summary.low)) {
      fail("cannot quantize {}: it holds a value that is not finite", name());
    }
    Codes codes;
    if (format().has_byte_scales()) {
      const float largest = std::max(std::abs(summary.low), std::abs(summary.high));
      if (format().encoding == Encoding::nvfp4 && largest > kE2m1.largest * kE4m3.largest) {
        fail("cannot quantize {}: it holds {}, which is too large for nvfp4", name(), largest);
      }
      out.scales[index] = quantize_minifloats(values, largest, format(), codes);
    } else {
      quantize_affine(values, summary, format().bits, codes, out.scales + 2 * index,
                      out.biases + 2 * index);
    }
    pack(codes, format(), out.codes + index * format().code_bytes(format().group));
  }

  MatrixPtr source_;
};

}  // namespace

MatrixPtr quantized_matrix(MatrixPtr source, Format format) {
  if (std::ranges::count(quantized_formats(), format) == 0) {
    fail("cannot quantize to {}: choose from {}", format_name(format), quantized_format_names());
  }
  if (source->format().encoding != Encoding::floats || !format.fits(source->columns())) {
    return source;
  }
  return std::make_shared<QuantizedMatrix>(std::move(source), format);
}

Linear QuantizedWeights::linear(const LinearRequest& request) {
  Linear result = source_.linear(request);
  const MatrixPtr stored = result.weight;
  if (!request.stays_float) {
    result.weight = quantized_matrix(stored, quantization_.format_for(request.role));
  }
  if (conversion_ != nullptr) {
    conversion_->add(request, result, result.weight != stored);
  }
  return result;
}

std::vector<std::int64_t> QuantizedWeights::integers(const IntegerRequest& request) {
  std::vector<std::int64_t> values = source_.integers(request);
  if (conversion_ != nullptr) {
    conversion_->add(request, values);
  }
  return values;
}

std::vector<float> QuantizedWeights::vector(const VectorRequest& request) {
  std::vector<float> values = source_.vector(request);
  if (conversion_ != nullptr) {
    conversion_->add(request, values);
  }
  return values;
}

}  // namespace moerun
