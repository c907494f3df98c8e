// Conditional rescaling: when a row's softmax reference moves to a new maximum.
//
// Softmax is exact for any per-row reference r: p = exp(s - r), divided by the sum of p. But P is
// rounded to 16 bits for PV, and only a key whose score is r escapes that rounding. Among many
// similar keys the errors average out. The error of a dominant key goes straight into out, and
// through delta the backward pass turns it into a false dq and dk.
//
// So each row has a limit on P, which is the weight of 160 of its usual keys, and the reference
// moves when one key outweighs that. In a peaked row the limit is hardly above the reference's own
// P, which gives the usual running maximum. In a flat row the reference stays, and O is not
// rescaled.
//
// The rule looks at nothing but the row, so a row's bits do not depend on its neighbours.
#pragma once

#include "common/params/forward.h"

namespace fae {

template <DType kDType>
struct RescaleRule {
  // With normal scores of any deviation, out then has at most 1.1 times the error of a running
  // maximum over 2048 keys. With 128, standard normal inputs pass the limit often enough to cost 2%
  // (H200).
  static constexpr int kLimitKeys = 160;

  // The reference's P is 2 to this power. fp16 needs that for the faint keys behind a sink, which
  // together may weigh much: at 2^0 a key that trails by 17 would round to nothing.
  static constexpr int kLiftLog2 = kDType == DType::fp16 ? 8 : 0;
  static constexpr float kReferenceP = 1 << kLiftLog2;
  static_assert(kLimitKeys * kReferenceP < 65504, "fp16 must hold every P");

  // A row's new limit is slope * (a tile's sum of P) + intercept. The tile has kKeys, of which the
  // row sees `seen`. Less than half is too small a sample, and gives the limit 0: such a row keeps
  // its running maximum, and takes a limit from its next tile.
  template <int kKeys>
  static FAE_DEVICE float limit_slope(int seen = kKeys) {
    static_assert(kKeys <= kLimitKeys);
    float const slope = kLimitKeys / float(seen);
    return seen < kKeys / 2 ? 0.f : slope;
  }

  // For a tile that holds the reference's own key. That is no usual one, so it counts once.
  static FAE_DEVICE float limit_intercept(float slope) {
    return (__saturatef(slope) - slope) * kReferenceP;
  }
};

}  // namespace fae
