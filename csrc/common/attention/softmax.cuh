// Online softmax over a warp's 16 query rows, for the sm80, sm90 and decode kernels. A lane holds a
// part of two rows (util/fragment.cuh). For each KV tile, with m the row max and l the row sum:
//
//   m' = max(m, max of S)    P = exp(S - m')    l = l * exp(m - m') + sum of P
//                                               O = O * exp(m - m') + P V
//
// Two things differ from the textbook. First, the row max is updated lazily: it changes only when a
// P would exceed the row's limit, so it may lie below the true maximum. rescale_rule.cuh explains
// the limit.
//
// Second, since such updates are rare in flat rows, a step may speculate that there is none. It
// skips the search for the tile's maximum, which saves a third of its instructions. Its sums then
// tell whether it must be redone with the search. Both ways give the same bits, and speculation.h
// chooses between them.
#pragma once

#include "common/attention/exp_offset.cuh"
#include "common/attention/rescale_rule.cuh"
#include "common/attention/score_mod.cuh"
#include "common/attention/softmax_state.cuh"

namespace fae {

// Exponentiates values kBegin to kEnd. `sums` accumulates this lane's part of each row's sum.
template <int kBegin, int kEnd, int kCols>
FAE_DEVICE void exponentiate(Fragment<kCols>& scores, float c, RowPair offset, RowPair& sums) {
#pragma unroll
  for (int i = kBegin; i < kEnd; ++i) {
    scores[i] = exp2f(fmaf(scores[i], c, -offset[half_of(i)]));
    sums[half_of(i)] = col_of(i) == 0 ? scores[i] : sums[half_of(i)] + scores[i];
  }
}

// Searches values kBegin to kEnd. `tile_max` accumulates the maximum of this lane's part of each
// row.
template <int kBegin, int kEnd, int kCols>
FAE_DEVICE void find_lane_max(Fragment<kCols> const& scores, RowPair& tile_max) {
  float chains[4] = {scores[kBegin], scores[kBegin + 1], scores[kBegin + 2], scores[kBegin + 3]};
#pragma unroll
  for (int i = kBegin + 4; i < kEnd; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float const here = fmaxf(chains[2 * half], chains[2 * half + 1]);
    tile_max[half] = kBegin == 0 ? here : fmaxf(tile_max[half], here);
  }
}

// Stores the lse of one of the lane's two rows.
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

  // The slopes for a partial tile of an attn_mask. Its rows' keys are not counted, and so set no
  // limit.
  static FAE_DEVICE RowPair no_limit_slopes() { return {0.f, 0.f}; }

  // One step of online softmax. Turns the scores into unnormalised probabilities, and updates the
  // row max where needed. Returns the factors by which O must be rescaled, which are exactly 1 for
  // a row whose max stayed.
  template <int kCols>
  FAE_DEVICE RowPair update(Fragment<kCols>& scores, ScoreParams const& params, RowPair slopes,
                            bool is_first = false) {
    RowPair tile_max, sums;
    find_lane_max<0, kCols / 2>(scores, tile_max);
    Rescaling const rescaling =
        update_row_max(scores, quad_max(tile_max), params, slopes, is_first);
    exponentiate<0, kCols / 2>(scores, params.exp_scale_log2, rescaling.offset, sums);
    accept(sums, rescaling);
    average_limits();
    return rescaling.factor;
  }

  // The parts of `update`, for a caller that overlaps them with its MMAs.

  // Call this after `accept` and before the limits are next used. It is not part of `accept`, so
  // that no MMA waits for its shuffles.
  FAE_DEVICE void average_limits() { limit_ = {quad_sum(limit_[0]) / 4, quad_sum(limit_[1]) / 4}; }

  struct Rescaling {
    RowPair factor;  // for O and the row sum so far
    RowPair offset;  // for `exponentiate`
    RowPair slopes;  // 0 for a row that keeps its limit
  };

  // `tile_max` is each row's maximum in this tile. `is_first` says that there has been no tile
  // before, and only saves instructions.
  template <int kCols>
  FAE_DEVICE Rescaling update_row_max(Fragment<kCols>& scores, RowPair tile_max,
                                      ScoreParams const& params, RowPair slopes,
                                      bool is_first = false) {
    RowPair const earlier = row_max_;
    Rescaling rescaling =
        is_first ? set_row_max(tile_max, params, slopes) : raise_row_max(tile_max, params, slopes);
    bool const shifts = needs_shift(rescaling.offset[0]) | needs_shift(rescaling.offset[1]);
    if (__builtin_expect(__any_sync(kWholeWarp, shifts), false)) {
      shift(scores, earlier, params, rescaling);
    }
    return rescaling;
  }

  FAE_DEVICE void accept(RowPair sums, Rescaling const& rescaling) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sum_[half] = fmaf(row_sum_[half], rescaling.factor[half], sums[half]);
      limit_[half] = fmaf(sums[half], 4 * rescaling.slopes[half], limit_[half]);
    }
  }

  // Speculative softmax: a step that assumes that the row max stays.

  // False after a tile of which some row saw too few keys to set its limit. Speculation would then
  // be sure to fail.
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

  // P is not negative, so no single P can reach the limit if the lane's sum does not.
  FAE_DEVICE bool in_range(RowPair sums) const {
    return (sums[0] < limit_[0]) & (sums[1] < limit_[1]);
  }

  FAE_DEVICE void accept(RowPair sums) {
    row_sum_ = {row_sum_[0] + sums[0], row_sum_[1] + sums[1]};
  }

  // Stores the rows' lse, and returns the factors that turn the accumulated O into the output.
  FAE_DEVICE RowPair finalize(ForwardParams const& params, WorkTile const& work,
                              int first_row) const {
    RowPair const sums = {quad_sum(row_sum_[0]), quad_sum(row_sum_[1])};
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
      float own = half ? factor[1] : factor[0];
      add_sink(params.sinks(work.head), lse, own);
      float const other = __shfl_xor_sync(kWholeWarp, own, 1);
      factor = {half ? other : own, half ? own : other};
    }
    store_lse(params, work, first_row, half, lse);
    return factor;
  }

  // In place of `finalize` under split-KV, where a row's other keys are summed elsewhere. Writes
  // one row's `state`, and returns the factor that normalises its O over these keys alone.
  FAE_DEVICE float finalize_partial(ScoreParams const& params, int half,
                                    SoftmaxState& state) const {
    float const sum = quad_sum(row_sum_[half]);
    state = {row_max_[half], sum * exp2f(-exponent_of(row_max_[half], params.exp_scale_log2))};
    return sum == 0.f ? 0.f : 1.f / sum;
  }

  // For PromotedRows, whose sums are relative to an earlier row max.
  FAE_DEVICE RowPair row_max() const { return row_max_; }
  FAE_DEVICE RowPair& lane_sums() { return row_sum_; }
  FAE_DEVICE RowPair factor_from(RowPair earlier, ScoreParams const& params) const {
    float const c = params.exp_scale_log2;
    auto const of = [&](int half) {
      return exp_offset_of(row_max_[half], c).factor_from(exp_offset_of(earlier[half], c), c);
    };
    return {of(0), of(1)};
  }

 private:
  FAE_DEVICE Rescaling set_row_max(RowPair tile_max, ScoreParams const& params, RowPair slopes) {
    row_max_ = {fmaxf(tile_max[0], -FLT_MAX), fmaxf(tile_max[1], -FLT_MAX)};
    limit_ = {Rule::limit_intercept(slopes[0]), Rule::limit_intercept(slopes[1])};
    return {{0.f, 0.f}, frozen_offset(params), slopes};
  }

  // A row whose max changes, or which has no limit yet, takes a new limit from this tile.
  FAE_DEVICE Rescaling raise_row_max(RowPair tile_max, ScoreParams const& params, RowPair slopes) {
    RowPair const before = frozen_offset(params);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // `p` is computed exactly as in `try_without_max`, so that a tile which passes there would
      // not change the row max here either.
      float const p = exp2f(fmaf(tile_max[half], params.exp_scale_log2, -before[half]));
      bool const moves = (tile_max[half] > row_max_[half]) & !(p < limit_[half]);
      float const intercept = Rule::limit_intercept(slopes[half]);
      slopes[half] = moves | (limit_[half] == 0.f) ? slopes[half] : 0.f;
      row_max_[half] = moves ? tile_max[half] : row_max_[half];
      limit_[half] = moves ? intercept : limit_[half];
    }
    RowPair const after = frozen_offset(params);
    return {{exp2f(before[0] - after[0]), exp2f(before[1] - after[1])}, after, slopes};
  }

  // The rare case of `update_row_max`, in which a row max is too large for one FMA
  // (exp_offset.cuh). Such a row gets no limit, and so never speculates. Other rows keep their
  // bits.
  template <int kCols>
  FAE_DEVICE void shift(Fragment<kCols>& scores, RowPair earlier, ScoreParams const& params,
                        Rescaling& rescaling) {
    RowPair const factor = factor_from(earlier, params);
    RowPair shifts;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ExpOffset const exp_offset = exp_offset_of(row_max_[half], params.exp_scale_log2);
      shifts[half] = exp_offset.shift;
      if (exp_offset.shift != 0.f) {
        rescaling.factor[half] = factor[half];
        rescaling.offset[half] = exp_offset.offset;
        rescaling.slopes[half] = limit_[half] = 0.f;
      }
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= shifts[half_of(i)];
  }

  static FAE_DEVICE ExpOffset exp_offset_of(float row_max, float c) {
    return {row_max, c, Rule::kLiftLog2};
  }
  static FAE_DEVICE float exponent_of(float row_max, float c) {
    return exp_offset_of(row_max, c).exponent_of(row_max, c);
  }

  static FAE_DEVICE float lse_of(float row_max, float sum, ScoreParams const& params) {
    float const rest = (log2f(sum) - exponent_of(row_max, params.exp_scale_log2)) * kLn2;
    // The product is rounded on its own, as the backward pass rounds a large score.
    return sum == 0.f ? -kInfinity : __fmul_rn(row_max, params.exp_scale) + rest;
  }

  // This starts finite, so that a masked score minus the row max is -inf and not NaN.
  RowPair row_max_ = {-FLT_MAX, -FLT_MAX};
  // The limit on P. A row's limit is the mean over its quad, whose four values are equal after
  // `average_limits`.
  RowPair limit_ = {0.f, 0.f};
  RowPair row_sum_ = {0.f, 0.f};  // over this lane's columns
};

// Rescales O by the factors of Softmax::update, unless they are 1 in the whole warp. Returns
// whether it did.
template <int kCols>
FAE_DEVICE bool rescale(Fragment<kCols>& out, RowPair factor) {
  if (!__any_sync(kWholeWarp, factor[0] != 1.f || factor[1] != 1.f)) return false;
  out.scale_rows(factor);
  return true;
}

}  // namespace fae
