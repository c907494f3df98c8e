// Conditional rescaling: when a row's softmax reference moves to a new maximum.
//
// Softmax is exact for any per-row reference r: p = exp(s - r), divided by the sum of p. But P is
// rounded to 16 bits for PV, and only a key whose score is r escapes that rounding. Among many
// similar keys the errors average out. The error of a dominant key goes straight into out, and
// through delta the backward pass turns it into a false dq and dk.
//
// So each row has a limit on P, which is the weight of 128 of its usual keys, and the reference
// moves when one key outweighs that. In a peaked row the limit is hardly above the reference's own
// P, which gives the usual running maximum. In a flat row the reference stays, and O is not
// rescaled.
//
// The rule looks at nothing but the row, so a row's bits do not depend on its neighbours.
#pragma once

#include "common/params.h"

namespace fae {

template <DType kDType>
struct RescaleRule {
  // With 128, out has at most 1.1 times the error of a running maximum for normal scores of any
  // deviation, and a deviation of 1 passes the limit in under 0.2% of a warp's tiles.
  static constexpr int kLimitKeys = 128;

  // The reference's P is 2 to this power. fp16 needs that for the faint keys behind a sink, which
  // together may weigh much: at 2^0 a key that trails by 17 would round to nothing.
  static constexpr int kLiftLog2 = kDType == DType::fp16 ? 8 : 0;
  static constexpr float kLeastLimit = 1 << kLiftLog2;
  static constexpr float kMostLimit = kLimitKeys * kLeastLimit;  // fp16 ends below 2^16

  // The limit from a tile that sums to `sum` over the `seen` of its kKeys that the row sees. Less
  // than half a tile is too small a sample.
  template <int kKeys>
  static FAE_DEVICE float limit_from(float sum, float seen = kKeys) {
    float const spread = seen < kKeys / 2 ? 0.f : kLimitKeys / seen;
    // The reference's own key is no usual one, so it counts once.
    float const limit = fmaf(sum - kLeastLimit, spread, kLeastLimit);
    return fminf(fmaxf(limit, kLeastLimit), kMostLimit);
  }
};

}  // namespace fae
