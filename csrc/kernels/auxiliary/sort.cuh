// A counting sort by one CTA, which puts the longest work first.
#pragma once

#include "common/util/warp.cuh"

namespace fae {

// Calls `place(nth, place)` for each of `count` things. `length_of(nth)` is from 1 to 2^30.
//
// A bucket is an eighth of an octave: the exponent and three mantissa bits of the length as a
// float. Within a bucket, things keep their order except among kThreads neighbours, so work that
// shares its keys stays together. The order changes no result.
template <int kThreads, class LengthOf, class Place>
__device__ void sort_longest_first(int count, LengthOf length_of, Place place) {
  static_assert(kThreads >= 8 * 31, "each bucket needs a thread");
  __shared__ int offsets[kThreads];
  auto const offset_of = [&](int nth) {
    int const bucket = (__float_as_int(float(length_of(nth))) - __float_as_int(1.f)) >> 20;
    return &offsets[kThreads - 1 - bucket];
  };
  offsets[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (int nth = threadIdx.x; nth < count; nth += kThreads) atomicAdd(offset_of(nth), 1);
  __syncthreads();
  int total = 0;
  offsets[threadIdx.x] = cta_exclusive_sum<kThreads>(offsets[threadIdx.x], total);
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < count; first += kThreads) {
    int const nth = first + threadIdx.x;
    if (nth < count) place(nth, atomicAdd(offset_of(nth), 1));
    __syncthreads();
  }
}

}  // namespace fae
