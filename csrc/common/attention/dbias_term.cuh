// One term of dbias, for a warp's 16 queries against kCols keys:
//
//     dS = P * (dropped(dP) - delta)
#pragma once

#include "common/attention/backward_stats.cuh"
#include "common/attention/dbias_steps.cuh"
#include "common/attention/dropout.cuh"
#include "common/attention/score_mod.cuh"

namespace fae::dbias {

// Also hides the rows past the sequence's end, whose bias may be NaN.
template <int kCols>
struct ScoreLayout : FragmentLayout<kCols, RowsAre::queries> {
  ScoreLayout() = default;

  FAE_DEVICE ScoreLayout(BackwardParams const& params, Sequence const& sequence, Step const& step,
                         TileCoord coord)
      : FragmentLayout<kCols, RowsAre::queries>(
            Mask(params.window, sequence), coord,
            alibi_slope_of(params.score, sequence.batch, step.scores.head), step.needs_mask) {
    if (!step.needs_mask) return;
    this->add_block_mask(params.block_mask, sequence.batch, step.scores.head, coord);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (coord.lane_row(half) >= sequence.q.len) this->visible_.rows[half] = 0;
    }
  }
};

// What a lane needs of RowStats, for the warp whose queries begin at `first_row` of them.
struct LaneStats {
  RowPair lse;
  RowPair delta;
  bool has_large_lse;

  template <int kRows>
  FAE_DEVICE LaneStats(RowStats<kRows> const& stats, int first_row)
      : has_large_lse(stats.has_large_lse) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = TileCoord{first_row, 0}.lane_row(half);
      lse[half] = stats.lse[row];
      delta[half] = stats.delta[row];
    }
  }
};

// Turns the products q.k into log2(P).
template <Path kPath, int kCols, class TileBias>
FAE_DEVICE void to_exponents(Fragment<kCols>& scores, ScoreParams const& params,
                             ScoreLayout<kCols> const& layout, TileBias const& bias,
                             LaneStats const& stats) {
  ScoreMod<kPath, ScoreLayout<kCols>, TileBias>(params, layout, bias).apply(scores);
  subtract_lse(scores, params, stats.has_large_lse, [&](int i) { return stats.lse[half_of(i)]; });
}

template <int kCols>
FAE_DEVICE void apply_dropout(Fragment<kCols>& dprobs, DropoutParams const& params,
                              TileIndex scores, TileCoord coord) {
  if (params.threshold == 0) return;
  Dropout(params, scores.batch, scores.head)
      .kept<kCols, RowsAre::queries>(coord)
      .fill_others(dprobs, 0.f);
}

// A hidden key's dP may be NaN, so with kMayHide a P of 0 leaves its sum alone.
template <bool kMayHide, int kCols>
FAE_DEVICE void add_term(Fragment<kCols>& sums, Fragment<kCols> const& exponents,
                         Fragment<kCols> const& dprobs, RowPair delta, float keep_scale) {
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) {
    float const prob = exp2f(exponents[i]);
    float const sum = fmaf(prob, dprobs[i] * keep_scale - delta[half_of(i)], sums[i]);
    sums[i] = !kMayHide || prob != 0.f ? sum : sums[i];
  }
}

}  // namespace fae::dbias
