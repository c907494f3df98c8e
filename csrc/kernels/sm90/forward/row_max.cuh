// The largest score of each row, in half the instructions that fmaxf needs.
//
// Hopper can take the maximum of three integers at once, but of only two floats. Read as signed
// integers, floats keep their order unless both are negative; as unsigned ones, those reverse it.
#pragma once

#include "common/util/fragment.cuh"

namespace fae::sm90 {

// The best bits of each row, where `better` chooses between two integers.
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

// Each row's maximum; but some other score of a row whose scores are all negative.
template <int kKeys>
FAE_DEVICE RowPair max_unless_negative(Fragment<kKeys> const& scores) {
  return best_bits(scores, [](int a, int b) { return ::max(a, b); });
}

template <int kKeys>
FAE_DEVICE void correct_negative_rows(Fragment<kKeys> const& scores, RowPair& highest) {
  if (!__any_sync(kWholeWarp, signbit(highest[0]) || signbit(highest[1]))) return;
  RowPair const if_negative = best_bits(scores, [](unsigned a, unsigned b) { return ::min(a, b); });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (signbit(highest[half])) highest[half] = if_negative[half];
  }
}

template <int kKeys>
FAE_DEVICE RowPair row_maximum(Fragment<kKeys> const& scores) {
  RowPair highest = max_unless_negative(scores);
  correct_negative_rows(scores, highest);
  return highest;
}

}  // namespace fae::sm90
