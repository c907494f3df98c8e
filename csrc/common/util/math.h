// Index arithmetic that compiles for the GPU and, so that it can be tested without one, the host.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define FAE_PORTABLE __host__ __device__ __forceinline__
#define FAE_DEVICE __device__ __forceinline__
#else
#define FAE_PORTABLE inline
#endif

namespace fae {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

// Sequence lengths stay below this, so a position plus a window or a chunk fits in an int.
inline constexpr int kMaxRows = (1 << 30) - (1 << 10);

using LongCount = unsigned long long;  // the 64-bit type that atomicAdd takes

FAE_PORTABLE constexpr int min(int a, int b) { return a < b ? a : b; }
FAE_PORTABLE constexpr int max(int a, int b) { return a > b ? a : b; }
FAE_PORTABLE constexpr int clamp(int x, int low, int high) { return min(max(x, low), high); }

// For x >= 0. Unsigned, so that a constant power of two becomes one shift.
FAE_PORTABLE constexpr int floor_div(int x, int y) { return int(unsigned(x) / unsigned(y)); }
FAE_PORTABLE constexpr int ceil_div(int x, int y) { return floor_div(x + y - 1, y); }

FAE_PORTABLE int count_ones(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

FAE_PORTABLE int count_leading_zeros(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __clz(bits);
#else
  return std::countl_zero(bits);
#endif
}

// For x >= 1.
FAE_PORTABLE int floor_log2(int x) { return 31 - count_leading_zeros(x); }
FAE_PORTABLE int ceil_log2(int x) { return 32 - count_leading_zeros(x - 1); }

// Divides numbers below 2^31 by a divisor that is known only at run time, with a multiplication and
// a shift. The GPU has no instruction for integer division.
struct FastDivmod {
  int value;
  int shift;
  uint32_t multiplier;

  static constexpr FastDivmod of(int value) {
    int shift = 31;
    while (int64_t(1) << (shift - 31) < value) ++shift;
    return {value, shift, uint32_t(((uint64_t(1) << shift) + value - 1) / value)};
  }
  FAE_PORTABLE int quotient(int x) const {
    return int(uint64_t(uint32_t(x)) * multiplier >> shift);
  }
};

// The half-open range [begin, end).
struct Range {
  int begin;
  int end;

  FAE_PORTABLE int size() const { return max(end - begin, 0); }
  FAE_PORTABLE bool empty() const { return end <= begin; }
  FAE_PORTABLE bool contains(int i) const { return begin <= i && i < end; }
  FAE_PORTABLE Range shifted(int by) const { return {begin + by, end + by}; }
  FAE_PORTABLE Range clamped(Range to) const {
    return {clamp(begin, to.begin, to.end), clamp(end, to.begin, to.end)};
  }
};

// Binary search: the last i in [0, count) with key(i) <= value, or -1. `key` must not decrease.
template <class Key>
FAE_PORTABLE int last_at_most(int count, int value, Key key) {
  int low = -1;
  int high = count - 1;
  while (low < high) {
    int const middle = high - (high - low) / 2;
    if (key(middle) <= value) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace fae
