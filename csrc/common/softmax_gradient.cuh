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
  float lse[kRows];  // +inf, so that P is 0, for rows that see no key or lie past the end
  float lse_log2[kRows];
  float delta[kRows];
  // The one-FMA form of exp(S - lse) errs by 2^-24 of lse. Above this bound that would show, and
  // the score is instead rounded exactly as the forward pass rounded it.
  static constexpr float kLargeLse = 512.f;
  int has_large_lse;

  // A lane's rows, on their way from global memory.
  static constexpr int kPerLane = div_up(kRows, 32);
  struct Fetched {
    float lse[kPerLane];
    float delta[kPerLane];
  };

  // By one whole warp. One that has other work puts it between `fetch` and `store`.
  FAE_DEVICE void load(BackwardParams const& params, Sequence const& sequence, int head,
                       int first_row) {
    store(fetch(params, sequence, head, first_row));
  }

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
      int const slot = 32 * i + lane_index();
      if (slot >= kRows) break;
      bool const keyless = rows.lse[i] == -kInfinity;
      large |= !keyless && fabsf(rows.lse[i]) > kLargeLse;
      lse[slot] = keyless ? kInfinity : rows.lse[i];
      lse_log2[slot] = keyless ? kInfinity : rows.lse[i] * kLog2E;
      delta[slot] = keyless ? 0.f : rows.delta[i];
    }
    large = __any_sync(kWholeWarp, large);
    if (lane_index() == 0) has_large_lse = large;
  }
};

template <DType kDType, Path kPath, int kCols>
class SoftmaxGradient {
 public:
  // `corner` is the fragment's first key and query, and `stats_col` that query's place in the
  // RowStats. Construct this while the MMAs run: it draws the dropout mask.
  FAE_DEVICE SoftmaxGradient(BackwardParams const& params, Mask const& mask, int batch, int head,
                             Corner corner, int stats_col)
      : params_(params),
        mask_(mask),
        change_(params.score, batch, head),
        corner_(corner),
        lane_col_(Corner{0, stats_col}.lane_col()) {
    if (drops()) {
      kept_ = Dropout(params.dropout, batch, head).kept<kCols, RowsAre::keys>(corner);
    }
  }

  // Takes the products k.q and returns P for the dV product. Leaves in their place the weights
  // that `score_gradient` needs. `cut` says whether the mask hides any of the scores.
  template <int kRows>
  FAE_DEVICE PackedFragment<kCols> probabilities(Fragment<kCols>& scores,
                                                 RowStats<kRows> const& stats, bool cut) const {
    PackedFragment<kCols> probs;
    if (kGeneral && params_.score.capped) {
      probs = capped_probabilities(scores, stats);
    } else {
      if constexpr (kGeneral) change_.apply<RowsAre::keys>(scores, mask_, corner_);
      if (cut) visible().fill_others(scores, -kInfinity);
      if (stats.has_large_lse) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) scores[i] = exact_exponent(scores[i], of(stats.lse, i));
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          scores[i] = fmaf(scores[i], params_.score.unit_log2, -of(stats.lse_log2, i));
        }
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) scores[i] = exp2f(scores[i]);
      probs = pack<kDType>(scores);
    }
    if (drops()) kept_.zero_others(probs);
    return probs;
  }

  // Takes dP = v.dout and returns dS.
  template <int kRows>
  FAE_DEVICE PackedFragment<kCols> score_gradient(Fragment<kCols> const& weights,
                                                  Fragment<kCols>& dprobs,
                                                  RowStats<kRows> const& stats) const {
    if (drops()) kept_.fill_others(dprobs, 0.f);
    float const keep_scale = kGeneral ? params_.dropout.keep_scale : 1.f;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      dprobs[i] = weights[i] * (dprobs[i] * keep_scale - of(stats.delta, i));
    }
    return pack<kDType>(dprobs);
  }

 private:
  static constexpr bool kGeneral = kPath == Path::general;
  static constexpr int kSize = Fragment<kCols>::kSize;

  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  FAE_DEVICE FragmentFlags<kCols> visible() const {
    return visible_scores<kCols, RowsAre::keys>(mask_, corner_);
  }

  // The statistic of value i's query. Neighbours share one 8-byte load.
  FAE_DEVICE float of(float const* statistic, int i) const {
    float2 const pair = *reinterpret_cast<float2 const*>(statistic + lane_col_ + i / 4 * 8);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  FAE_DEVICE float exact_exponent(float score, float lse) const {
    return (__fmul_rn(score, params_.score.unit) - lse) * kLog2E;
  }

  // One value at a time, so that the cap's derivative joins the weight without a second fragment.
  template <int kRows>
  FAE_DEVICE PackedFragment<kCols> capped_probabilities(Fragment<kCols>& scores,
                                                        RowStats<kRows> const& stats) const {
    FragmentFlags<kCols> const seen = visible();
    float const distance = change_.first_distance<RowsAre::keys>(mask_, corner_);
    Fragment<kCols> probs;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float const capped = change_.cap(scores[i]);
      float const score = seen[i] ? change_.add_alibi(capped, distance, i) : -kInfinity;
      probs[i] = exp2f(exact_exponent(score, of(stats.lse, i)));
      scores[i] = seen[i] ? probs[i] * change_.cap_derivative(capped) : 0.f;
    }
    return pack<kDType>(probs);
  }

  BackwardParams const& params_;
  Mask const& mask_;
  ScoreChange change_;
  Corner corner_;
  int lane_col_;
  FragmentFlags<kCols> kept_ = {};
};

}  // namespace fae
