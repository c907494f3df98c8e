// Lane indices, reductions over a quad (the four lanes that share a row of a Fragment), a
// search by a warp, and a prefix sum over a CTA.
#pragma once

#include "common/util/math.h"

namespace fae {

inline constexpr unsigned kWholeWarp = 0xffffffff;

FAE_DEVICE int lane_index() { return threadIdx.x % 32; }

FAE_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FAE_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// As last_at_most, for key(0) <= value, but called by a whole warp. Its lanes probe 32 places at
// once, so the search waits for far fewer loads.
template <class Key>
FAE_DEVICE int last_at_most_by_warp(int count, int value, Key key) {
  int first = 0;
  while (count > 1) {
    int const step = ceil_div(count, 32);
    bool const is_at_most =
        lane_index() * step < count && key(first + lane_index() * step) <= value;
    int const passed = step * (count_ones(__ballot_sync(kWholeWarp, is_at_most)) - 1);
    first += passed;
    count = min(step, count - passed);
  }
  return first;
}

// Called by the whole CTA. Returns the sum of `value` over the threads before this one, and adds
// the sum over all threads to `total`.
template <int kThreads, class T>
__device__ T cta_exclusive_sum(T value, T& total) {
  __shared__ T warp_sums[kThreads / 32];
  T inclusive = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    T const earlier = __shfl_up_sync(kWholeWarp, inclusive, distance);
    if (lane_index() >= distance) inclusive += earlier;
  }
  __syncthreads();
  if (lane_index() == 31) warp_sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  T before = inclusive - value;
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) before += warp_sums[warp];
    total += warp_sums[warp];
  }
  return before;
}

}  // namespace fae
