// Online softmax for the FP8 kernel, whose P is rounded to e4m3. A warp holds 16 query rows.
//
// e4m3 spans only 18 powers of two, too few for one row max to serve a whole row. So each KV tile
// has a softmax of its own, in which every row's largest P is 256. Nothing saturates, that value is
// exact, and a faint tile keeps all its bits. The tiles are then combined in fp32.
//
// A row's true row sum and O are the values kept here times exp2(`row_max_`), and O is also divided
// by `gain_`. Both only keep the sums within fp32's range, so they are updated lazily: `row_max_`
// when a tile's scores lie far above it, and `gain_` when a V descale is far above 1 / `gain_`.
#pragma once

#include "common/attention/split_rows.cuh"
#include "kernels/sm90/forward/row_max.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// If the scale `c` is not positive, the largest score does not give the largest exponent. This then
// multiplies the scores by `c` and sets `c` to 1. Returns whether it did. No score may be masked
// yet.
template <int kKeys>
FAE_DEVICE bool make_positive(float& c, Fragment<kKeys>& scores) {
  if (__builtin_expect(__all_sync(kWholeWarp, c > 0.f), true)) return false;
  scores.scale_rows({c, c});
  c = 1.f;
  return true;
}

// How a tile's scores become P = exp2(score * c - offset), and how that P is added to the row's
// sums.
struct TileScale {
  float c;
  RowPair offset;
  RowPair rise;         // the tile's level minus row_max_: P has the weight exp2(rise)
  RowPair value_scale;  // V's descale times the gain
};

template <int kCols>
class TileSoftmax {
 public:
  FAE_DEVICE TileSoftmax() { out_.clear(); }

  // Finds the tile's scale, and rescales the sums if the tile needs it. `c` turns the scores into
  // exponents of two; unless it is positive, no score may be masked. All the rare cases share one
  // branch, since each branch costs as much as a dozen instructions.
  template <int kKeys>
  FAE_DEVICE TileScale prepare_tile(Fragment<kKeys>& scores, float c, float v_descale) {
    RowPair tile_max = max_unless_negative(scores);
    TileScale scale = scale_of(c, levels_of(tile_max, c), {v_descale, v_descale});
    if (__builtin_expect(__all_sync(kWholeWarp, takes_fast_path(tile_max, scale)), true))
      return scale;

    if (make_positive(c, scores)) tile_max = max_unless_negative(scores);
    correct_negative_rows(scores, tile_max);
    RowPair const level = levels_of(tile_max, c);
    // The descale of a tile that a row does not see must not change any bit of that row, whatever
    // its value.
    RowPair const descale = {level[0] == -kInfinity ? 0.f : v_descale,
                             level[1] == -kInfinity ? 0.f : v_descale};
    rescale(level, descale);
    scale = scale_of(c, level, descale);
    subtract_if_huge(scores, tile_max, scale.offset);
    return scale;
  }

  // Turns the scores into P. Returns each row's weight, with which the tile's PV must be added to
  // O.
  template <int kKeys>
  FAE_DEVICE RowPair exponentiate(Fragment<kKeys>& scores, TileScale const& scale) {
    RowPair sums, weights;
    fae::exponentiate<0, kKeys / 2>(scores, scale.c, scale.offset, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const weight = exp2f(scale.rise[half]);
      row_sum_[half] = fmaf(sums[half], weight, row_sum_[half]);
      weights[half] = weight * scale.value_scale[half];
      // Without this fence the compiler delays these sums until after PV, which keeps the fp32 P in
      // registers.
      asm volatile("" : "+f"(row_sum_[half]), "+f"(weights[half]));
    }
    return weights;
  }

  // Without this, ptxas may delay the row sums until PV runs, and spill P in order to keep it.
  FAE_DEVICE void force_row_sum() const { compute_now(__float_as_uint(row_sum_[0] + row_sum_[1])); }

  template <int kWidth>
  FAE_DEVICE void add(Fragment<kWidth> const& pv, RowPair weights, int first_col) {
#pragma unroll
    for (int i = 0; i < pv.kSize; ++i) {
      float& sum = out_[first_col / 2 + i];
      sum = fmaf(pv[i], weights[half_of(i)], sum);
    }
  }

  // Returns the factors that turn `out` into the output. The lse is too coarse to store; see
  // lse/kernel.cuh. `sinks()` gives each row's attention sink, relative to the scores that were
  // summed.
  template <class Sinks>
  FAE_DEVICE RowPair finalize(bool has_sinks, Sinks sinks) const {
    RowPair const sums = {quad_sum(row_sum_[0]), quad_sum(row_sum_[1])};
    RowPair factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = sums[half] == 0.f ? 0.f : 1.f / sums[half] / gain_[half];
    }
    if (__builtin_expect(!has_sinks, true)) return factor;
    RowPair const sink = sinks();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lse = SoftmaxState{row_max_[half], sums[half]}.lse(kLn2);
      add_sink(sink[half], lse, factor[half]);
    }
    return factor;
  }

  // In place of `finalize`, for a split. The row max is in powers of two, and gets `offsets` added.
  FAE_DEVICE RowStates finalize_partial(RowPair offsets) const {
    RowStates rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const sum = quad_sum(row_sum_[half]);
      if (sum != 0.f) rows.states[half] = {row_max_[half] + offsets[half], sum};
      rows.factor[half] = 1.f / sum / gain_[half];
    }
    return rows;
  }

  FAE_DEVICE Fragment<kCols> const& out() const { return out_; }

 private:
  static constexpr float kTopLog2 = 8.f;
  static constexpr int kHeadroomLog2 = 16;
  static constexpr float kMaxGain = 0x1p100f;

  // A tile's level is the exponent for which a key's true weight is P * exp2(level). A row that is
  // fully masked in the tile has the level -inf.
  static FAE_DEVICE RowPair levels_of(RowPair tile_max, float c) {
    return {fmaf(tile_max[0], c, -kTopLog2), fmaf(tile_max[1], c, -kTopLog2)};
  }

  FAE_DEVICE TileScale scale_of(float c, RowPair level, RowPair descale) const {
    return {c,
            level,
            {level[0] - row_max_[0], level[1] - row_max_[1]},
            {descale[0] * gain_[0], descale[1] * gain_[1]}};
  }

  static FAE_DEVICE bool moves_row_max(TileScale const& scale, int half) {
    return scale.rise[half] > kHeadroomLog2;
  }
  static FAE_DEVICE bool moves_gain(TileScale const& scale, int half) {
    return fabsf(scale.value_scale[half]) > (1 << kHeadroomLog2);
  }
  static FAE_DEVICE bool moves_any(TileScale const& scale) {
    return moves_row_max(scale, 0) | moves_row_max(scale, 1) | moves_gain(scale, 0) |
           moves_gain(scale, 1);
  }

  static FAE_DEVICE bool takes_fast_path(RowPair tile_max, TileScale const& scale) {
    // As unsigned integers, negative floats and NaN lie above all others, so one comparison finds
    // them as well as a huge maximum.
    auto const bits = [](float x) { return __float_as_uint(x); };
    float const worst = __uint_as_float(::max(bits(tile_max[0]), bits(tile_max[1])));
    return (scale.c > 0.f) & (bits(worst * scale.c) < bits(kMaxOffset)) & !moves_any(scale);
  }

  // Conditional rescaling: moves `row_max_` and `gain_` for the rows that need it.
  FAE_DEVICE void rescale(RowPair level, RowPair descale) {
    TileScale const scale = scale_of(1.f, level, descale);
    if (!__any_sync(kWholeWarp, moves_any(scale))) return;
    bool const is_empty = __all_sync(kWholeWarp, row_sum_[0] == 0.f && row_sum_[1] == 0.f);
    RowPair factor = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (moves_row_max(scale, half)) {
        factor[half] = exp2f(-scale.rise[half]);
        row_max_[half] = level[half];
        row_sum_[half] *= factor[half];
      }
      if (moves_gain(scale, half)) {
        float const gain = 1.f / fminf(fabsf(descale[half]), kMaxGain);
        factor[half] *= gain / gain_[half];
        gain_[half] = gain;
      }
    }
    if (!is_empty) out_.scale_rows(factor);
  }

  // One FMA gives each exponent, unless the offset is so large that its rounding error would show.
  // Such a row subtracts its maximum from the scores first.
  template <int kKeys>
  static FAE_DEVICE void subtract_if_huge(Fragment<kKeys>& scores, RowPair tile_max,
                                          RowPair& offset) {
    auto const is_huge = [&](int half) { return !(fabsf(offset[half]) < kMaxOffset); };
    if (!__any_sync(kWholeWarp, is_huge(0) || is_huge(1))) return;
    RowPair shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift[half] = is_huge(half) ? fmaxf(tile_max[half], -FLT_MAX) : 0.f;
      if (is_huge(half)) offset[half] = -kTopLog2;
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[half_of(i)];
  }

  RowPair row_max_ = {-FLT_MAX, -FLT_MAX};  // finite, so that a masked tile gets the weight 0
  RowPair row_sum_ = {0.f, 0.f};            // over this lane's columns
  RowPair gain_ = {kMaxGain, kMaxGain};
  Fragment<kCols> out_;
};

}  // namespace fae::sm90
