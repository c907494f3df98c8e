// Conversions to and from FP8 in the e4m3 format (4 exponent bits, 3 mantissa bits). Every e4m3
// value is exact in both fp16 and bf16.
#pragma once

#include <cuda_fp8.h>

#include "common/util/fragment.cuh"

namespace fae {

// Converts the four bytes of a word to two pairs of 16-bit values.
template <DType kDType>
FAE_DEVICE uint2 widen_e4m3(uint32_t bytes) {
  auto const widen = [](uint16_t pair) {
#if __CUDA_ARCH__ >= 890
    __half2 const values = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
#else
    // This GPU has no conversion instruction. With its fields moved into fp16's places, a byte
    // reads as its value / 256. Only NaN carries when 1 is added to its magnitude, and that carry
    // completes the exponent of fp16's NaN.
    uint32_t const spread = __byte_perm(pair, 0, 0x1404);
    uint32_t const magnitude = spread >> 1 & 0x3f803f80;
    uint32_t const bits = spread & 0x80008000 | magnitude | (magnitude + 0x00800080) & 0x40004000;
    __half2 const values = __hmul2(reinterpret_cast<__half2 const&>(bits), __float2half2_rn(256.f));
#endif
    if constexpr (kDType == DType::fp16) return reinterpret_cast<uint32_t const&>(values);
    return pack_pair<kDType>(__low2float(values), __high2float(values));
  };
  uint16_t low, high;  // unpacked by mov, the halves cost no shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
  return {widen(low), widen(high)};
}

// Rounds to nearest, and saturates at 448. NaN stays NaN.
FAE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t(__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)) << 16;
}

}  // namespace fae
