// The layout for ScoreMod (common/attention/score_layout.cuh) in the kernel for short sequences.
// With GQA packing, each row of a fragment is a different pair of token and head.
#pragma once

#include "common/util/fragment.cuh"

namespace fae::decode {

template <int kKeys>
struct ShortScoreLayout {
  using Scores = Fragment<kKeys>;

  Range const (&keys)[2];  // that each of the lane's rows sees
  int lane_key;            // of the lane's first value
  bool is_masked;
  // Only for ALiBi.
  int positions[2];
  RowPair slopes;

  FAE_DEVICE float alibi_slope(int i) const { return slopes[half_of(i)]; }
  FAE_DEVICE float distance(int i) const {
    return float(positions[half_of(i)] - lane_key) + float(-col_of(i));
  }

  FAE_DEVICE bool needs_mask() const { return is_masked; }
  FAE_DEVICE void mask(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      Range const cols = keys[half_of(i)].shifted(-lane_key - col_of(i) / 32 * 32);
      uint32_t const visible = bits_before(cols.end) & ~bits_before(cols.begin);
      if (!(visible & 1u << col_of(i) % 32)) scores[i] = -kInfinity;
    }
  }

 private:
  static FAE_DEVICE uint32_t bits_before(int bit) { return __funnelshift_lc(~0u, 0u, max(bit, 0)); }
};

}  // namespace fae::decode
