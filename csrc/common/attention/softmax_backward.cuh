// The elementwise part of a backward step. Most kernels work on transposed tiles, in which a warp
// holds 16 keys against kCols queries, and the comments here speak of those.
//
//     P  = exp(S - lse)              dV += dropped(P) dO
//     dS = P * (dropped(dP) - delta)
//
// dV lacks dropout's keep_scale, and dS lacks softmax_scale: both are applied to the finished sums.
#pragma once

#include "common/attention/backward_stats.cuh"
#include "common/attention/dropout.cuh"
#include "common/attention/score_mod.cuh"
#include "common/params/backward.h"
#include "common/util/fragment.cuh"

namespace fae {

template <DType kDType, Path kPath, int kCols, class TileBias = NoBias,
          RowsAre kRowsAre = RowsAre::keys>
class SoftmaxGradient {
  using Layout = FragmentLayout<kCols, kRowsAre>;

 public:
  FAE_DEVICE SoftmaxGradient(BackwardParams const& params, bool has_large_lse)
      : params_(params), has_large_lse_(has_large_lse) {}

  // Works out the mask and generates the dropout bits, so call it while the MMAs run. `coord` is
  // the fragment's first key and query. A plain kernel may skip this for a tile that needs no mask.
  FAE_DEVICE void place(Mask const& mask, int batch, int head, TileCoord coord, bool needs_mask) {
    layout_ = Layout(mask, coord, alibi_slope_of(params_.score, batch, head), needs_mask);
    if (drops()) kept_ = Dropout(params_.dropout, batch, head).kept<kCols, kRowsAre>(coord);
  }

  // After `place`, for a partial tile of an attn_mask.
  FAE_DEVICE void add_block_mask(int batch, int head, TileCoord coord) {
    layout_.add_block_mask(params_.block_mask, batch, head, coord);
  }

  FAE_DEVICE void set_bias(TileBias const& bias) { bias_ = bias; }

  // Takes the products k.q, and returns P for the dV product. Overwrites `scores` with the weights
  // that `score_gradient` needs: P in fp32, times the softcap's derivative if there is one.
  // `lse.of(i)` is what remains to be subtracted from value i. Queries from kLate on are left to
  // `finish`.
  template <int kLate = kCols, class Lse>
  FAE_DEVICE PackedFragment<kCols> probabilities(Fragment<kCols>& scores, Lse const& lse) const {
    PackedFragment<kCols> probs;
    if (kGeneral && params_.score.capped) {
      probs = capped_probabilities(scores, lse);
    } else {
      to_exponents(scores, lse);
      exponentiate<0, kLate>(scores, probs);
    }
    if (drops()) kept_.zero_others(probs);
    return probs;
  }

  // Takes dP = v.dout and returns dS.
  template <int kLate = kCols, class Delta>
  FAE_DEVICE PackedFragment<kCols> score_gradient(Fragment<kCols> const& weights,
                                                  Fragment<kCols>& dprobs,
                                                  Delta const& delta) const {
    if (drops()) kept_.fill_others(dprobs, 0.f);
    PackedFragment<kCols> dscores;
    differentiate<0, kLate>(weights, dprobs, delta, dscores);
    return dscores;
  }

  // Completes both results, for a plain kernel that has other work to start first.
  template <int kLate, class Delta>
  FAE_DEVICE void finish(Fragment<kCols>& scores, Fragment<kCols> const& dprobs, Delta const& delta,
                         PackedFragment<kCols>& probs, PackedFragment<kCols>& dscores) const {
    static_assert(!kGeneral);
    exponentiate<kLate, kCols>(scores, probs);
    differentiate<kLate, kCols>(scores, dprobs, delta, dscores);
  }

 private:
  static constexpr bool kGeneral = kPath == Path::general;
  static constexpr int kSize = Fragment<kCols>::kSize;

  FAE_DEVICE ScoreMod<kPath, Layout, TileBias> score_mod() const {
    return {params_.score, layout_, bias_};
  }
  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  // Leaves log2(P).
  template <class Lse>
  FAE_DEVICE void to_exponents(Fragment<kCols>& scores, Lse const& lse) const {
    score_mod().apply(scores);
    subtract_lse(scores, params_.score, has_large_lse_, [&](int i) { return lse.of(i); });
  }

  // These two are for the queries from kBegin to kEnd.
  template <int kBegin, int kEnd>
  static FAE_DEVICE void exponentiate(Fragment<kCols>& scores, PackedFragment<kCols>& probs) {
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; ++i) scores[i] = exp2f(scores[i]);
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; i += 2)
      probs.v[i / 2] = pack_pair<kDType>(scores[i], scores[i + 1]);
  }

  template <int kBegin, int kEnd, class Delta>
  FAE_DEVICE void differentiate(Fragment<kCols> const& weights, Fragment<kCols> const& dprobs,
                                Delta const& delta, PackedFragment<kCols>& dscores) const {
    float const keep_scale = kGeneral ? params_.dropout.keep_scale : 1.f;
    auto const of = [&](int i) { return weights[i] * (dprobs[i] * keep_scale - delta.of(i)); };
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; i += 2)
      dscores.v[i / 2] = pack_pair<kDType>(of(i), of(i + 1));
  }

  // One value at a time, so that the cap's derivative joins the weight without a second fragment.
  template <class Lse>
  FAE_DEVICE PackedFragment<kCols> capped_probabilities(Fragment<kCols>& scores,
                                                        Lse const& lse) const {
    Fragment<kCols> probs;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      auto const capped = score_mod().apply_capped(scores[i], i);
      probs[i] = exp2f(exact_exponent(params_.score, capped.score, lse.of(i), has_large_lse_));
      scores[i] = score_mod().backward(probs[i], capped, i);
    }
    return pack<kDType>(probs);
  }

  BackwardParams const& params_;
  bool has_large_lse_;
  Layout layout_;
  TileBias bias_;
  FragmentFlags<kCols> kept_ = {};
};

}  // namespace fae
