// Online softmax over one query row, all of whose scores one thread holds.
//
// As in common/softmax.cuh, the reference is not the running maximum. It stays where it is until a
// score passes it by a threshold, so that the correction warps seldom have to rescale O.
#pragma once

#include "common/e4m3.cuh"
#include "common/origin.cuh"
#include "common/partial.cuh"
#include "sm100/float_row.cuh"

namespace fae::sm100 {

template <class Row>
class RowSoftmax {
  static constexpr Element kElement = ForwardBlock<Row>::kElement;

  // Either way P reaches 2^8. e4m3 has so little range that its largest weight must be there.
  static constexpr float kThresholdLog2 = kElement == Element::e4m3 ? 0 : 8;
  static constexpr float kLiftLog2 = 8 - kThresholdLog2;

 public:
  using Scores = FloatRow<Row::kTileKv>;
  using Probs = hw::Cells<kRunCols * bytes_of(kElement) / 4>;  // of one run

  FAE_DEVICE explicit RowSoftmax(ScoreParams const& params) : params_(params) {}

  // Moves the reference if these scores need it. Returns the factor for what was accumulated so
  // far, which is otherwise exactly 1.
  FAE_DEVICE float admit(Scores& scores) {
    float const c = params_.unit_log2;
    float const highest = scores.max();
    bool const moves = (highest - reference_) * c > hw::rescale_threshold(kThresholdLog2);
    float const old_shift = origin().shift;
    float const old_addend = addend_;
    if (moves) reference_ = highest;
    Origin const moved = origin();
    addend_ = kLiftLog2 - moved.offset;
    if (__any_sync(kWholeWarp, moved.shift != 0.f)) scores.add(-moved.shift);
    float const factor =
        moves ? exp2f((old_shift - moved.shift) * c + (addend_ - old_addend)) : 1.f;
    sums_ = hw::multiply(sums_, both(factor));
    return factor;
  }

  // One run of the scores that were last admitted, as unnormalised probabilities.
  FAE_DEVICE Probs exponentiate(Scores const& scores, int run) {
    constexpr int kPairs = kRunCols / 2;
    float2 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float2 const x = hw::multiply_add(scores.pair(run * kRunCols + 2 * i),
                                        both(params_.unit_log2), both(addend_));
      // Spread evenly, so that both kinds of unit stay busy.
      bool const by_polynomial = i * Row::kPolynomialPairs % kPairs < Row::kPolynomialPairs;
      pairs[i] = by_polynomial ? polynomial_exp2(x) : float2{exp2f(x.x), exp2f(x.y)};
      sums_ = hw::add(sums_, pairs[i]);
    }
    return pack(pairs);
  }

  struct Result {
    float lse;
    float factor;  // turns the accumulated O into the output
  };

  FAE_DEVICE Result finish(float sink) const {
    float const sum = sums_.x + sums_.y;
    // The addend holds the lift, and the rounding of the offset.
    float const c = params_.unit_log2;
    float const excess_log2 = origin().shift == 0.f ? fmaf(reference_, c, addend_) : addend_;
    Result result = {Weight{reference_, sum * exp2f(-excess_log2)}.lse(params_.unit),
                     sum == 0.f ? 0.f : 1.f / sum};
    add_sink(sink, result.lse, result.factor);
    return result;
  }

 private:
  FAE_DEVICE Origin origin() const {
    return {reference_, params_.unit_log2, kElement == Element::e4m3 ? kMaxE4m3Offset : kMaxOffset};
  }

  // The first column takes a cell's lowest bits.
  static FAE_DEVICE Probs pack(float2 const (&pairs)[kRunCols / 2]) {
    Probs probs;
#pragma unroll
    for (int i = 0; i < kRunCols * bytes_of(kElement) / 4; ++i) {
      if constexpr (kElement == Element::e4m3) {
        float2 const low = pairs[2 * i], high = pairs[2 * i + 1];
        probs.v[i] = pack_e4m3(low.x, low.y, high.x, high.y);
      } else {
        probs.v[i] = pack_pair<Row::kDType>(pairs[i].x, pairs[i].y);
      }
    }
    return probs;
  }

  ScoreParams const& params_;
  float reference_ = -FLT_MAX;  // finite, so that a masked score minus it is -inf and not NaN
  float addend_ = 0.f;          // p = exp2(score * unit_log2 + addend), after any shift
  float2 sums_ = {0.f, 0.f};    // of the even and the odd columns
};

}  // namespace fae::sm100
