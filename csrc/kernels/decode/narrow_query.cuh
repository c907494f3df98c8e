// bf16 queries for the fp16 MMAs with which decode reads an e4m3 cache.
#pragma once

#include "common/util/fragment.cuh"

namespace fae::decode {

// Converts a row of Q from bf16 to fp16, scaled by a power of two to the top of fp16's range, and
// returns the descale. Only channels below 2^-31 of the largest lose any bits.
template <int kCols>
FAE_DEVICE float narrow_query(PackedFragment<kCols>& q, int half) {
  float largest = 0.f;
#pragma unroll
  for (int i = half; i < q.kSize; i += 2) {
    float2 const pair = unpack_pair<DType::bf16>(q.v[i]);
    largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  int const exponent = max((__float_as_int(quad_max(largest)) >> 23) - 127 - 14, -126);
  float const scale = __int_as_float((127 - exponent) << 23);
#pragma unroll
  for (int i = half; i < q.kSize; i += 2) {
    float2 const pair = unpack_pair<DType::bf16>(q.v[i]);
    q.v[i] = pack_pair<DType::fp16>(pair.x * scale, pair.y * scale);
  }
  return __int_as_float((127 + exponent) << 23);
}

}  // namespace fae::decode
