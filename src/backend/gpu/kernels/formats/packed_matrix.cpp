#include "backend/gpu/kernels/formats/packed_matrix.h"

#include <algorithm>

namespace moerun::gpu {
namespace {

using enum DecoderKind;

struct Choice {
  DecoderKind decoder;
  int group_bytes;  // Of one row's scale and bias.
  FloatType type = FloatType::f16;
};

Choice affine_choice(const Format& format, FloatType type) {
  if (type != FloatType::bf16) {
    return {wide_affine, 2 * bytes_of(type), type};
  }
  const bool is_tuned = format.group >= kTileColumns && (format.bits == 4 || format.bits == 8);
  return {!is_tuned ? affine : format.bits == 4 ? q4 : q8, 4, type};
}

Choice zero_point_choice(const Format& format) {
  return {format.bits == 4 && format.group >= kTileColumns ? int4 : zero_point, 4, format.type};
}

Choice centred_choice(const Format& format) {
  if (format.type != FloatType::f16) {
    return affine_choice(format, format.type);  // The bias is a power of two times the scale.
  }
  if (format.group == 32 && (format.bits == 4 || format.bits == 5 || format.bits == 8)) {
    return {format.bits == 4 ? q4_0 : format.bits == 5 ? q5_0 : q8_0, 2};
  }
  return zero_point_choice(format);
}

Choice choose(const Format& format) {
  switch (format.encoding) {
    case Encoding::floats:
      break;
    case Encoding::affine:
      return format.with_row_scales(false) == Format::affine(5, 32, FloatType::f16)
                 ? Choice{q5_1, 4}
                 : affine_choice(format, format.type);
    case Encoding::centred:
      return centred_choice(format);
    case Encoding::zero_point:
      return format.type == FloatType::f32 ? affine_choice(format, format.type)
                                           : zero_point_choice(format);
    case Encoding::table:
      return {iq4_nl, 2};
    case Encoding::fp8:
      return {fp8, 4};
    case Encoding::mxfp4:
      return {mxfp4, 1};
    case Encoding::mxfp8:
      return {mxfp8, 1};
    case Encoding::nvfp4:
      return {nvfp4, 1};
    case Encoding::nested_affine:
      return format.bits == 2 ? Choice{q2_k, 1} : Choice{format.bits == 4 ? q4_k : q5_k, 2};
    case Encoding::nested_centred:
      return {format.bits == 6 ? q6_k : nested_centred, 1};
    case Encoding::nested_table:
      return {iq4_xs, 1};
    case Encoding::iq2_xs:
      return {iq2_xs, 2};
    case Encoding::iq3_xxs:
      return {iq3_xxs, 0};
    case Encoding::iq3_s:
      return {iq3_s, 3};
  }
  return {bf16, 0};
}

}  // namespace

TileFormat tile_format(const Format& stored) {
  const Choice choice = choose(stored);
  const bool is_floats = stored.encoding == Encoding::floats;
  TileFormat format;
  format.decoder = choice.decoder;
  format.bits = is_floats ? 16 : stored.bits;
  format.groups = is_floats ? 0 : std::max(1, kTileColumns / stored.group);
  format.type = choice.type;
  format.tile_bytes =
      kStripRows * (kTileColumns / 8 * format.bits + format.groups * choice.group_bytes);
  format.header_bytes = kStripRows * static_cast<int>(stored.header_bytes(kSpanColumns));
  format.has_row_scales = stored.has_row_scales;
  return format;
}

}  // namespace moerun::gpu
