// Softmax whose P is rounded to e4m3, over a warp's 16 query rows.
//
// e4m3 spans only 18 powers of two, too few for one reference to serve a whole row. So each tile of
// keys has a softmax of its own, in which every row's largest P is 256. Nothing saturates, that
// value is exact, and a faint tile keeps all its bits. The tiles are then joined in fp32.
//
// A row's true sums are those kept here times exp2(reference), and O's are also divided by `gain`.
// Both only guard fp32's range, so they move only when a tile is far above them.
#pragma once

#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/row_max.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// A factor `c` that is not positive would upset the maximum, so it moves into the scores. Returns
// whether it did. No score may be masked yet.
template <int kKeys>
FAE_DEVICE bool make_positive(float& c, Fragment<kKeys>& scores) {
  if (__builtin_expect(__all_sync(kWholeWarp, c > 0.f), true)) return false;
  scores.scale_rows({c, c});
  c = 1.f;
  return true;
}

// How a tile's scores become P = exp2(score * c - offset), and how that joins the row's sums.
struct TileScale {
  float c;
  RowPair offset;
  RowPair rise;         // of the tile's level over the reference: P weighs exp2(rise)
  RowPair value_scale;  // V's descale times the gain
};

template <int kCols>
class TileSoftmax {
 public:
  FAE_DEVICE TileSoftmax() { out_.clear(); }

  // `c` takes the scores to powers of two; unless it is positive, none may be masked. All that is
  // rare hides behind one branch, since each costs as much as a dozen instructions.
  template <int kKeys>
  FAE_DEVICE TileScale admit(Fragment<kKeys>& scores, float c, float v_descale) {
    RowPair highest = max_unless_negative(scores);
    TileScale scale = scale_of(c, levels_of(highest, c), {v_descale, v_descale});
    if (__builtin_expect(__all_sync(kWholeWarp, is_ordinary(highest, scale)), true)) return scale;

    if (make_positive(c, scores)) highest = max_unless_negative(scores);
    correct_negative_rows(scores, highest);
    RowPair const level = levels_of(highest, c);
    // Whatever the descale of a tile that a row does not see, it must change none of its bits.
    RowPair const descale = {level[0] == -kInfinity ? 0.f : v_descale,
                             level[1] == -kInfinity ? 0.f : v_descale};
    make_room(level, descale);
    scale = scale_of(c, level, descale);
    subtract_if_huge(scores, highest, scale.offset);
    return scale;
  }

  // Turns the scores into P. Returns the weights with which its PV must be added.
  template <int kKeys>
  FAE_DEVICE RowPair exponentiate(Fragment<kKeys>& scores, TileScale const& scale) {
    RowPair sums, weights;
    fae::exponentiate<0, kKeys / 2>(scores, scale.c, scale.offset, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const weight = exp2f(scale.rise[half]);
      sum_[half] = fmaf(sums[half], weight, sum_[half]);
      weights[half] = weight * scale.value_scale[half];
      // Or the compiler puts this off until after PV, and P stays in its registers.
      asm volatile("" : "+f"(sum_[half]), "+f"(weights[half]));
    }
    return weights;
  }

  // Or ptxas may put off the row sums until PV runs, and spill P for them.
  FAE_DEVICE void sum_now() const { compute_now(__float_as_uint(sum_[0] + sum_[1])); }

  template <int kWidth>
  FAE_DEVICE void add(Fragment<kWidth> const& pv, RowPair weights, int first_col) {
#pragma unroll
    for (int i = 0; i < pv.kSize; ++i) {
      float& sum = out_[first_col / 2 + i];
      sum = fmaf(pv[i], weights[half_of(i)], sum);
    }
  }

  // The factors that turn `out` into the output. The lse is too coarse to store; see
  // plan/forward.cpp. `sinks()` gives each row's sink, as seen from the scores that were summed.
  template <class Sinks>
  FAE_DEVICE RowPair finish(bool has_sinks, Sinks sinks) const {
    RowPair const sums = {quad_sum(sum_[0]), quad_sum(sum_[1])};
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

  FAE_DEVICE Fragment<kCols> const& out() const { return out_; }

 private:
  static constexpr float kTopLog2 = 8.f;
  static constexpr int kHeadroomLog2 = 16;
  static constexpr float kMostGain = 0x1p100f;

  // The true weight of a key is P * exp2(level). A row that is all masked has the level -inf.
  static FAE_DEVICE RowPair levels_of(RowPair highest, float c) {
    return {fmaf(highest[0], c, -kTopLog2), fmaf(highest[1], c, -kTopLog2)};
  }

  FAE_DEVICE TileScale scale_of(float c, RowPair level, RowPair descale) const {
    return {c,
            level,
            {level[0] - row_max_[0], level[1] - row_max_[1]},
            {descale[0] * gain_[0], descale[1] * gain_[1]}};
  }

  static FAE_DEVICE bool moves_reference(TileScale const& scale, int half) {
    return scale.rise[half] > kHeadroomLog2;
  }
  static FAE_DEVICE bool moves_gain(TileScale const& scale, int half) {
    return fabsf(scale.value_scale[half]) > (1 << kHeadroomLog2);
  }
  static FAE_DEVICE bool moves_any(TileScale const& scale) {
    return moves_reference(scale, 0) | moves_reference(scale, 1) | moves_gain(scale, 0) |
           moves_gain(scale, 1);
  }

  static FAE_DEVICE bool is_ordinary(RowPair highest, TileScale const& scale) {
    // As unsigned integers, negative floats and NaN lie above all others.
    auto const bits = [](float x) { return __float_as_uint(x); };
    float const worst = __uint_as_float(::max(bits(highest[0]), bits(highest[1])));
    return (scale.c > 0.f) & (bits(worst * scale.c) < bits(kMaxOffset)) & !moves_any(scale);
  }

  FAE_DEVICE void make_room(RowPair level, RowPair descale) {
    TileScale const scale = scale_of(1.f, level, descale);
    if (!__any_sync(kWholeWarp, moves_any(scale))) return;
    bool const is_empty = __all_sync(kWholeWarp, sum_[0] == 0.f && sum_[1] == 0.f);
    RowPair factor = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (moves_reference(scale, half)) {
        factor[half] = exp2f(-scale.rise[half]);
        row_max_[half] = level[half];
        sum_[half] *= factor[half];
      }
      if (moves_gain(scale, half)) {
        float const gain = 1.f / fminf(fabsf(descale[half]), kMostGain);
        factor[half] *= gain / gain_[half];
        gain_[half] = gain;
      }
    }
    if (!is_empty) out_.scale_rows(factor);
  }

  // One FMA gives each exponent, unless its offset is so large that its rounding would show. Such a
  // row subtracts its maximum first.
  template <int kKeys>
  static FAE_DEVICE void subtract_if_huge(Fragment<kKeys>& scores, RowPair highest,
                                          RowPair& offset) {
    auto const is_huge = [&](int half) { return !(fabsf(offset[half]) < kMaxOffset); };
    if (!__any_sync(kWholeWarp, is_huge(0) || is_huge(1))) return;
    RowPair shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift[half] = is_huge(half) ? fmaxf(highest[half], -FLT_MAX) : 0.f;
      if (is_huge(half)) offset[half] = -kTopLog2;
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[half_of(i)];
  }

  RowPair row_max_ = {-FLT_MAX, -FLT_MAX};  // finite, so that a masked tile gets the weight 0
  RowPair sum_ = {0.f, 0.f};                // this lane's share
  RowPair gain_ = {kMostGain, kMostGain};
  Fragment<kCols> out_;
};

}  // namespace fae::sm90
