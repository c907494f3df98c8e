// The two row statistics that a backward step needs of its queries: the lse, which turns scores
// back into probabilities, and delta = sum(dout * out) - dlse. One warp fetches them into
// registers, can do other work while the loads are in flight, and stores them in shared memory.
// From there every lane reads those of its own queries.
#pragma once

#include "common/params/backward.h"
#include "common/util/fragment.cuh"

namespace fae {

// Computing the exponent of exp(S - lse) with one FMA errs by 2^-24 of the lse. Above this bound
// that error would show, so the score is instead rounded exactly as the forward pass rounded it.
inline constexpr float kLargeLse = 512.f;

// One lane's part of the statistics of kRows rows. Rows past the sequence's end count as fully
// masked.
template <int kRows>
struct FetchedStats {
  static constexpr int kPerLane = ceil_div(kRows, 32);

  float lse[kPerLane];
  float delta[kPerLane];
  float postscale;

  // Whether any lane of the warp has such an lse.
  FAE_DEVICE bool has_lse_over(float bound) const {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) found |= lse[i] != -kInfinity && fabsf(lse[i]) > bound;
    return __any_sync(kWholeWarp, found);
  }
};

template <int kRows>
FAE_DEVICE FetchedStats<kRows> fetch_stats(BackwardParams const& params, Sequence const& sequence,
                                           int head, int first_row) {
  float const* lse = &params.lse(sequence.batch, head, sequence.q.start);
  float const* delta = &params.delta(sequence.batch, head, sequence.q.start);
  FetchedStats<kRows> rows = {.postscale = params.score.postscale};
#pragma unroll
  for (int i = 0; i < rows.kPerLane; ++i) {
    int const row = first_row + 32 * i + lane_index();
    bool const exists = row < sequence.q.len;
    rows.lse[i] = exists ? lse[row * params.lse.strides[2]] : -kInfinity;
    rows.delta[i] = exists ? delta[row * params.delta.strides[2]] : 0.f;
  }
  return rows;
}

// One statistic for each query that a lane holds of a transposed Fragment.
template <int kCols>
struct PerQuery {
  alignas(16) float values[kCols / 4];

  // For value i of a Fragment.
  FAE_DEVICE float of(int i) const { return values[i / 4 * 2 + i % 2]; }
};

// The statistics in shared memory. A lane loads kRun values at once, 2 or 4. A run of 4 takes fewer
// loads, but needs registers that are harder for ptxas to allocate.
template <int kRows, int kRun = 2>
struct alignas(16) RowStats {
  using Fetched = FetchedStats<kRows>;

  // Multiplied by log2(e), unless `has_large_lse`. A fully masked row has +inf, so that its P is 0.
  float lse[kRows];
  float delta[kRows];
  int has_large_lse;

  FAE_DEVICE void store(Fetched const& rows) {
    bool const large = rows.has_lse_over(kLargeLse);
#pragma unroll
    for (int i = 0; i < rows.kPerLane; ++i) {
      int const row = 32 * i + lane_index();
      if (row >= kRows) break;
      int const index = index_of(row);
      bool const fully_masked = rows.lse[i] == -kInfinity;
      lse[index] = fully_masked ? kInfinity : rows.lse[i] * (large ? 1.f : kLog2E);
      delta[index] = fully_masked ? 0.f : rows.delta[i];
    }
    if (lane_index() == 0) has_large_lse = large;
  }

  // For a fragment whose first query is `col`.
  template <int kCols = kRows>
  FAE_DEVICE PerQuery<kCols> lse_of(int col, int lane) const {
    return load<kCols>(lse + (col + kRun * (lane % 4)));
  }
  template <int kCols = kRows>
  FAE_DEVICE PerQuery<kCols> delta_of(int col, int lane) const {
    return load<kCols>(delta + (col + kRun * (lane % 4)));
  }

 private:
  // Of each 16 queries, a lane of a Fragment holds two pairs. With runs of 4, the rows are permuted
  // so that those pairs lie side by side.
  static FAE_DEVICE int index_of(int row) {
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

// The statistics of a lane's two rows, in a kernel whose rows are queries. They hold what RowStats
// would, but in registers. The whole warp calls the constructor.
struct RowPairStats {
  struct Statistic : RowPair {
    // For value i of a Fragment.
    FAE_DEVICE float of(int i) const { return v[half_of(i)]; }
  };

  Statistic lse, delta;
  bool has_large_lse;

  FAE_DEVICE RowPairStats(RowPair row_lse, RowPair row_delta) {
    auto const is_large = [](float x) { return x != -kInfinity && fabsf(x) > kLargeLse; };
    has_large_lse = __any_sync(kWholeWarp, is_large(row_lse[0]) | is_large(row_lse[1]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bool const fully_masked = row_lse[half] == -kInfinity;
      lse[half] = fully_masked ? kInfinity : row_lse[half] * (has_large_lse ? 1.f : kLog2E);
      delta[half] = fully_masked ? 0.f : row_delta[half];
    }
  }
};

// log2(P), with the score rounded as the forward pass rounded it. `lse` is as RowStats holds it.
FAE_DEVICE float exact_exponent(ScoreParams const& params, float score, float lse, bool is_large) {
  float const exp_scale = is_large ? params.exp_scale : params.exp_scale_log2;
  float const exponent = (__fmul_rn(score, exp_scale) - lse) * (is_large ? kLog2E : 1.f);
  return exponent > 0.f ? 0.f : exponent;  // a huge lse may have been rounded to below its score
}

// Turns the scores that ScoreMod leaves into log2(P). `lse_of(i)` belongs to value i.
template <int kCols, class LseOf>
FAE_DEVICE void subtract_lse(Fragment<kCols>& scores, ScoreParams const& params, bool has_large_lse,
                             LseOf lse_of) {
  if (has_large_lse) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      scores[i] = exact_exponent(params, scores[i], lse_of(i), true);
  } else {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      scores[i] = fmaf(scores[i], params.exp_scale_log2, -lse_of(i));
  }
}

}  // namespace fae
