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

// Of one of a lane's two rows.
FAE_DEVICE void store_lse(ForwardParams const& params, Work const& work, int first_row, int half,
                          float lse) {
  Span const queries = work.sequence.q;
  int const row = Corner{first_row, 0}.lane_row(half);
  if (params.lse && row < queries.len && lane_index() % 4 == 0) {
    params.lse(work.sequence.batch, work.head, queries.start + row) = lse;
  }
}

template <DType kDType>
class Softmax {
  struct NoPause {
    FAE_DEVICE void operator()(RowPair) const {}
  };

 public:
  // Turns scores into unnormalised probabilities, moving the references that need it. Returns the
  // factors for what was accumulated so far: exactly 1 where the reference stayed.
  template <int kCols>
  FAE_DEVICE RowPair update(Fragment<kCols>& scores, ScoreParams const& params) {
    float const c = params.unit_log2;
    RowPair const highest = row_max(scores);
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
    if (__any_sync(kWholeWarp, shift[0] != 0.f || shift[1] != 0.f)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[half_of(i)];
    }
    RowPair added;
    exponentiate<0, kCols / 2>(scores, c, offset, added);
    sum_ = {fmaf(sum_[0], factor[0], added[0]), fmaf(sum_[1], factor[1], added[1])};
    return factor;
  }

  // The same without looking for the maximum, which saves a third of the instructions. If
  // `in_range` holds for the returned sums in every lane, pass them to `accept`; the bits are then
  // those that `update` gives. If not, the scores are lost: compute them again and call `update`.
  // `pause` is called once, with the sums so far, before value kPauseAt of the fragment.
  template <int kPauseAt = 0, int kCols, class Pause = NoPause>
  FAE_DEVICE RowPair attempt(Fragment<kCols>& scores, ScoreParams const& params,
                             Pause pause = {}) const {
    RowPair offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Origin const origin(reference_[half], params.unit_log2);
      // A row that needs a shift, or has seen no key, overflows on purpose.
      offset[half] = origin.shift == 0.f ? origin.offset : -kInfinity;
    }
    RowPair sums;
    exponentiate<0, kPauseAt>(scores, params.unit_log2, offset, sums);
    pause(sums);
    exponentiate<kPauseAt, kCols / 2>(scores, params.unit_log2, offset, sums);
    return sums;
  }

  static FAE_DEVICE bool in_range(RowPair sums) {
    constexpr float kLimit = 1 << kHeadroomLog2;
    return sums[0] <= kLimit && sums[1] <= kLimit;
  }

  FAE_DEVICE void accept(RowPair sums) { sum_ = {sum_[0] + sums[0], sum_[1] + sums[1]}; }

  // Stores the rows' LSE, and returns the factors that turn the accumulated O into the output.
  FAE_DEVICE RowPair finish(ForwardParams const& params, Work const& work, int first_row) const {
    float const c = params.score.unit_log2;
    float const sink = params.sinks ? params.sinks(work.head) : -kInfinity;
    RowPair factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const reference = reference_[half];
      float const sum = quad_sum(sum_[half]);
      Origin const origin(reference, c);
      float const offset_error = origin.error(reference, c);
      // The product is rounded on its own, as the backward pass rounds a large score.
      float lse = __fmul_rn(reference, params.score.unit) + (log2f(sum) - offset_error) * kLn2;
      factor[half] = params.dropout.keep_scale / sum;
      if (sum == 0.f) {
        lse = -kInfinity;
        factor[half] = 0.f;
      }
      add_sink(sink, lse, factor[half]);
      store_lse(params, work, first_row, half, lse);
    }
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

  template <int kCols>
  static FAE_DEVICE RowPair row_max(Fragment<kCols> const& scores) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < scores.kSize; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    return {quad_max(fmaxf(chains[0], chains[1])), quad_max(fmaxf(chains[2], chains[3]))};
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
