// Online softmax over a warp's 16 query rows.
//
// A row's reference is not its running maximum, but moves by the rule in rescale_rule.cuh. In flat
// rows that is rare. So a step may speculate: it skips the search for the maximum, which saves a
// third of its instructions, and tells from its sums whether it must be redone with the search.
// Both ways give the same bits.
#pragma once

#include "common/attention/exp_offset.cuh"
#include "common/attention/rescale_rule.cuh"
#include "common/attention/score_mod.cuh"
#include "common/attention/softmax_state.cuh"

namespace fae {

// Values kBegin to kEnd. `sums` gathers this lane's share of each row's sum.
template <int kBegin, int kEnd, int kCols>
FAE_DEVICE void exponentiate(Fragment<kCols>& scores, float c, RowPair offset, RowPair& sums) {
#pragma unroll
  for (int i = kBegin; i < kEnd; ++i) {
    scores[i] = exp2f(fmaf(scores[i], c, -offset[half_of(i)]));
    sums[half_of(i)] = col_of(i) == 0 ? scores[i] : sums[half_of(i)] + scores[i];
  }
}

// Values kBegin to kEnd. `highest` gathers the maximum of this lane's share of each row.
template <int kBegin, int kEnd, int kCols>
FAE_DEVICE void find_highest(Fragment<kCols> const& scores, RowPair& highest) {
  float chains[4] = {scores[kBegin], scores[kBegin + 1], scores[kBegin + 2], scores[kBegin + 3]};
#pragma unroll
  for (int i = kBegin + 4; i < kEnd; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float const here = fmaxf(chains[2 * half], chains[2 * half + 1]);
    highest[half] = kBegin == 0 ? here : fmaxf(highest[half], here);
  }
}

// Of one of a lane's two rows.
FAE_DEVICE void store_lse(ForwardParams const& params, WorkTile const& work, int first_row,
                          int half, float lse) {
  Span const queries = work.sequence.q;
  int const row = TileCoord{first_row, 0}.lane_row(half);
  if (params.lse && row < queries.len && lane_index() % 4 == half) {
    params.lse(work.sequence.batch, work.head, queries.start + row) = lse;
  }
}

template <DType kDType>
class Softmax {
  using Rule = RescaleRule<kDType>;

 public:
  // RescaleRule::limit_slope for a tile of kKeys, of which the lane's two rows see so many.
  template <int kKeys>
  static FAE_DEVICE RowPair limit_slopes(int seen_by_first = kKeys, int seen_by_second = kKeys) {
    return {Rule::template limit_slope<kKeys>(seen_by_first),
            Rule::template limit_slope<kKeys>(seen_by_second)};
  }

  template <int kKeys>
  static FAE_DEVICE RowPair limit_slopes(Mask const& mask, TileCoord coord) {
    return limit_slopes<kKeys>(count_visible_keys<kKeys>(mask, coord, 0),
                               count_visible_keys<kKeys>(mask, coord, 1));
  }

  // Turns scores into unnormalised probabilities, moving the references that need it. Returns the
  // factors for what was accumulated so far: exactly 1 where the reference stayed.
  template <int kCols>
  FAE_DEVICE RowPair update(Fragment<kCols>& scores, ScoreParams const& params, RowPair slopes,
                            bool is_first = false) {
    RowPair highest, sums;
    find_highest<0, kCols / 2>(scores, highest);
    Move const move = move_references(scores, quad_max(highest), params, slopes, is_first);
    exponentiate<0, kCols / 2>(scores, params.exp_scale_log2, move.offset, sums);
    accept(sums, move);
    share_limits();
    return move.factor;
  }

  // The parts of `update`, for a caller that overlaps them with its MMAs.

  // Before the limits are next used. `accept` leaves it out, so that no MMA waits for it.
  FAE_DEVICE void share_limits() { limit_ = {quad_sum(limit_[0]) / 4, quad_sum(limit_[1]) / 4}; }

  struct Move {
    RowPair factor;  // for what was accumulated so far
    RowPair offset;  // for `exponentiate`
    RowPair slopes;  // 0 for a row that keeps its limit
  };

  // `highest` is each row's maximum in this tile. `is_first` only saves instructions.
  template <int kCols>
  FAE_DEVICE Move move_references(Fragment<kCols>& scores, RowPair highest,
                                  ScoreParams const& params, RowPair slopes,
                                  bool is_first = false) {
    RowPair const earlier = row_max_;
    Move move = is_first ? set_references(highest, params, slopes)
                         : raise_references(highest, params, slopes);
    bool const shifts = needs_shift(move.offset[0]) | needs_shift(move.offset[1]);
    if (__builtin_expect(__any_sync(kWholeWarp, shifts), false)) {
      shift(scores, earlier, params, move);
    }
    return move;
  }

  FAE_DEVICE void accept(RowPair sums, Move const& move) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum_[half] = fmaf(sum_[half], move.factor[half], sums[half]);
      limit_[half] = fmaf(sums[half], 4 * move.slopes[half], limit_[half]);
    }
  }

  // Speculation.

  // False after a tile of which a row saw little. A speculation would then be sure to fail.
  FAE_DEVICE bool has_limits() const {
    return __all_sync(kWholeWarp, (limit_[0] > 0.f) & (limit_[1] > 0.f));
  }

  // If `in_range` holds for the returned sums in every lane, pass them to `accept`. If not, the
  // scores are lost: compute them again and call `update`.
  template <int kCols>
  FAE_DEVICE RowPair try_without_max(Fragment<kCols>& scores, ScoreParams const& params) const {
    RowPair sums;
    exponentiate<0, kCols / 2>(scores, params.exp_scale_log2, frozen_offset(params), sums);
    return sums;
  }

  // What `try_without_max` gives `exponentiate`.
  FAE_DEVICE RowPair frozen_offset(ScoreParams const& params) const {
    return {offset_of(row_max_[0], params.exp_scale_log2, Rule::kLiftLog2),
            offset_of(row_max_[1], params.exp_scale_log2, Rule::kLiftLog2)};
  }

  // No P can reach the limit if the lane's sum does not.
  FAE_DEVICE bool in_range(RowPair sums) const {
    return (sums[0] < limit_[0]) & (sums[1] < limit_[1]);
  }

  FAE_DEVICE void accept(RowPair sums) { sum_ = {sum_[0] + sums[0], sum_[1] + sums[1]}; }

  // Stores the rows' LSE, and returns the factors that turn the accumulated O into the output.
  FAE_DEVICE RowPair finish(ForwardParams const& params, WorkTile const& work,
                            int first_row) const {
    RowPair const sums = {quad_sum(sum_[0]), quad_sum(sum_[1])};
    RowPair factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = sums[half] == 0.f ? 0.f : params.dropout.keep_scale / sums[half];
    }
    if (!params.lse && !params.sinks) return factor;
    // The lanes of a quad divide the two rows among them.
    int const half = lane_index() % 2;
    float lse = lse_of(half ? row_max_[1] : row_max_[0], half ? sums[1] : sums[0], params.score);
    if (__builtin_expect(bool(params.sinks), false)) {
      float mine = half ? factor[1] : factor[0];
      add_sink(params.sinks(work.head), lse, mine);
      float const other = __shfl_xor_sync(kWholeWarp, mine, 1);
      factor = {half ? other : mine, half ? mine : other};
    }
    store_lse(params, work, first_row, half, lse);
    return factor;
  }

  // In place of `finish`, for rows whose other keys are summed elsewhere. Returns the factor that
  // turns the accumulated O of one row into its mean over these keys.
  FAE_DEVICE float hand_over(ScoreParams const& params, int half, SoftmaxState& weight) const {
    float const sum = quad_sum(sum_[half]);
    weight = {row_max_[half], sum * exp2f(-exponent_of(row_max_[half], params.exp_scale_log2))};
    return sum == 0.f ? 0.f : 1.f / sum;
  }

  // For PromotedRows, which keeps earlier sums at earlier references.
  FAE_DEVICE RowPair row_max() const { return row_max_; }
  FAE_DEVICE RowPair& lane_sums() { return sum_; }
  FAE_DEVICE RowPair factor_from(RowPair earlier, ScoreParams const& params) const {
    float const c = params.exp_scale_log2;
    auto const of = [&](int half) {
      return origin_of(row_max_[half], c).factor_from(origin_of(earlier[half], c), c);
    };
    return {of(0), of(1)};
  }

 private:
  FAE_DEVICE Move set_references(RowPair highest, ScoreParams const& params, RowPair slopes) {
    row_max_ = {fmaxf(highest[0], -FLT_MAX), fmaxf(highest[1], -FLT_MAX)};
    limit_ = {Rule::limit_intercept(slopes[0]), Rule::limit_intercept(slopes[1])};
    return {{0.f, 0.f}, frozen_offset(params), slopes};
  }

  // A row that moves, or has no limit, takes a new limit from this tile.
  FAE_DEVICE Move raise_references(RowPair highest, ScoreParams const& params, RowPair slopes) {
    RowPair const before = frozen_offset(params);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Its P is computed as `try_without_max` does, so that no tile which passes there would move
      // here.
      float const p = exp2f(fmaf(highest[half], params.exp_scale_log2, -before[half]));
      bool const moves = (highest[half] > row_max_[half]) & !(p < limit_[half]);
      float const intercept = Rule::limit_intercept(slopes[half]);
      slopes[half] = moves | (limit_[half] == 0.f) ? slopes[half] : 0.f;
      row_max_[half] = moves ? highest[half] : row_max_[half];
      limit_[half] = moves ? intercept : limit_[half];
    }
    RowPair const after = frozen_offset(params);
    return {{exp2f(before[0] - after[0]), exp2f(before[1] - after[1])}, after, slopes};
  }

  // The rare end of `move_references`. A row that needs a shift has no limit, and so never
  // speculates. Other rows keep their bits.
  template <int kCols>
  FAE_DEVICE void shift(Fragment<kCols>& scores, RowPair earlier, ScoreParams const& params,
                        Move& move) {
    RowPair const factor = factor_from(earlier, params);
    RowPair shifts;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ExpOffset const origin = origin_of(row_max_[half], params.exp_scale_log2);
      shifts[half] = origin.shift;
      if (origin.shift != 0.f) {
        move.factor[half] = factor[half];
        move.offset[half] = origin.offset;
        move.slopes[half] = limit_[half] = 0.f;
      }
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= shifts[half_of(i)];
  }

  static FAE_DEVICE ExpOffset origin_of(float row_max, float c) {
    return {row_max, c, Rule::kLiftLog2};
  }
  static FAE_DEVICE float exponent_of(float row_max, float c) {
    return origin_of(row_max, c).exponent_of(row_max, c);
  }

  static FAE_DEVICE float lse_of(float row_max, float sum, ScoreParams const& params) {
    float const rest = (log2f(sum) - exponent_of(row_max, params.exp_scale_log2)) * kLn2;
    // The product is rounded on its own, as the backward pass rounds a large score.
    return sum == 0.f ? -kInfinity : __fmul_rn(row_max, params.exp_scale) + rest;
  }

  // Finite, so that a masked score minus the reference is -inf and not NaN.
  RowPair row_max_ = {-FLT_MAX, -FLT_MAX};
  // On P. A row's limit is the mean of its four lanes', which are equal after `share_limits`.
  RowPair limit_ = {0.f, 0.f};
  RowPair sum_ = {0.f, 0.f};  // this lane's share
};

// Rescales O by the factors of Softmax::update, if a row of the warp moved, and says so.
template <int kCols>
FAE_DEVICE bool rescale(Fragment<kCols>& out, RowPair factor) {
  if (!__any_sync(kWholeWarp, factor[0] != 1.f || factor[1] != 1.f)) return false;
  out.scale_rows(factor);
  return true;
}

}  // namespace fae
