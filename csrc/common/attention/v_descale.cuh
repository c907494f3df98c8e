// Summing O over tiles of an e4m3 V that each have a descale of their own.
#pragma once

#include "common/util/fragment.cuh"

namespace fae {

// The unit in which a row's O is summed over tiles of V that each have a descale. It is the largest
// that the row has seen, so that no ratio can overflow, and no masked tile changes a bit.
class ValueUnit {
 public:
  // Before a tile's PV, with its P not yet packed. `seen` has the keys that each row sees.
  template <int kKeys, int kCols>
  FAE_DEVICE void admit(float descale, int first_key, Range const (&seen)[2],
                        Fragment<kKeys>& probs, Fragment<kCols>& out) {
    if (descale == unit_[0] && descale == unit_[1]) return;
    RowPair of_probs = {1.f, 1.f};
    RowPair of_out = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& unit = unit_[half];
      if (descale == unit || seen[half].clamped({first_key, first_key + kKeys}).empty()) continue;
      if (fabsf(descale) > fabsf(unit)) {
        of_out[half] = unit / descale;
        unit = descale;
      } else {
        of_probs[half] = descale / unit;
      }
    }
    probs.scale_rows(of_probs);
    if (of_out[0] != 1.f || of_out[1] != 1.f) out.scale_rows(of_out);
  }

  FAE_DEVICE RowPair value() const { return unit_; }

 private:
  RowPair unit_ = {0.f, 0.f};
};

}  // namespace fae
