// 2^x on the FMA units. A Blackwell SM has twice Hopper's tensor cores and no more units for exp2,
// so a share of the scores goes this way instead.
#pragma once

#include "kernels/sm100/tcgen05.cuh"

namespace fae::sm100 {

FAE_DEVICE float2 both(float x) { return {x, x}; }

// For x < 128. The relative error is below 9e-5 from -126 up, and whole numbers are exact. Anything
// lower gives 0, as a masked score must, and NaN stays NaN.
FAE_DEVICE float2 polynomial_exp2(float2 x) {
  // 2^f = 1 + f * (k1 + f * (k2 + f * k3)) on [0, 1), from scripts/fit_exp2.py.
  constexpr float kCoefficients[] = {0.695116758f, 0.227644995f, 0.0770670399f};
  // In a sum with this, the last bit counts ones, and the low 8 bits are a float's exponent field.
  constexpr float kRounder = 0x1.8p23f + 127;

  asm("max.NaN.f32 %0, %0, 0fC2FE0000;" : "+f"(x.x));  // -127, whose exponent field is that of 0
  asm("max.NaN.f32 %0, %0, 0fC2FE0000;" : "+f"(x.y));
  float2 const rounded = hw::add_rounding_down(x, both(kRounder));
  float2 const minus_whole = hw::multiply_add(rounded, both(-1.f), both(kRounder));
  float2 const fraction = hw::add(x, minus_whole);
  float2 power = hw::multiply_add(both(kCoefficients[2]), fraction, both(kCoefficients[1]));
  power = hw::multiply_add(power, fraction, both(kCoefficients[0]));
  power = hw::multiply_add(power, fraction, both(1.f));
  // Adding to the exponent's bits would save this product, but would turn NaN into a number.
  return hw::multiply(power, {__uint_as_float(__float_as_uint(rounded.x) << 23),
                              __uint_as_float(__float_as_uint(rounded.y) << 23)});
}

}  // namespace fae::sm100
