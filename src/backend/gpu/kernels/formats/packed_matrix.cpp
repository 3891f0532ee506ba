#include "backend/gpu/kernels/formats/packed_matrix.h"

#include "base/fail.h"

namespace moerun::gpu {

DecoderKind decoder_for(const Format& format) {
  switch (format.has_row_scales ? Encoding::iq3_s : format.encoding) {
    case Encoding::floats:
      return DecoderKind::bf16;
    case Encoding::mxfp4:
      return DecoderKind::mxfp4;
    case Encoding::mxfp8:
      return DecoderKind::mxfp8;
    case Encoding::nvfp4:
      return DecoderKind::nvfp4;
    case Encoding::affine:
      if (format.type != FloatType::bf16) {
        return DecoderKind::wide_affine;
      }
      if (format.group < kTileColumns || (format.bits != 4 && format.bits != 8)) {
        return DecoderKind::affine;
      }
      return format.bits == 4 ? DecoderKind::q4 : DecoderKind::q8;
    default:
      fail("the GPU cannot run weights in {}: use --device cpu", format_name(format));
  }
}

}  // namespace moerun::gpu
