// The decode kernel's layout for ScoreMod (common/attention/score_layout.cuh). With GQA packing,
// each row of a fragment is a different pair of token and head.
#pragma once

#include "common/util/fragment.cuh"

namespace fae::decode {

// What a lane knows about its two rows.
struct PackedQueries {
  Range keys[2];  // that each row sees
  int positions[2];
  RowPair slopes;
};

template <int kKeys>
struct ScoreLayout {
  using Scores = Fragment<kKeys>;

  PackedQueries const& queries;
  Range const& full_steps;  // in units of kKeys
  int first_key;

  FAE_DEVICE float alibi_slope(int i) const { return queries.slopes[half_of(i)]; }
  FAE_DEVICE float distance(int i) const {
    return float(queries.positions[half_of(i)] - lane_key()) + float(-col_of(i));
  }

  FAE_DEVICE bool needs_mask() const { return !full_steps.contains(floor_div(first_key, kKeys)); }
  FAE_DEVICE void mask(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (!queries.keys[half_of(i)].contains(lane_key() + col_of(i))) scores[i] = -kInfinity;
    }
  }

 private:
  FAE_DEVICE int lane_key() const { return TileCoord{0, first_key}.lane_col(); }
};

}  // namespace fae::decode
