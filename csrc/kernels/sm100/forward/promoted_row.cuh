// Two-level accumulation (common/attention/promotion.cuh) for one row of O, which one thread holds.
#pragma once

#include "common/attention/promotion.cuh"
#include "kernels/sm100/forward/config.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

// The sum of the segments of keys that are done. Loops that are not unrolled index it, which keeps
// it in local memory. It starts without a value.
template <int kCols>
class PromotedRow {
  using Run = FloatRow<kRunCols>;

 public:
  // A step's factor for O. It is applied when the sum is next read.
  FAE_DEVICE void scale(float factor) { pending_ *= factor; }

  FAE_DEVICE void add_to(Run& run, int first_col) const {
#pragma unroll
    for (int i = 0; i < kRunCols; ++i) run.set(i, fmaf(values_[first_col + i], pending_, run[i]));
  }

  // Replaces the sum: call `keep` with every run, and then `restart`.
  FAE_DEVICE void keep(Run const& run, int first_col) {
#pragma unroll
    for (int i = 0; i < kRunCols; ++i) values_[first_col + i] = run[i];
  }
  FAE_DEVICE void restart() { pending_ = 1.f; }

 private:
  alignas(16) float values_[kCols];
  float pending_;
};

}  // namespace fae::sm100
