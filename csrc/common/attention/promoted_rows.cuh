// The forward pass's two-level accumulation (promotion.cuh), for a warp's 16 query rows.
#pragma once

#include "common/attention/promotion.cuh"
#include "common/attention/softmax.cuh"

namespace fae {

// O and the row sums over the segments of keys that are done. The row sums are promoted too,
// because behind an attention sink a tile's sum may be less than half of the row sum's last bit.
//
// Promoting zeros changes no bit of a row. So if segments end at fixed keys, batch invariance
// holds.
//
// `v_scale` is the factor that the accumulated O still lacks, in kernels that have one (VScale).
template <DType kDType, int kCols>
class PromotedRows {
 public:
  // Call this at a segment's end. It clears the row sums of `softmax`, and the caller must clear O.
  template <class Values>
  FAE_DEVICE void promote(Softmax<kDType>& softmax, Values const& out, ScoreParams const& params,
                          bool is_first, RowPair v_scale = {1.f, 1.f}) {
    if (!is_first) return_sums(softmax, params, v_scale);
    out_.add(out, is_first);
    state_ = {softmax.row_max(), softmax.lane_sums(), v_scale};
    softmax.lane_sums() = {0.f, 0.f};
  }

  // After the last softmax, call these two in order. The second must also follow the last PV.

  FAE_DEVICE void return_sums(Softmax<kDType>& softmax, ScoreParams const& params,
                              RowPair v_scale = {1.f, 1.f}) {
    RowPair factor = softmax.factor_from(state_.row_max, params);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.lane_sums()[half] = fmaf(state_.sums[half], factor[half], softmax.lane_sums()[half]);
      if (v_scale[half] != state_.v_scale[half])
        factor[half] *= state_.v_scale[half] / v_scale[half];
    }
    out_.scale_rows(factor);
  }

  template <class Values>
  FAE_DEVICE Fragment<kCols> plus(Values const& out) {
    out_.add(out, false);
    return out_.value();
  }

 private:
  struct State {
    RowPair row_max;
    RowPair sums;
    RowPair v_scale;
  };

  PromotedSum<kCols> out_;
  State state_;
};

}  // namespace fae
