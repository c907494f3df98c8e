// Online softmax over one query row, all of whose scores one thread holds.
//
// The reference moves by the rule in common/attention/rescale_rule.cuh, so that in flat rows the
// correction warps seldom have to rescale O.
#pragma once

#include "common/attention/exp_offset.cuh"
#include "common/attention/rescale_rule.cuh"
#include "common/attention/softmax_state.cuh"
#include "common/util/fp8.cuh"
#include "kernels/sm100/forward/config.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

template <class Cfg>
class RowSoftmax {
  static constexpr Element kElement = ForwardConfig<Cfg>::kElement;
  using Rule = RescaleRule<Cfg::kDType>;

  // e4m3 has so little range that the reference follows every rise, with its P near the top. It
  // also follows a tile down, or the faint keys behind a sink would all round to 0.
  static constexpr bool kIsE4m3 = kElement == Element::e4m3;
  static constexpr int kLiftLog2 = kIsE4m3 ? 8 : Rule::kLiftLog2;
  static constexpr float kLeastFallLog2 = 6;  // for which O is rescaled
  static constexpr float kMostFallLog2 = 24;  // below the row's maximum, so that O cannot overflow

 public:
  using Scores = FloatRow<Cfg::kTileKv>;
  using Probs = hw::Cells<kRunCols * bytes_of(kElement) / 4>;  // of one run

  FAE_DEVICE explicit RowSoftmax(ScoreParams const& params) : params_(params) {}

  // A tile goes through `admit`, `exponentiate` for each run, and `accept`.

  // Moves the reference if these scores need it. Returns the factor for what was accumulated so
  // far, which is otherwise exactly 1.
  FAE_DEVICE float admit(Scores& scores) {
    float const c = params_.exp_scale_log2;
    float highest = scores.maximum();
    has_moved_ = (highest - row_max_) * c > hw::rescale_threshold(threshold_log2_);
    if (kIsE4m3 && highest > -kInfinity) {
      maximum_ = fmaxf(maximum_, highest);
      highest = fmaxf(highest, maximum_ - kMostFallLog2 / c);
      has_moved_ |= (row_max_ - highest) * c > kLeastFallLog2;
    }
    ExpOffset const earlier = origin();
    if (has_moved_) row_max_ = highest;
    ExpOffset const moved = origin();
    addend_ = -moved.offset;
    if (__any_sync(kWholeWarp, moved.shift != 0.f)) scores.add(-moved.shift);
    float const factor = has_moved_ ? moved.factor_from(earlier, c) : 1.f;
    sum_ *= factor;
    tile_sums_ = {0.f, 0.f};
    return factor;
  }

  // One run of the scores that were last admitted, as unnormalised probabilities.
  FAE_DEVICE Probs exponentiate(Scores const& scores, int run) {
    constexpr int kPairs = kRunCols / 2;
    float2 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float2 const x = hw::multiply_add(scores.pair(run * kRunCols + 2 * i),
                                        both(params_.exp_scale_log2), both(addend_));
      // Spread evenly, so that both kinds of unit stay busy.
      bool const by_polynomial = i * Cfg::kPolynomialPairs % kPairs < Cfg::kPolynomialPairs;
      pairs[i] = by_polynomial ? polynomial_exp2(x) : float2{exp2f(x.x), exp2f(x.y)};
      tile_sums_ = hw::add(tile_sums_, pairs[i]);
    }
    return pack(pairs);
  }

  // `seen` is how many of the tile's keys the row sees.
  FAE_DEVICE void accept(int seen) {
    float const tile_sum = tile_sums_.x + tile_sums_.y;
    sum_ += tile_sum;
    if (!kIsE4m3 && has_moved_) {
      float const slope = Rule::template limit_slope<Cfg::kTileKv>(seen);
      float const limit = fmaf(slope, tile_sum, Rule::limit_intercept(slope));
      threshold_log2_ = log2f(fmaxf(limit, Rule::kReferenceP)) - kLiftLog2;
    }
  }

  struct Result {
    float lse;
    float factor;  // turns the accumulated O into the output
  };

  FAE_DEVICE Result finish(float sink) const {
    float const excess_log2 = origin().exponent_of(row_max_, params_.exp_scale_log2);
    Result result = {SoftmaxState{row_max_, sum_ * exp2f(-excess_log2)}.lse(params_.exp_scale),
                     sum_ == 0.f ? 0.f : 1.f / sum_};
    add_sink(sink, result.lse, result.factor);
    return result;
  }

 private:
  FAE_DEVICE ExpOffset origin() const { return {row_max_, params_.exp_scale_log2, kLiftLog2}; }

  // The first column takes a cell's lowest bits.
  static FAE_DEVICE Probs pack(float2 const (&pairs)[kRunCols / 2]) {
    Probs probs;
#pragma unroll
    for (int i = 0; i < kRunCols * bytes_of(kElement) / 4; ++i) {
      if constexpr (kIsE4m3) {
        float2 const low = pairs[2 * i], high = pairs[2 * i + 1];
        probs.v[i] = pack_e4m3(low.x, low.y, high.x, high.y);
      } else {
        probs.v[i] = pack_pair<Cfg::kDType>(pairs[i].x, pairs[i].y);
      }
    }
    return probs;
  }

  ScoreParams const& params_;
  float row_max_ = -FLT_MAX;    // finite, so that a masked score minus it is -inf and not NaN
  float threshold_log2_ = 0.f;  // by how much a score must pass the reference to move it
  float maximum_ = -FLT_MAX;    // only for e4m3
  float sum_ = 0.f;

  // Of the latest tile.
  bool has_moved_;
  float addend_;      // p = exp2(score * exp_scale_log2 + addend), after any shift
  float2 tile_sums_;  // of the even and the odd columns
};

}  // namespace fae::sm100
