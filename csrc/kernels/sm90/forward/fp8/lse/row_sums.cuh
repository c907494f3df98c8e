// The softmax denominators of a warp's 16 query rows, for a kernel that needs no P.
//
// A row's denominator is its sum times exp2(row max). The row max only keeps the sum within fp32's
// range, so it may lie far below the true maximum. Each tile is therefore summed without a search
// for its maximum, and again with one only in the rows whose sum came out too large. That choice
// depends on the row alone, as batch invariance needs.
#pragma once

#include "common/attention/softmax.cuh"

namespace fae::sm90 {

class RowSums {
 public:
  // Adds exp2(score * c), for a positive `c`. `is_first` says that there has been no tile before,
  // and only saves the attempt that would fail.
  template <int kKeys>
  FAE_DEVICE void add(Fragment<kKeys>& scores, float c, bool is_first) {
    RowPair sums = is_first ? RowPair{kInfinity, kInfinity} : sum_powers(scores, c, row_max_);
    if (__builtin_expect(__any_sync(kWholeWarp, (sums[0] > kLimit) | (sums[1] > kLimit)), false))
      raise_row_max(scores, c, sums);
    row_sum_ = {row_sum_[0] + sums[0], row_sum_[1] + sums[1]};
  }

  // Its row max is in powers of two.
  FAE_DEVICE SoftmaxState state(int half) const {
    return {row_max_[half], quad_sum(row_sum_[half])};
  }

 private:
  // The exponents stay below 24, where their rounding costs the lse less than 1e-6.
  static constexpr float kLimit = 0x1p24f;

  // This works on a copy, so that the scores remain for a second attempt.
  template <int kKeys>
  static FAE_DEVICE RowPair sum_powers(Fragment<kKeys> scores, float c, RowPair offset) {
    RowPair sums;
    exponentiate<0, kKeys / 2>(scores, c, offset, sums);
    return sums;
  }

  // Replaces the `sums` of the rows that passed the limit.
  template <int kKeys>
  FAE_DEVICE void raise_row_max(Fragment<kKeys>& scores, float c, RowPair& sums) {
    // With the products rounded first, the largest exponent is 0 however large the scores are.
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = __fmul_rn(scores[i], c);
    RowPair lane_max;
    find_lane_max<0, kKeys / 2>(scores, lane_max);
    RowPair const raised =
        quad_max({fmaxf(lane_max[0], row_max_[0]), fmaxf(lane_max[1], row_max_[1])});
    RowPair const raised_sums = sum_powers(scores, 1.f, raised);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (quad_max(sums[half]) > kLimit) {
        row_sum_[half] = __fmul_rn(row_sum_[half], exp2f(row_max_[half] - raised[half]));
        row_max_[half] = raised[half];
        sums[half] = raised_sums[half];
      }
    }
  }

  RowPair row_max_ = {-FLT_MAX, -FLT_MAX};  // finite, so that a masked score adds 0 and not NaN
  RowPair row_sum_ = {0.f, 0.f};            // over this lane's columns
};

}  // namespace fae::sm90
