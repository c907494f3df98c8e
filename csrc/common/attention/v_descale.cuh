// Summing O over tiles of an e4m3 V that each have a descale of their own.
#pragma once

#include "common/util/fragment.cuh"

namespace fae {

// The true O of a row is the accumulated O times its v_scale. The v_scale is the largest V descale
// that the row has seen, so no ratio of descales can overflow, and a tile that is masked for the
// row changes none of its bits.
class VScale {
 public:
  // Call this before a tile's PV, while P is still in fp32. It scales down either P or O, so that
  // both have the same v_scale. `seen` says how many of the tile's keys each row sees.
  template <int kKeys, int kCols>
  FAE_DEVICE void update(float descale, int const (&seen)[2], Fragment<kKeys>& probs,
                         Fragment<kCols>& out) {
    if (descale == v_scale_[0] && descale == v_scale_[1]) return;
    RowPair of_probs = {1.f, 1.f};
    RowPair of_out = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& v_scale = v_scale_[half];
      if (descale == v_scale || seen[half] == 0) continue;
      if (fabsf(descale) > fabsf(v_scale)) {
        of_out[half] = v_scale / descale;
        v_scale = descale;
      } else {
        of_probs[half] = descale / v_scale;
      }
    }
    probs.scale_rows(of_probs);
    if (of_out[0] != 1.f || of_out[1] != 1.f) out.scale_rows(of_out);
  }

  FAE_DEVICE RowPair value() const { return v_scale_; }

 private:
  RowPair v_scale_ = {0.f, 0.f};
};

}  // namespace fae
