// The elementwise part of a backward step, on transposed tiles: a warp holds 16 keys against kCols
// queries.
//
//     P  = exp(S - lse)              dV += dropped(P) dO
//     dS = P * (dropped(dP) - delta)
//
// dV lacks dropout's keep_scale, and dS lacks softmax_scale: both are applied to the finished sums.
#pragma once

#include "common/dropout.cuh"
#include "common/fragment.cuh"
#include "common/score.cuh"

namespace fae {

// What a step needs to know of its queries, in shared memory.
template <int kRows>
struct alignas(16) RowStats {
  // The one-FMA form of exp(S - lse) errs by 2^-24 of lse. Above this bound that would show, and
  // the score is instead rounded exactly as the forward pass rounded it.
  static constexpr float kLargeLse = 512.f;

  // Times log2(e) unless one is large. +inf, so that P is 0, for a row with no key or past the end.
  float lse[kRows];
  float delta[kRows];
  int has_large_lse;

  // A lane's rows, on their way from global memory.
  static constexpr int kPerLane = div_up(kRows, 32);
  struct Fetched {
    float lse[kPerLane];
    float delta[kPerLane];
  };

  // `fetch` and `store` are for one whole warp, which can do other work between them.
  static FAE_DEVICE Fetched fetch(BackwardParams const& params, Sequence const& sequence, int head,
                                  int first_row) {
    float const* lse = &params.lse(sequence.batch, head, sequence.q.start);
    float const* delta = &params.delta(sequence.batch, head, sequence.q.start);
    Fetched rows;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int const row = first_row + 32 * i + lane_index();
      bool const exists = row < sequence.q.len;
      rows.lse[i] = exists ? lse[row * params.lse.strides[2]] : -kInfinity;
      rows.delta[i] = exists ? delta[row * params.delta.strides[2]] : 0.f;
    }
    return rows;
  }

  FAE_DEVICE void store(Fetched const& rows) {
    bool large = false;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      large |= rows.lse[i] != -kInfinity && fabsf(rows.lse[i]) > kLargeLse;
    }
    large = __any_sync(kWholeWarp, large);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int const slot = 32 * i + lane_index();
      if (slot >= kRows) break;
      bool const keyless = rows.lse[i] == -kInfinity;
      lse[slot] = keyless ? kInfinity : rows.lse[i] * (large ? 1.f : kLog2E);
      delta[slot] = keyless ? 0.f : rows.delta[i];
    }
    if (lane_index() == 0) has_large_lse = large;
  }
};

template <DType kDType, Path kPath, int kCols>
class SoftmaxGradient {
 public:
  // A statistic of each of the lane's queries.
  struct PerQuery {
    float2 pairs[kCols / 8];

    FAE_DEVICE float of(int i) const { return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y; }
  };

  // `corner` is the fragment's first key and query, and `stats_col` that query's place in the
  // RowStats. `cut` says whether the mask hides any of the scores. Construct this while the MMAs
  // run: it works out the mask and draws the dropout.
  template <int kRows>
  FAE_DEVICE SoftmaxGradient(BackwardParams const& params, Mask const& mask, int batch, int head,
                             Corner corner, RowStats<kRows> const& stats, int stats_col, bool cut)
      : params_(params),
        change_(params.score, batch, head),
        distance_(ScoreChange::first_distance<RowsAre::keys>(mask, corner)),
        lse_(stats.lse + Corner{0, stats_col}.lane_col()),
        delta_(stats.delta + Corner{0, stats_col}.lane_col()),
        has_large_lse_(stats.has_large_lse),
        cut_(cut) {
    if (cut) visible_ = visible_scores<kCols, RowsAre::keys>(mask, corner);
    if (drops()) kept_ = Dropout(params.dropout, batch, head).kept<kCols, RowsAre::keys>(corner);
  }

  // Loads from shared memory, kept apart so that a kernel can start them early.
  FAE_DEVICE PerQuery lse() const { return load(lse_); }
  FAE_DEVICE PerQuery delta() const { return load(delta_); }

  // Takes the products k.q and returns P for the dV product. Leaves in their place the weights
  // that `score_gradient` needs.
  FAE_DEVICE PackedFragment<kCols> probabilities(Fragment<kCols>& scores,
                                                 PerQuery const& lse) const {
    PackedFragment<kCols> probs;
    if (kGeneral && params_.score.capped) {
      probs = capped_probabilities(scores, lse);
    } else {
      if constexpr (kGeneral) change_.apply(scores, distance_);
      if (cut_) visible_.fill_others(scores, -kInfinity);
      if (has_large_lse_) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) scores[i] = exact_exponent(scores[i], lse.of(i), true);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i)
          scores[i] = fmaf(scores[i], params_.score.unit_log2, -lse.of(i));
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) scores[i] = exp2f(scores[i]);
      probs = pack<kDType>(scores);
    }
    if (drops()) kept_.zero_others(probs);
    return probs;
  }

  // Takes dP = v.dout and returns dS.
  FAE_DEVICE PackedFragment<kCols> score_gradient(Fragment<kCols> const& weights,
                                                  Fragment<kCols>& dprobs,
                                                  PerQuery const& delta) const {
    if (drops()) kept_.fill_others(dprobs, 0.f);
    float const keep_scale = kGeneral ? params_.dropout.keep_scale : 1.f;
#pragma unroll
    for (int i = 0; i < kSize; ++i) dprobs[i] = weights[i] * (dprobs[i] * keep_scale - delta.of(i));
    return pack<kDType>(dprobs);
  }

 private:
  static constexpr bool kGeneral = kPath == Path::general;
  static constexpr int kSize = Fragment<kCols>::kSize;

  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  static FAE_DEVICE PerQuery load(float const* first) {
    PerQuery values;
#pragma unroll
    for (int i = 0; i < kCols / 8; ++i)
      values.pairs[i] = *reinterpret_cast<float2 const*>(first + 8 * i);
    return values;
  }

  FAE_DEVICE float exact_exponent(float score, float lse, bool is_large) const {
    float const unit = is_large ? params_.score.unit : params_.score.unit_log2;
    float const exponent = (__fmul_rn(score, unit) - lse) * (is_large ? kLog2E : 1.f);
    return exponent > 0.f ? 0.f : exponent;  // a huge lse may have been rounded to below its score
  }

  // One value at a time, so that the cap's derivative joins the weight without a second fragment.
  FAE_DEVICE PackedFragment<kCols> capped_probabilities(Fragment<kCols>& scores,
                                                        PerQuery const& lse) const {
    Fragment<kCols> probs;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float const capped = change_.cap(scores[i]);
      float const score = visible_[i] ? change_.add_alibi(capped, distance_, i) : -kInfinity;
      probs[i] = exp2f(exact_exponent(score, lse.of(i), has_large_lse_));
      scores[i] = visible_[i] ? probs[i] * change_.cap_derivative(capped) : 0.f;
    }
    return pack<kDType>(probs);
  }

  BackwardParams const& params_;
  ScoreChange change_;
  float distance_;
  float const* lse_;
  float const* delta_;
  bool has_large_lse_;
  bool cut_;
  FragmentFlags<kCols> visible_ = FragmentFlags<kCols>::all();
  FragmentFlags<kCols> kept_ = {};
};

}  // namespace fae
