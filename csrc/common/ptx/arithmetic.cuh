// Arithmetic instructions that C++ has no name for.
#pragma once

#include "common/util/math.h"

namespace fae {

// One instruction on the MUFU, the unit that also computes exp2.
FAE_DEVICE float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf, this returns NaN if either argument is NaN.
FAE_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace fae
