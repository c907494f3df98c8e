// Software exp2, as in FlashAttention 4: a polynomial on the FMA units. A Blackwell SM has twice
// Hopper's tensor core throughput but the same MUFU throughput, so some of the exponentials are
// taken off the MUFU.
#pragma once

#include "common/ptx/arithmetic.cuh"
#include "kernels/sm100/tcgen05.cuh"

namespace fae::sm100 {

FAE_DEVICE float2 splat(float x) { return {x, x}; }

// Computes 2^x as 2^floor(x) * 2^fraction, for x < 128. From -126 up the relative error is below
// 9e-5, and whole numbers are exact. Anything lower gives 0, as a masked score must, and NaN stays
// NaN.
FAE_DEVICE float2 polynomial_exp2(float2 x) {
  // 2^f = 1 + f * (k1 + f * (k2 + f * k3)) on [0, 1), from scripts/fit_exp2.py.
  constexpr float kCoefficients[] = {0.695116758f, 0.227644995f, 0.0770670399f};
  // In x + kRounder the last mantissa bit is worth 1, so rounding down takes the floor. The low 8
  // bits are then the exponent field of 2^floor(x).
  constexpr float kRounder = 0x1.8p23f + 127;

  x = {max_or_nan(x.x, -127.f), max_or_nan(x.y, -127.f)};  // 2^-127 has the exponent field of 0
  float2 const rounded = hw::add_rounding_down(x, splat(kRounder));
  float2 const minus_whole = hw::multiply_add(rounded, splat(-1.f), splat(kRounder));
  float2 const fraction = hw::add(x, minus_whole);
  float2 power = hw::multiply_add(splat(kCoefficients[2]), fraction, splat(kCoefficients[1]));
  power = hw::multiply_add(power, fraction, splat(kCoefficients[0]));
  power = hw::multiply_add(power, fraction, splat(1.f));
  // Adding to the exponent field of `power` would save this product, but would turn NaN into a
  // number.
  return hw::multiply(power, {__uint_as_float(__float_as_uint(rounded.x) << 23),
                              __uint_as_float(__float_as_uint(rounded.y) << 23)});
}

}  // namespace fae::sm100
