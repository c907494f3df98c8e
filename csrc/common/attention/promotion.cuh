// Two-level accumulation for long sums.
//
// The tensor cores truncate what they add to an accumulator. Over 2^20 terms that loses 0.5% of the
// sum (H200). So after each segment of terms the accumulator is promoted: added to a second sum by
// ordinary fp32 additions, which round to nearest, and cleared. No kernel has registers for that
// sum, so it lies in the thread's local memory, which shorter calls never touch.
#pragma once

#include <bit>

#include "common/util/fragment.cuh"

namespace fae {

// How many tiles of kTerms terms make a segment. The loss grows with the number of terms, and is
// 1e-4 for a segment of this length.
template <unsigned kTerms>
inline constexpr int kSegmentTiles = std::bit_floor(16384 / kTerms);

// The second sum. Declare it as a variable of its own: as a member, it would move its whole object
// from registers to local memory. It starts uninitialised.
template <int kCols>
class PromotedSum {
 public:
  // `accumulator` is a Fragment, or is indexed like one.
  template <class Values>
  FAE_DEVICE void add(Values const& accumulator, bool is_first) {
    if (is_first) clear();
#pragma unroll
    for (int i = 0; i < kCols / 2; i += 4) {
      float4& sum = values_[i / 4];
      sum = {sum.x + accumulator[i], sum.y + accumulator[i + 1], sum.z + accumulator[i + 2],
             sum.w + accumulator[i + 3]};
    }
  }

  FAE_DEVICE Fragment<kCols> value() {
    Fragment<kCols> values;
#pragma unroll
    for (int i = 0; i < values.kSize; i += 4) {
      float4 const four = values_[i / 4];
      values[i] = four.x;
      values[i + 1] = four.y;
      values[i + 2] = four.z;
      values[i + 3] = four.w;
    }
    return values;
  }

  FAE_DEVICE void scale_rows(RowPair factor) {
#pragma unroll 4
    for (int i = 0; i < kCols / 8; ++i) {
      float4 const four = values_[i];
      values_[i] = {four.x * factor[0], four.y * factor[0], four.z * factor[1], four.w * factor[1]};
    }
  }

 private:
  // This loop is not unrolled, and its run-time index is what keeps `values_` out of registers.
  FAE_DEVICE void clear() {
#pragma unroll 1
    for (int i = 0; i < kCols / 8; ++i) values_[i] = {};
  }

  float4 values_[kCols / 8];
};

}  // namespace fae
