// Conditional rescaling: the rule for when online softmax updates a row's max.
//
// Softmax is exact for any per-row constant m: p = exp(s - m), divided by the sum of p. So, as in
// FlashAttention 4, the "row max" m is updated lazily and may lie below the true maximum. Each
// update that is skipped saves rescaling O.
//
// A stale m costs accuracy, though. P is rounded to 16 bits for PV, and only a key whose score
// equals m escapes that rounding. Among many similar keys the errors average out. But the error of
// a dominant key goes straight into out, and through delta the backward pass turns it into a false
// dq and dk.
//
// So the threshold is not a constant. Each row has a limit on P, equal to the total P of 160 of its
// typical keys, and m is updated when a single key exceeds the limit. In a peaked row the limit is
// hardly above the P of the max itself, which gives the usual running maximum. In a flat row m
// stays, and O is not rescaled.
//
// The rule looks at nothing but the row, so a row's bits do not depend on its neighbours.
#pragma once

#include "common/params/forward.h"

namespace fae {

template <DType kDType>
struct RescaleRule {
  // With normally distributed scores of any deviation, out over 2048 keys then has at most 1.1
  // times the error that a running maximum gives. With a limit of 128 keys, standard normal inputs
  // exceed it often enough to cost 2% (H200).
  static constexpr int kLimitKeys = 160;

  // A score equal to the row max gets P = 2^kLiftLog2. fp16 needs the lift for the faint keys
  // behind an attention sink, whose total may matter: without it, a score 17 below the max would
  // round to P = 0.
  static constexpr int kLiftLog2 = kDType == DType::fp16 ? 8 : 0;
  static constexpr float kRowMaxP = 1 << kLiftLog2;
  static_assert(kLimitKeys * kRowMaxP < 65504, "fp16 must hold every P");

  // A row's new limit is slope * (a tile's sum of P) + intercept. The tile has kKeys keys, of which
  // the row sees `seen`. Less than half is too small a sample, and gives the limit 0. Such a row
  // tracks its true maximum, and takes a limit from its next tile.
  template <int kKeys>
  static FAE_DEVICE float limit_slope(int seen = kKeys) {
    static_assert(kKeys <= kLimitKeys);
    float const slope = kLimitKeys / float(seen);
    return seen < kKeys / 2 ? 0.f : slope;
  }

  // For the tile that set the row max. The key with that score is not a typical one, so the
  // intercept makes it count once in the limit, and not `slope` times.
  static FAE_DEVICE float limit_intercept(float slope) {
    return (__saturatef(slope) - slope) * kRowMaxP;
  }
};

}  // namespace fae
