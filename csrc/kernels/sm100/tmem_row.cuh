// Part of one row of S or O, loaded from TMEM into registers. Unlike on Hopper, one thread holds a
// whole row, so a row max or a row sum needs no shuffle.
#pragma once

#include "kernels/sm100/exp2.cuh"

namespace fae::sm100 {

inline constexpr int kChunkCols = 32;  // the columns of one tcgen05.ld

template <int kCols>
struct TmemRow {
  static constexpr int kSize = kCols;
  static constexpr int kChunks = kCols / kChunkCols;

  hw::TmemCells<kChunkCols> chunks[kChunks];

  FAE_DEVICE void load(uint32_t address) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      hw::tmem_load(address + chunk * kChunkCols, chunks[chunk]);
    hw::wait_loads(chunks);
  }

  FAE_DEVICE float operator[](int col) const {
    return __uint_as_float(chunks[col / kChunkCols].v[col % kChunkCols]);
  }
  FAE_DEVICE float2 pair(int col) const { return {(*this)[col], (*this)[col + 1]}; }

  FAE_DEVICE void set(int col, float value) {
    chunks[col / kChunkCols].v[col % kChunkCols] = __float_as_uint(value);
  }
  FAE_DEVICE void set_pair(int col, float2 values) {
    set(col, values.x);
    set(col + 1, values.y);
  }

  FAE_DEVICE void scale(float factor) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) set_pair(col, hw::multiply(pair(col), splat(factor)));
  }

  FAE_DEVICE void scale_and_add(float factor, float term) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) {
      set_pair(col, hw::multiply_add(pair(col), splat(factor), splat(term)));
    }
  }

  FAE_DEVICE void add(float term) {
#pragma unroll
    for (int col = 0; col < kCols; col += 2) set_pair(col, hw::add(pair(col), splat(term)));
  }

  // Ignores NaN. The four partial maxima shorten the chain of dependent instructions.
  FAE_DEVICE float maximum() const {
    float partial_max[4] = {(*this)[0], (*this)[1], (*this)[2], (*this)[3]};
#pragma unroll
    for (int col = 4; col < kCols; ++col)
      partial_max[col % 4] = fmaxf(partial_max[col % 4], (*this)[col]);
    return fmaxf(fmaxf(partial_max[0], partial_max[1]), fmaxf(partial_max[2], partial_max[3]));
  }

  // Sets the columns outside `kept` to `filler`. This selects rather than adds, so that a NaN is
  // replaced too. Testing the bits of a word compiles to R2P, which costs far less than a
  // comparison for each column.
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
