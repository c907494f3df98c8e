// Columns of one row of tensor memory, as floats in the registers of the row's thread.
#pragma once

#include "kernels/sm100/exp2.cuh"

namespace fae::sm100 {

inline constexpr int kRunCols = 32;  // what a thread loads from tensor memory at once

template <int kCols>
struct FloatRow {
  static constexpr int kRuns = kCols / kRunCols;

  hw::Cells<kRunCols> runs[kRuns];

  FAE_DEVICE void load(uint32_t address) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) hw::start_load(address + run * kRunCols, runs[run]);
    hw::wait_loads(runs);
  }

  FAE_DEVICE float operator[](int col) const {
    return __uint_as_float(runs[col / kRunCols].v[col % kRunCols]);
  }
  FAE_DEVICE float2 pair(int col) const { return {(*this)[col], (*this)[col + 1]}; }

  FAE_DEVICE void set(int col, float value) {
    runs[col / kRunCols].v[col % kRunCols] = __float_as_uint(value);
  }
  FAE_DEVICE void set_pair(int col, float2 values) {
    set(col, values.x);
    set(col + 1, values.y);
  }

  FAE_DEVICE void scale(float factor) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) set_pair(col, hw::multiply(pair(col), both(factor)));
  }

  FAE_DEVICE void scale_and_add(float factor, float term) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) {
      set_pair(col, hw::multiply_add(pair(col), both(factor), both(term)));
    }
  }

  FAE_DEVICE void add(float term) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) set_pair(col, hw::add(pair(col), both(term)));
  }

  // NaN is passed over.
  FAE_DEVICE float maximum() const {
    float chains[4] = {(*this)[0], (*this)[1], (*this)[2], (*this)[3]};
#pragma unroll
    for (int col = 4; col < kCols; ++col) chains[col % 4] = fmaxf(chains[col % 4], (*this)[col]);
    return fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
  }

  // By selection, never by arithmetic, so that a NaN is replaced too. Testing a word's bits
  // compiles to R2P, which costs far less than comparing each column.
  FAE_DEVICE void fill_outside(Range kept, float filler) {
    auto const bits_before = [](int col) { return __funnelshift_lc(~0u, 0, max(col, 0)); };
#pragma unroll
    for (int first = 0; first < kCols; first += 32) {
      uint32_t const bits = bits_before(kept.end - first) & ~bits_before(kept.begin - first);
#pragma unroll
      for (int i = 0; i < 32; ++i) set(first + i, bits & 1u << i ? (*this)[first + i] : filler);
    }
  }
};

}  // namespace fae::sm100
