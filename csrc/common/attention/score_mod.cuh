// What happens to a product q.k before softmax, in every kernel and in this order:
//
//   1. descale   only for e4m3 inputs: from the stored values to the true ones
//   2. softcap   tanh of the prescaled product; without a cap, the prescale alone
//   3. ALiBi     minus the slope times the distance between query and key
//   4. bias      times the postscale, plus attn_bias
//   5. mask      -inf for the keys that the query does not see
//
// A plain kernel leaves out 2 and 3. The result still lacks the factor ScoreParams::exp_scale,
// which softmax folds into its exponent. Dropout acts on P, after softmax: see dropout.cuh.
#pragma once

#include "common/attention/bias.cuh"
#include "common/attention/score_layout.cuh"
#include "common/problem/score.h"
#include "common/ptx/arithmetic.cuh"

namespace fae {

// What a layout's `alibi_slope` returns for this head.
FAE_DEVICE float alibi_slope_of(ScoreParams const& params, int batch, int head) {
  return params.slopes ? params.slopes(batch, head) / params.postscale : 0.f;
}

// For one tile of scores. `Layout` maps their registers to queries and keys (score_layout.cuh),
// and `TileBias` is a class of bias.cuh.
template <Path kPath, class Layout, class TileBias = NoBias>
class ScoreMod {
  using Scores = typename Layout::Scores;
  static constexpr bool kGeneral = kPath == Path::general;

 public:
  FAE_DEVICE ScoreMod(ScoreParams const& params, Layout const& layout, TileBias const& bias = {})
      : params_(params), layout_(layout), bias_(bias) {}

  FAE_DEVICE void apply(Scores& scores) const { apply_prescaled(scores, params_.prescale); }

  // For e4m3 inputs. `offset` is what taking the keys' mean off has removed from each row's q.k.
  template <class Offset>
  FAE_DEVICE void apply(Scores& scores, float descale, Offset offset) const {
    scores.scale_and_add(descale, offset);
    apply(scores);
  }

  // For e4m3 inputs whose rows have different descales.
  FAE_DEVICE void apply(Scores& scores, RowPair descales) const {
    scores.scale_rows(descales);
    apply(scores);
  }

  // For a caller that has folded the descale into `prescale`. A plain kernel ignores `prescale`.
  FAE_DEVICE void apply_prescaled(Scores& scores, float prescale) const {
    apply_without_mask(scores, prescale);
    if (layout_.needs_mask()) layout_.mask(scores);
  }

  // Steps 2 to 4, for a caller that masks parts of the tile as it gets to them.
  FAE_DEVICE void apply_without_mask(Scores& scores, float prescale) const {
    if constexpr (kGeneral) {
      if (params_.capped) {
        cap(scores, prescale);
      } else if (prescale != 1.f) {
        scores.scale(prescale);
      }
      if (params_.slopes) {
#pragma unroll
        for (int i = 0; i < Scores::kSize; ++i) scores.set(i, add_alibi(scores[i], i));
      }
    }
    if (bias_.is_given()) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores.set(i, add_bias(scores[i], i));
    }
  }

  // Whether `apply_cap` does all that `apply` would in a tile that needs no mask and has no bias.
  // It has no branch.
  static FAE_DEVICE bool only_caps(ScoreParams const& params) {
    return kGeneral && params.capped && !params.slopes;
  }
  FAE_DEVICE void apply_cap(Scores& scores) const { cap(scores, params_.prescale); }

  // The backward pass with a softcap takes one value at a time, so that the cap's derivative needs
  // no second tile of registers. No other step has a derivative that differs from 1 or 0.

  struct Capped {
    float score;  // as `apply` leaves it
    float tanh;
  };

  FAE_DEVICE Capped apply_capped(float product, int i) const {
    float const tanh = cap(product, params_.prescale);
    float const score = bias_.is_given() ? add_bias(add_alibi(tanh, i), i) : add_alibi(tanh, i);
    return {layout_.is_visible(i) ? score : -kInfinity, tanh};
  }

  // Multiplies `factor` by the derivative of score i by its product, without softmax_scale.
  FAE_DEVICE float backward(float factor, Capped capped, int i) const {
    return layout_.is_visible(i) ? factor * fmaf(-capped.tanh, capped.tanh, 1.f) : 0.f;
  }

 private:
  static FAE_DEVICE float cap(float product, float prescale) {
    return tanh_approx(product * prescale);
  }

  static FAE_DEVICE void cap(Scores& scores, float prescale) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores.set(i, cap(scores[i], prescale));
  }

  FAE_DEVICE float add_alibi(float score, int i) const {
    return fmaf(-layout_.alibi_slope(i), fabsf(layout_.distance(i)), score);
  }

  FAE_DEVICE float add_bias(float score, int i) const {
    return fmaf(score, params_.postscale, bias_[i]);
  }

  ScoreParams const& params_;
  Layout const& layout_;
  TileBias const bias_;
};

}  // namespace fae
