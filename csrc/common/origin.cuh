// Where a row's exponents are counted from.
#pragma once

#include "common/portable.h"

namespace fae {

// p = exp2((s - shift) * c - offset). The offset alone makes that one FMA, but its rounding error
// grows with it and would in the end overflow p. Huge references are subtracted first instead.
struct Origin {
  float shift;
  float offset;

  FAE_DEVICE Origin(float reference, float c) : shift(0.f) {
    offset = __fmul_rn(reference, c);  // the host compiler would see it in the initialiser list
    if (!(fabsf(offset) < 0x1p20f)) {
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
