// What general kernels do to a product q.k before softmax; see ScoreParams.
#pragma once

#include "common/problem/mask.h"
#include "common/problem/score.h"
#include "common/ptx/arithmetic.cuh"
#include "common/util/fragment.cuh"

namespace fae {

// Forward kernels hold S, whose rows are queries. Backward kernels hold its transpose.
enum class RowsAre { queries, keys };

// The scores of a fragment that the mask lets through.
template <int kCols, RowsAre kRowsAre>
FAE_DEVICE FragmentFlags<kCols> visible_scores(Mask const& mask, TileCoord coord) {
  FragmentFlags<kCols> flags;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int const row = coord.lane_row(half);
    Range const cols = kRowsAre == RowsAre::queries ? mask.keys_of(row) : mask.queries_of(row);
    flags.rows[half] =
        flags.before(cols.end - coord.lane_col()) & ~flags.before(cols.begin - coord.lane_col());
  }
  return flags;
}

// How many of a fragment's keys one of the lane's queries sees, in all four lanes of its quad.
template <int kCols>
FAE_DEVICE int count_visible_keys(Mask const& mask, TileCoord coord, int half) {
  return mask.keys_of(coord.lane_row(half)).clamped({coord.col, coord.col + kCols}).size();
}

class ScoreChange {
 public:
  FAE_DEVICE ScoreChange(ScoreParams const& params, int batch, int head)
      : ScoreChange(params, slope_of(params, batch, head)) {}
  FAE_DEVICE ScoreChange(ScoreParams const& params, float slope) : params_(params), slope_(slope) {}

  static FAE_DEVICE float slope_of(ScoreParams const& params, int batch, int head) {
    return params.slopes ? params.slopes(batch, head) / params.exp_scale : 0.f;
  }

  template <RowsAre kRowsAre, int kCols>
  FAE_DEVICE void apply(Fragment<kCols>& scores, Mask const& mask, TileCoord coord) const {
    apply(scores, first_distance<kRowsAre>(mask, coord));
  }

  template <int kCols>
  FAE_DEVICE void apply(Fragment<kCols>& scores, float first_distance) const {
    cap_or_prescale(scores);
    if (params_.slopes) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] = add_alibi(scores[i], first_distance, i);
    }
  }

  // For rows of any heads and positions, each with its own slope and first distance.
  template <int kCols>
  static FAE_DEVICE void apply_by_row(ScoreParams const& params, Fragment<kCols>& scores,
                                      RowPair slopes, RowPair first_distances) {
    ScoreChange(params, 0.f).cap_or_prescale(scores);
    if (params.slopes) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        int const half = half_of(i);
        scores[i] = ScoreChange(params, slopes[half])
                        .add_alibi(scores[i], first_distances[half], i - 2 * half);
      }
    }
  }

  template <int kCols>
  FAE_DEVICE void cap(Fragment<kCols>& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = cap(scores[i]);
  }

  FAE_DEVICE float cap(float product) const { return tanh_approx(product * params_.prescale); }

  // The score's derivative by the product, over softmax_scale, from the result of cap().
  static FAE_DEVICE float cap_derivative(float capped) { return fmaf(-capped, capped, 1.f); }

  // Row position minus column position, of the lane's first value.
  template <RowsAre kRowsAre>
  static FAE_DEVICE float first_distance(Mask const& mask, TileCoord coord) {
    return float(kRowsAre == RowsAre::queries
                     ? mask.position(coord.lane_row(0)) - coord.lane_col()
                     : coord.lane_row(0) - mask.position(coord.lane_col()));
  }

  FAE_DEVICE float add_alibi(float score, float first_distance, int i) const {
    return fmaf(-slope_, fabsf(first_distance + float(8 * half_of(i) - col_of(i))), score);
  }

 private:
  template <int kCols>
  FAE_DEVICE void cap_or_prescale(Fragment<kCols>& scores) const {
    if (params_.capped) {
      cap(scores);
    } else if (params_.prescale != 1.f) {
      scores.scale_rows({params_.prescale, params_.prescale});
    }
  }

  ScoreParams const& params_;
  float slope_;
};

}  // namespace fae
