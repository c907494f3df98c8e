// Where a row's exponents are counted from.
#pragma once

#include "common/portable.h"

namespace fae {

// The largest offsets for P in each format. Rounded to e4m3, a row's largest P would lose the
// offset's error while the row's sum kept it, so that error must be negligible.
inline constexpr float kMaxOffset = 0x1p20f;
inline constexpr float kMaxE4m3Offset = 0x1p12f;

// p = exp2((s - shift) * c - offset). The offset alone makes that one FMA, but its rounding error
// grows with it and would in the end overflow p. Huge references are subtracted first instead.
struct Origin {
  float shift;
  float offset;

  FAE_DEVICE Origin(float reference, float c, float max_offset = kMaxOffset) : shift(0.f) {
    offset = __fmul_rn(reference, c);  // the host compiler would see it in the initialiser list
    if (!(fabsf(offset) < max_offset)) {
      shift = reference;
      offset = 0.f;
    }
  }

  // What the rounding of the offset adds to every exponent.
  FAE_DEVICE float error(float reference, float c) const {
    return shift == 0.f ? fmaf(reference, c, -offset) : 0.f;
  }
};

}  // namespace fae
