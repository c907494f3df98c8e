// Sparing L2 the write-back of sums that nothing will read again.
#pragma once

#include "common/util/fragment.cuh"

namespace fae {

inline constexpr int kLineFloats = 32;

// The cache line then holds anything.
FAE_DEVICE void discard_line(float* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// By a whole warp.
template <int kFloats>
FAE_DEVICE void discard_lines(float* first) {
  static_assert(kFloats % kLineFloats == 0 && kFloats <= 32 * kLineFloats);
  if (int const at = kLineFloats * lane_index(); at < kFloats) discard_line(first + at);
}

}  // namespace fae
