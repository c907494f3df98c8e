// The forward pass's two-level accumulation (promotion.cuh), for a warp's 16 query rows.
#pragma once

#include "common/attention/promotion.cuh"
#include "common/attention/softmax.cuh"

namespace fae {

// O and the softmax sums of the segments of keys that are done. The sums are promoted too, since
// behind a sink a tile's sum may be under half the last bit of the row's.
//
// Promoting zeros changes no bit of a row. So if segments end at fixed keys, batch invariance
// holds.
//
// `unit` is the factor that the accumulated O still lacks, for kernels that have one (ValueUnit).
template <DType kDType, int kCols>
class PromotedRows {
 public:
  // At a segment's end. Clears the sums of `softmax`; the caller clears O.
  template <class Values>
  FAE_DEVICE void take(Softmax<kDType>& softmax, Values const& out, ScoreParams const& params,
                       bool is_first, RowPair unit = {1.f, 1.f}) {
    if (!is_first) return_sums(softmax, params, unit);
    out_.add(out, is_first);
    state_ = {softmax.row_max(), softmax.lane_sums(), unit};
    softmax.lane_sums() = {0.f, 0.f};
  }

  // After the last softmax, call these two in order. The second must also follow the last PV.

  FAE_DEVICE void return_sums(Softmax<kDType>& softmax, ScoreParams const& params,
                              RowPair unit = {1.f, 1.f}) {
    RowPair factor = softmax.factor_from(state_.row_max, params);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.lane_sums()[half] = fmaf(state_.sums[half], factor[half], softmax.lane_sums()[half]);
      if (unit[half] != state_.unit[half]) factor[half] *= state_.unit[half] / unit[half];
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
    RowPair unit;
  };

  PromotedSum<kCols> out_;
  State state_;
};

}  // namespace fae
