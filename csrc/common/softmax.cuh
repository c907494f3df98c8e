// Online softmax over a warp's 16 query rows.
//
// Softmax is exact for any per-row reference r: p = exp(s - r), divided by the sum of p. The usual
// running maximum only guards the range. So r stays where it is until a score passes it by more
// than P's format can hold. After a row's first tile that is rare, and O is hardly ever rescaled.
#pragma once

#include "common/origin.cuh"
#include "common/partial.cuh"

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
FAE_DEVICE void store_lse(ForwardParams const& params, Work const& work, int first_row, int half,
                          float lse) {
  Span const queries = work.sequence.q;
  int const row = Corner{first_row, 0}.lane_row(half);
  if (params.lse && row < queries.len && lane_index() % 4 == half) {
    params.lse(work.sequence.batch, work.head, queries.start + row) = lse;
  }
}

template <DType kDType>
class Softmax {
 public:
  // Turns scores into unnormalised probabilities, moving the references that need it. Returns the
  // factors for what was accumulated so far: exactly 1 where the reference stayed.
  template <int kCols>
  FAE_DEVICE RowPair update(Fragment<kCols>& scores, ScoreParams const& params) {
    RowPair highest, sums;
    find_highest<0, kCols / 2>(scores, highest);
    Move const move = move_references(scores, highest, params);
    exponentiate<0, kCols / 2>(scores, params.unit_log2, move.offset, sums);
    accept(sums, move.factor);
    return move.factor;
  }

  struct Move {
    RowPair factor;  // for what was accumulated so far
    RowPair offset;  // for `exponentiate`
  };

  // The middle of `update`, for a caller that leaves out some columns.
  template <int kCols>
  FAE_DEVICE Move move_references(Fragment<kCols>& scores, RowPair lane_highest,
                                  ScoreParams const& params) {
    float const c = params.unit_log2;
    RowPair const highest = {quad_max(lane_highest[0]), quad_max(lane_highest[1])};
    RowPair factor, shift, offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Origin const before(reference_[half], c);
      bool const moves = (highest[half] - reference_[half]) * c > kHeadroomLog2 + 0.5f;
      if (moves) reference_[half] = highest[half];
      Origin const after(reference_[half], c);
      factor[half] =
          moves ? exp2f((before.shift - after.shift) * c + (before.offset - after.offset)) : 1.f;
      shift[half] = after.shift;
      offset[half] = after.offset;
    }
    if (__builtin_expect(__any_sync(kWholeWarp, shift[0] != 0.f || shift[1] != 0.f), false)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[half_of(i)];
    }
    return {factor, offset};
  }

  // The same without looking for the maximum, which saves a third of the instructions. If
  // `in_range` holds for the returned sums in every lane, pass them to `accept`; the bits are then
  // those that `update` gives. If not, the scores are lost: compute them again and call `update`.
  template <int kCols>
  FAE_DEVICE RowPair attempt(Fragment<kCols>& scores, ScoreParams const& params) const {
    RowPair sums;
    exponentiate<0, kCols / 2>(scores, params.unit_log2, frozen_offset(params), sums);
    return sums;
  }

  // What `attempt` gives `exponentiate`.
  FAE_DEVICE RowPair frozen_offset(ScoreParams const& params) const {
    RowPair offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Origin const origin(reference_[half], params.unit_log2);
      // A row that needs a shift, or has seen no key, overflows on purpose.
      offset[half] = origin.shift == 0.f ? origin.offset : -kInfinity;
    }
    return offset;
  }

  static FAE_DEVICE bool in_range(RowPair sums) {
    constexpr float kLimit = 1 << kHeadroomLog2;
    return sums[0] <= kLimit && sums[1] <= kLimit;
  }

  FAE_DEVICE void accept(RowPair sums, RowPair factor = {1.f, 1.f}) {
    sum_ = {fmaf(sum_[0], factor[0], sums[0]), fmaf(sum_[1], factor[1], sums[1])};
  }

  // Stores the rows' LSE, and returns the factors that turn the accumulated O into the output.
  FAE_DEVICE RowPair finish(ForwardParams const& params, Work const& work, int first_row) const {
    RowPair const sums = {quad_sum(sum_[0]), quad_sum(sum_[1])};
    RowPair factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = sums[half] == 0.f ? 0.f : params.dropout.keep_scale / sums[half];
    }
    if (!params.lse && !params.sinks) return factor;
    // The lanes of a quad divide the two rows among them.
    int const half = lane_index() % 2;
    float lse =
        lse_of(half ? reference_[1] : reference_[0], half ? sums[1] : sums[0], params.score);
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
  FAE_DEVICE float hand_over(ScoreParams const& params, int half, Weight& weight) const {
    float const sum = quad_sum(sum_[half]);
    Origin const origin(reference_[half], params.unit_log2);
    weight = {reference_[half], sum * exp2f(-origin.error(reference_[half], params.unit_log2))};
    return sum == 0.f ? 0.f : 1.f / sum;
  }

 private:
  // P may reach 2 to this power. fp16 ends below 2^16; bf16 leaves the rest of fp32's range to V.
  static constexpr int kHeadroomLog2 = kDType == DType::fp16 ? 15 : 30;

  static FAE_DEVICE float lse_of(float reference, float sum, ScoreParams const& params) {
    float const offset_error =
        Origin(reference, params.unit_log2).error(reference, params.unit_log2);
    // The product is rounded on its own, as the backward pass rounds a large score.
    float const lse = __fmul_rn(reference, params.unit) + (log2f(sum) - offset_error) * kLn2;
    return sum == 0.f ? -kInfinity : lse;
  }

  // Finite, so that a masked score minus the reference is -inf and not NaN.
  RowPair reference_ = {-FLT_MAX, -FLT_MAX};
  RowPair sum_ = {0.f, 0.f};  // this lane's share
};

// Rescales O by the factors of Softmax::update, unless no row of the warp moved.
template <int kCols>
FAE_DEVICE void rescale(Fragment<kCols>& out, RowPair factor) {
  if (__any_sync(kWholeWarp, factor[0] != 1.f || factor[1] != 1.f)) out.scale_rows(factor);
}

}  // namespace fae
