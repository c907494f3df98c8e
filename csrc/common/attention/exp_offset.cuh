// How softmax subtracts the row max. With c = scale * log2(e), exp(scale * (s - row_max)) is exp2(s
// * c - offset), which takes one FMA and one exp2 for each score. This file finds that offset, and
// handles the rows whose max is too large for the trick to be accurate.
#pragma once

#include "common/util/math.h"

namespace fae {

// The rounding error of an offset moves a row's largest P off its power of two. Rounding P to 16 or
// 8 bits takes that error out of PV but not out of the row's sum. Below this bound it is under a
// tenth of fp16's last bit.
inline constexpr float kMaxOffset = 0x1p12f;

// With p = exp2(s * c - offset), a score equal to the row max gets p = 2^lift_log2.
FAE_DEVICE float offset_of(float row_max, float c, int lift_log2) {
  return lift_log2 == 0 ? __fmul_rn(row_max, c) : fmaf(row_max, c, -lift_log2);
}

FAE_DEVICE bool needs_shift(float offset) { return !(fabsf(offset) < kMaxOffset); }

// The general form, p = exp2((s - shift) * c - offset). `shift` is 0 unless the offset would reach
// kMaxOffset. Then the row max is subtracted from the scores first.
struct ExpOffset {
  float shift;
  float offset;

  FAE_DEVICE ExpOffset(float row_max, float c, int lift_log2)
      : shift(0.f), offset(offset_of(row_max, c, lift_log2)) {
    if (needs_shift(offset)) {
      shift = row_max;
      offset = -lift_log2;
    }
  }

  // log2 of p for a score equal to the row max: the lift, plus the rounding error of the offset.
  FAE_DEVICE float exponent_of(float row_max, float c) const {
    return shift == 0.f ? fmaf(row_max, c, -offset) : -offset;
  }

  // The factor that converts sums made with an earlier ExpOffset to this one.
  FAE_DEVICE float factor_from(ExpOffset earlier, float c) const {
    return exp2f((earlier.shift - shift) * c + (earlier.offset - offset));
  }
};

}  // namespace fae
