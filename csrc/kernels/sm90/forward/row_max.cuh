// The largest score of each row of a tile, in half the instructions that fmaxf needs.
//
// Hopper can take the maximum of three integers in one instruction, but of only two floats. Read as
// signed integers, two floats keep their order unless both are negative. Read as unsigned integers,
// negative floats have the reverse order.
#pragma once

#include "common/util/fragment.cuh"

namespace fae::sm90 {

// Reduces each row's scores as integers. `better` chooses one of two.
template <int kKeys, class Better>
FAE_DEVICE RowPair best_bits(Fragment<kKeys> const& scores, Better better) {
  auto const bits = [&](int i) { return __float_as_int(scores[i]); };
  int best[2] = {bits(0), bits(2)};
#pragma unroll
  for (int i = 0; i < scores.kSize; i += 2) {
    best[half_of(i)] = better(better(best[half_of(i)], bits(i)), bits(i + 1));
  }
  auto const with_lane = [&](int x, int apart) -> int {
    return better(x, __shfl_xor_sync(kWholeWarp, x, apart));
  };
  return {__int_as_float(with_lane(with_lane(best[0], 1), 2)),
          __int_as_float(with_lane(with_lane(best[1], 1), 2))};
}

// Each row's maximum. A row whose scores are all negative gets a wrong one, which
// `correct_negative_rows` mends.
template <int kKeys>
FAE_DEVICE RowPair max_unless_negative(Fragment<kKeys> const& scores) {
  return best_bits(scores, [](int a, int b) { return ::max(a, b); });
}

template <int kKeys>
FAE_DEVICE void correct_negative_rows(Fragment<kKeys> const& scores, RowPair& tile_max) {
  if (!__any_sync(kWholeWarp, signbit(tile_max[0]) || signbit(tile_max[1]))) return;
  RowPair const if_negative = best_bits(scores, [](unsigned a, unsigned b) { return ::min(a, b); });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (signbit(tile_max[half])) tile_max[half] = if_negative[half];
  }
}

template <int kKeys>
FAE_DEVICE RowPair row_maximum(Fragment<kKeys> const& scores) {
  RowPair tile_max = max_unless_negative(scores);
  correct_negative_rows(scores, tile_max);
  return tile_max;
}

}  // namespace fae::sm90
