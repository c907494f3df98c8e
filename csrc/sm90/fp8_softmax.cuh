// Softmax whose P is rounded to e4m3, over a warp's 16 query rows.
//
// e4m3 spans only 18 powers of two, too few for one reference to serve a whole row. So each tile of
// keys has a softmax of its own, in which every row's largest P is 256. Nothing saturates, that
// value is exact, and a faint tile keeps all its bits. The tiles are then joined in fp32.
#pragma once

#include "common/softmax.cuh"

namespace fae::sm90 {

// The true weight of a key is P * exp2(level).
class TileSoftmax {
 public:
  // `c` takes the scores to powers of two, and must be positive.
  template <int kKeys>
  FAE_DEVICE void start(Fragment<kKeys>& scores, float c) {
    RowPair const highest = row_max(scores);
    c_ = c;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset_[half] = level_[half] = fmaf(highest[half], c, -kTopLog2);
    }
    // One FMA gives each exponent, unless its offset is so large that its rounding would show.
    // Such a row subtracts its maximum first. A row that is all masked has the level -inf.
    auto const is_huge = [&](int half) { return !(fabsf(level_[half]) < kMaxE4m3Offset); };
    if (__builtin_expect(__any_sync(kWholeWarp, is_huge(0) || is_huge(1)), false)) {
      RowPair shift;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shift[half] = is_huge(half) ? fmaxf(highest[half], -FLT_MAX) : 0.f;
        if (is_huge(half)) offset_[half] = -kTopLog2;
      }
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[half_of(i)];
    }
  }

  // Turns values kBegin to kEnd of the fragment into P. They go in order.
  template <int kBegin, int kEnd, int kKeys>
  FAE_DEVICE void exponentiate(Fragment<kKeys>& scores) {
    fae::exponentiate<kBegin, kEnd>(scores, c_, offset_, sum_);
  }

  FAE_DEVICE RowPair level() const { return level_; }
  FAE_DEVICE RowPair sum() const { return sum_; }  // this lane's share, before rounding

 private:
  static constexpr float kTopLog2 = 8.f;

  // Hopper can take the maximum of three integers at once, but of only two floats. Read as signed
  // integers, floats keep their order unless both are negative; as unsigned ones, those reverse it.
  template <int kKeys>
  static FAE_DEVICE RowPair row_max(Fragment<kKeys> const& scores) {
    RowPair highest = reduce_rows(scores, [](int a, int b, int c) { return max(max(a, b), c); });
    if (__any_sync(kWholeWarp, signbit(highest[0]) || signbit(highest[1]))) {
      RowPair const if_negative =
          reduce_rows(scores, [](unsigned a, unsigned b, unsigned c) { return min(min(a, b), c); });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (signbit(highest[half])) highest[half] = if_negative[half];
      }
    }
    return {quad_max(highest[0]), quad_max(highest[1])};
  }

  // Over the bits of this lane's values.
  template <int kKeys, class Best>
  static FAE_DEVICE RowPair reduce_rows(Fragment<kKeys> const& scores, Best best_of) {
    auto const bits = [&](int i) { return __float_as_int(scores[i]); };
    int best[2] = {bits(0), bits(2)};
#pragma unroll
    for (int i = 0; i < scores.kSize; i += 2) {
      best[half_of(i)] = best_of(best[half_of(i)], bits(i), bits(i + 1));
    }
    return {__int_as_float(best[0]), __int_as_float(best[1])};
  }

  float c_;
  RowPair offset_;
  RowPair level_;
  RowPair sum_;
};

// The sum of the tiles so far. A row's true sums are these times exp2(reference), and O's are also
// divided by `gain`. Both only guard fp32's range, so they move only when a tile is far above them.
template <int kCols>
class JoinedTiles {
 public:
  FAE_DEVICE JoinedTiles() { out_.clear(); }

  // Returns the weights with which the tile's PV must be added.
  FAE_DEVICE RowPair admit(TileSoftmax const& tile, float v_descale) {
    RowPair const level = tile.level();
    // Whatever the descale of a tile that a row does not see, it must change none of its bits.
    RowPair const descale = {level[0] == -kInfinity ? 0.f : v_descale,
                             level[1] == -kInfinity ? 0.f : v_descale};
    auto const moves = [&](int half) {
      return moves_reference(level, half) | moves_gain(descale, half);
    };
    if (__any_sync(kWholeWarp, moves(0) | moves(1))) make_room(level, descale);
    RowPair weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const weight = exp2f(level[half] - reference_[half]);
      sum_[half] = fmaf(tile.sum()[half], weight, sum_[half]);
      weights[half] = weight * (descale[half] * gain_[half]);
    }
    return weights;
  }

  template <int kWidth>
  FAE_DEVICE void add(Fragment<kWidth> const& pv, RowPair weights, int first_col) {
#pragma unroll
    for (int i = 0; i < pv.kSize; ++i) {
      float& sum = out_[first_col / 2 + i];
      sum = fmaf(pv[i], weights[half_of(i)], sum);
    }
  }

  // Stores the rows' LSE, and returns the factors that turn `out` into the output.
  FAE_DEVICE RowPair finish(ForwardParams const& params, Work const& work, int first_row) const {
    float const sink = params.sinks ? params.sinks(work.head) : -kInfinity;
    RowPair factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Weight const weight = {reference_[half], quad_sum(sum_[half])};
      float lse = weight.lse(kLn2);
      factor[half] = weight.sum == 0.f ? 0.f : 1.f / weight.sum / gain_[half];
      add_sink(sink, lse, factor[half]);
      store_lse(params, work, first_row, half, lse);
    }
    return factor;
  }

  FAE_DEVICE Fragment<kCols> const& out() const { return out_; }

 private:
  static constexpr int kHeadroomLog2 = 16;
  static constexpr float kMostGain = 0x1p100f;

  FAE_DEVICE bool moves_reference(RowPair level, int half) const {
    return level[half] - reference_[half] > kHeadroomLog2;
  }
  FAE_DEVICE bool moves_gain(RowPair descale, int half) const {
    return fabsf(descale[half] * gain_[half]) > (1 << kHeadroomLog2);
  }

  FAE_DEVICE void make_room(RowPair level, RowPair descale) {
    RowPair factor = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (moves_reference(level, half)) {
        factor[half] = exp2f(reference_[half] - level[half]);
        reference_[half] = level[half];
        sum_[half] *= factor[half];
      }
      if (moves_gain(descale, half)) {
        float const gain = 1.f / fminf(fabsf(descale[half]), kMostGain);
        factor[half] *= gain / gain_[half];
        gain_[half] = gain;
      }
    }
    out_.scale_rows(factor);
  }

  RowPair reference_ = {-FLT_MAX, -FLT_MAX};  // finite, so that a masked tile gets the weight 0
  RowPair sum_ = {0.f, 0.f};                  // this lane's share
  RowPair gain_ = {kMostGain, kMostGain};
  Fragment<kCols> out_;
};

}  // namespace fae::sm90
