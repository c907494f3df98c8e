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

// A statistic of each of a lane's queries.
template <int kCols>
struct PerQuery {
  alignas(16) float values[kCols / 4];

  // For value i of a Fragment.
  FAE_DEVICE float of(int i) const { return values[i / 4 * 2 + i % 2]; }
};

// What a step needs to know of its queries, in shared memory. A lane loads kRun values at once, 2
// or 4: fewer loads, for registers that are harder to allot.
template <int kRows, int kRun = 2>
struct alignas(16) RowStats {
  // The one-FMA form of exp(S - lse) errs by 2^-24 of lse. Above this bound that would show, and
  // the score is instead rounded exactly as the forward pass rounded it.
  static constexpr float kLargeLse = 512.f;

  // Times log2(e) unless one is large. +inf, so that P is 0, for a row with no key or past the end.
  float lse[kRows];
  float delta[kRows];
  int has_large_lse;

  // For a fragment whose first query is `col`.
  template <int kCols>
  FAE_DEVICE PerQuery<kCols> lse_of(int col, int lane) const {
    return load<kCols>(lse + (col + kRun * (lane % 4)));
  }
  template <int kCols>
  FAE_DEVICE PerQuery<kCols> delta_of(int col, int lane) const {
    return load<kCols>(delta + (col + kRun * (lane % 4)));
  }

  // A lane's rows, on their way from global memory.
  static constexpr int kPerLane = div_up(kRows, 32);
  struct Fetched {
    float lse[kPerLane];
    float delta[kPerLane];

    // In any lane.
    FAE_DEVICE bool has_lse_over(float bound) const {
      bool found = false;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) found |= lse[i] != -kInfinity && fabsf(lse[i]) > bound;
      return __any_sync(kWholeWarp, found);
    }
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
    bool const large = rows.has_lse_over(kLargeLse);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int const row = 32 * i + lane_index();
      if (row >= kRows) break;
      int const slot = slot_of(row);
      bool const keyless = rows.lse[i] == -kInfinity;
      lse[slot] = keyless ? kInfinity : rows.lse[i] * (large ? 1.f : kLog2E);
      delta[slot] = keyless ? 0.f : rows.delta[i];
    }
    if (lane_index() == 0) has_large_lse = large;
  }

 private:
  // Of each 16 queries, a lane of a Fragment has two pairs. A run of 4 puts them side by side.
  static FAE_DEVICE int slot_of(int row) {
    return kRun == 2 ? row : (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;
  }

  template <int kCols>
  static FAE_DEVICE PerQuery<kCols> load(float const* first) {
    using Run = std::conditional_t<kRun == 2, float2, float4>;
    PerQuery<kCols> loaded;
#pragma unroll
    for (int i = 0; i < kCols / 4 / kRun; ++i) {
      reinterpret_cast<Run*>(loaded.values)[i] =
          *reinterpret_cast<Run const*>(first + 4 * kRun * i);
    }
    return loaded;
  }
};

template <DType kDType, Path kPath, int kCols>
class SoftmaxGradient {
 public:
  FAE_DEVICE SoftmaxGradient(BackwardParams const& params, bool has_large_lse)
      : params_(params), has_large_lse_(has_large_lse) {}

  // `corner` is the fragment's first key and query. `cut` says whether the mask hides any of the
  // scores; if not, a plain kernel may skip this. Call it while the MMAs run: it works out the mask
  // and draws the dropout.
  FAE_DEVICE void place(Mask const& mask, int batch, int head, Corner corner, bool cut) {
    slope_ = ScoreChange::slope_of(params_.score, batch, head);
    distance_ = ScoreChange::first_distance<RowsAre::keys>(mask, corner);
    cut_ = cut;
    if (cut) visible_ = visible_scores<kCols, RowsAre::keys>(mask, corner);
    if (drops()) kept_ = Dropout(params_.dropout, batch, head).kept<kCols, RowsAre::keys>(corner);
  }

  // Takes the products k.q and returns P for the dV product. Leaves in their place the weights
  // that `score_gradient` needs.
  FAE_DEVICE PackedFragment<kCols> probabilities(Fragment<kCols>& scores,
                                                 PerQuery<kCols> const& lse) const {
    PackedFragment<kCols> probs;
    if (kGeneral && params_.score.capped) {
      probs = capped_probabilities(scores, lse);
    } else {
      if constexpr (kGeneral) change().apply(scores, distance_);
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
                                                  PerQuery<kCols> const& delta) const {
    if (drops()) kept_.fill_others(dprobs, 0.f);
    float const keep_scale = kGeneral ? params_.dropout.keep_scale : 1.f;
#pragma unroll
    for (int i = 0; i < kSize; ++i) dprobs[i] = weights[i] * (dprobs[i] * keep_scale - delta.of(i));
    return pack<kDType>(dprobs);
  }

  // The other way to both, for a plain kernel whose MMAs have subtracted lse / unit from the
  // products, unless it is large. `large_lse(i)` then gives that of value i. Leaves log2(P).
  template <class Lse>
  FAE_DEVICE void to_exponents(Fragment<kCols>& scores, Lse large_lse) const {
    static_assert(!kGeneral);
    if (cut_) visible_.fill_others(scores, -kInfinity);
    if (has_large_lse_) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) scores[i] = exact_exponent(scores[i], large_lse(i), true);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) scores[i] *= params_.score.unit_log2;
    }
  }

  // From those and dP - delta, P and dS of the queries from kBegin to kEnd.
  template <int kBegin, int kEnd>
  static FAE_DEVICE void from_exponents(Fragment<kCols> const& exponents,
                                        Fragment<kCols> const& differences,
                                        PackedFragment<kCols>& probs,
                                        PackedFragment<kCols>& dscores) {
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; i += 2) {
      float const low = exp2f(exponents[i]), high = exp2f(exponents[i + 1]);
      probs.v[i / 2] = pack_pair<kDType>(low, high);
      dscores.v[i / 2] = pack_pair<kDType>(low * differences[i], high * differences[i + 1]);
    }
  }

 private:
  static constexpr bool kGeneral = kPath == Path::general;
  static constexpr int kSize = Fragment<kCols>::kSize;

  FAE_DEVICE ScoreChange change() const { return {params_.score, slope_}; }
  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  FAE_DEVICE float exact_exponent(float score, float lse, bool is_large) const {
    float const unit = is_large ? params_.score.unit : params_.score.unit_log2;
    float const exponent = (__fmul_rn(score, unit) - lse) * (is_large ? kLog2E : 1.f);
    return exponent > 0.f ? 0.f : exponent;  // a huge lse may have been rounded to below its score
  }

  // One value at a time, so that the cap's derivative joins the weight without a second fragment.
  FAE_DEVICE PackedFragment<kCols> capped_probabilities(Fragment<kCols>& scores,
                                                        PerQuery<kCols> const& lse) const {
    Fragment<kCols> probs;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float const capped = change().cap(scores[i]);
      float const score = visible_[i] ? change().add_alibi(capped, distance_, i) : -kInfinity;
      probs[i] = exp2f(exact_exponent(score, lse.of(i), has_large_lse_));
      scores[i] = visible_[i] ? probs[i] * change().cap_derivative(capped) : 0.f;
    }
    return pack<kDType>(probs);
  }

  BackwardParams const& params_;
  bool has_large_lse_;
  float slope_ = 0.f;
  float distance_ = 0.f;
  bool cut_ = false;
  FragmentFlags<kCols> visible_ = FragmentFlags<kCols>::all();
  FragmentFlags<kCols> kept_ = {};
};

}  // namespace fae
