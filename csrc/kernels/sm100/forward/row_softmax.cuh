// Online softmax for one query row, whose scores all lie in one thread.
//
// `row_max_` is updated lazily, by the rule in common/attention/rescale_rule.cuh (conditional
// rescaling), so that in flat rows the correction warps seldom have to rescale O.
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

  // e4m3 has so little range that `row_max_` follows every rise, and its P lies near the top of
  // that range. `row_max_` also follows a lower tile down, since otherwise the faint keys behind an
  // attention sink would all round to 0.
  static constexpr bool kIsE4m3 = kElement == Element::e4m3;
  static constexpr int kLiftLog2 = kIsE4m3 ? 8 : Rule::kLiftLog2;
  // A smaller fall is not worth a rescale of O.
  static constexpr float kMinFallLog2 = 6;
  // `row_max_` stays within this distance of `true_max_`, so that O cannot overflow.
  static constexpr float kMaxFallLog2 = 24;

 public:
  using Scores = TmemRow<Cfg::kTileKv>;
  using Probs = hw::TmemCells<kChunkCols * bytes_of(kElement) / 4>;  // one chunk of P, packed

  FAE_DEVICE explicit RowSoftmax(ScoreParams const& params) : params_(params) {}

  // For each KV tile, call `update_row_max`, `exponentiate` for each chunk, and `update_row_sum`.

  // Moves `row_max_` if these scores need it. Returns the factor for what has been accumulated so
  // far, which is exactly 1 if `row_max_` stays.
  FAE_DEVICE float update_row_max(Scores& scores) {
    float const c = params_.exp_scale_log2;
    float tile_max = scores.maximum();
    has_moved_ = (tile_max - row_max_) * c > hw::rescale_threshold(threshold_log2_);
    if (kIsE4m3 && tile_max > -kInfinity) {
      true_max_ = fmaxf(true_max_, tile_max);
      tile_max = fmaxf(tile_max, true_max_ - kMaxFallLog2 / c);
      has_moved_ |= (row_max_ - tile_max) * c > kMinFallLog2;
    }
    ExpOffset const earlier = exp_offset();
    if (has_moved_) row_max_ = tile_max;
    ExpOffset const moved = exp_offset();
    addend_ = -moved.offset;
    if (__any_sync(kWholeWarp, moved.shift != 0.f)) scores.add(-moved.shift);
    float const factor = has_moved_ ? moved.factor_from(earlier, c) : 1.f;
    row_sum_ *= factor;
    tile_sums_ = {0.f, 0.f};
    return factor;
  }

  // Turns one chunk of the scores that `update_row_max` last saw into unnormalised probabilities.
  FAE_DEVICE Probs exponentiate(Scores const& scores, int chunk) {
    constexpr int kPairs = kChunkCols / 2;
    float2 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float2 const x = hw::multiply_add(scores.pair(chunk * kChunkCols + 2 * i),
                                        splat(params_.exp_scale_log2), splat(addend_));
      // The polynomial's pairs are spread evenly, so that the FMA units and the MUFU both stay
      // busy.
      bool const by_polynomial = i * Cfg::kPolynomialPairs % kPairs < Cfg::kPolynomialPairs;
      pairs[i] = by_polynomial ? polynomial_exp2(x) : float2{exp2f(x.x), exp2f(x.y)};
      tile_sums_ = hw::add(tile_sums_, pairs[i]);
    }
    return pack(pairs);
  }

  // Also sets the next threshold if `row_max_` has moved. `visible_keys` is how many of the tile's
  // keys the row sees.
  FAE_DEVICE void update_row_sum(int visible_keys) {
    float const tile_sum = tile_sums_.x + tile_sums_.y;
    row_sum_ += tile_sum;
    if (!kIsE4m3 && has_moved_) {
      float const slope = Rule::template limit_slope<Cfg::kTileKv>(visible_keys);
      float const limit = fmaf(slope, tile_sum, Rule::limit_intercept(slope));
      threshold_log2_ = log2f(fmaxf(limit, Rule::kRowMaxP)) - kLiftLog2;
    }
  }

  struct Result {
    float lse;
    float factor;  // turns the accumulated O into the output
  };

  FAE_DEVICE Result finalize(float sink) const {
    float const excess_log2 = exp_offset().exponent_of(row_max_, params_.exp_scale_log2);
    Result result = {SoftmaxState{row_max_, row_sum_ * exp2f(-excess_log2)}.lse(params_.exp_scale),
                     row_sum_ == 0.f ? 0.f : 1.f / row_sum_};
    add_sink(sink, result.lse, result.factor);
    return result;
  }

 private:
  FAE_DEVICE ExpOffset exp_offset() const { return {row_max_, params_.exp_scale_log2, kLiftLog2}; }

  // The first column goes into a TMEM cell's lowest bits.
  static FAE_DEVICE Probs pack(float2 const (&pairs)[kChunkCols / 2]) {
    Probs probs;
#pragma unroll
    for (int i = 0; i < kChunkCols * bytes_of(kElement) / 4; ++i) {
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
  float threshold_log2_ = 0.f;  // by how much a score must exceed row_max_ to move it
  float true_max_ = -FLT_MAX;   // the largest score so far; only for e4m3
  float row_sum_ = 0.f;

  // These describe the latest KV tile.
  bool has_moved_;
  float addend_;      // p = exp2(score * exp_scale_log2 + addend), after any shift
  float2 tile_sums_;  // of the even and the odd columns
};

}  // namespace fae::sm100
