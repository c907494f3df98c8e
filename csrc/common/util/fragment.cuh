// A warp's 16 rows of a matrix, in the accumulator layout that mma.sync and wgmma share.
//
// Lane 4g + t holds rows g and g + 8, which the code calls half 0 and half 1. In each block of 8
// columns it holds columns 2t and 2t + 1. So a row is spread over a quad (four neighbouring lanes),
// and a row max or row sum takes two shuffles. The values of lane 4g + t, by index:
//
//   column      2t  2t+1     8+2t  8+2t+1     ...
//   row g        0     1        4       5
//   row g + 8    2     3        6       7
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/util/dtype.h"
#include "common/util/warp.cuh"

namespace fae {

// Where a warp's fragment begins, in rows and columns of its sequence. Both are multiples of 16.
struct TileCoord {
  int row;
  int col;

  FAE_DEVICE int lane_row(int half) const { return row + lane_index() / 4 + 8 * half; }
  FAE_DEVICE int lane_col() const { return col + 2 * (lane_index() % 4); }
};

// One value for each of a lane's two rows.
struct RowPair {
  float v[2];

  FAE_DEVICE float& operator[](int half) { return v[half]; }
  FAE_DEVICE float operator[](int half) const { return v[half]; }
};

// The half and the column of value i of a Fragment. The column counts from the lane's first.
FAE_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
FAE_DEVICE constexpr int col_of(int i) { return i / 4 * 8 + i % 2; }

template <int kCols>
struct Fragment {
  static constexpr int kSize = kCols / 2;
  float v[kSize];

  FAE_DEVICE float& operator[](int i) { return v[i]; }
  FAE_DEVICE float operator[](int i) const { return v[i]; }
  FAE_DEVICE void set(int i, float value) { v[i] = value; }

  FAE_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) v[i] = 0.f;
  }

  FAE_DEVICE void scale_and_add(float factor, RowPair terms) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) v[i] = fmaf(v[i], factor, terms[half_of(i)]);
  }

  FAE_DEVICE void scale(float factor) { scale_rows({factor, factor}); }

  FAE_DEVICE void scale_rows(RowPair factor) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) v[i] *= factor[half_of(i)];
  }
};

// A Fragment in 16 bits, two values to a word. Words 4k to 4k + 3 are the A operand of an MMA for
// columns 16k to 16k + 15, so P goes from the softmax to the next MMA without leaving its lane.
template <int kCols>
struct PackedFragment {
  static constexpr int kSize = kCols / 4;
  uint32_t v[kSize];
};

template <DType kDType>
FAE_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (kDType == DType::fp16) {
    __half2 const pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t const&>(pair);
  } else {
    __nv_bfloat162 const pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<uint32_t const&>(pair);
  }
}

template <DType kDType>
FAE_DEVICE float2 unpack_pair(uint32_t word) {
  if constexpr (kDType == DType::fp16) {
    return __half22float2(reinterpret_cast<__half2 const&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

template <DType kDType, int kCols>
FAE_DEVICE PackedFragment<kCols> pack(Fragment<kCols> const& values) {
  PackedFragment<kCols> packed;
#pragma unroll
  for (int i = 0; i < packed.kSize; ++i) {
    packed.v[i] = pack_pair<kDType>(values[2 * i], values[2 * i + 1]);
  }
  return packed;
}

template <DType kDType, int kCols>
FAE_DEVICE PackedFragment<kCols> pack(Fragment<kCols> values, RowPair factor) {
  values.scale_rows(factor);
  return pack<kDType>(values);
}

// One flag for each value of a Fragment, such as a mask. Testing a word's bits compiles to R2P,
// which sets several predicates at once and costs far less than comparing each column.
template <int kCols>
struct FragmentFlags {
  using Word = std::conditional_t<(kCols <= 128), uint32_t, uint64_t>;
  Word rows[2];

  static FAE_DEVICE FragmentFlags all() { return {{~Word(0), ~Word(0)}}; }
  static FAE_DEVICE constexpr Word bit_of(int i) { return Word(1) << (i / 4 * 2 + i % 2); }
  FAE_DEVICE bool operator[](int i) const { return rows[half_of(i)] & bit_of(i); }

  // The bits of the lane's values that lie less than `cols` columns after its first.
  static FAE_DEVICE Word before(int cols) {
    cols = clamp(cols, 0, kCols);
    int const count = cols / 8 * 2 + min(cols % 8, 2);
    return count >= int(8 * sizeof(Word)) ? ~Word(0) : (Word(1) << count) - 1;
  }

  // Those that lie in this range of columns, which counts from the lane's first.
  static FAE_DEVICE Word within(Range cols) { return before(cols.end) & ~before(cols.begin); }

  FAE_DEVICE FragmentFlags operator&(FragmentFlags other) const {
    return {{rows[0] & other.rows[0], rows[1] & other.rows[1]}};
  }

  // Replaces the values whose flag is clear. This selects and does no arithmetic, so that a NaN is
  // replaced too.
  FAE_DEVICE void fill_others(Fragment<kCols>& values, float filler) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < values.kSize; ++i) {
        if (half_of(i) == half) values[i] = (*this)[i] ? values[i] : filler;
      }
    }
  }

  FAE_DEVICE void zero_others(PackedFragment<kCols>& packed) const {
#pragma unroll
    for (int i = 0; i < packed.kSize; ++i) {
      if (!(*this)[2 * i]) packed.v[i] &= 0xffff0000;
      if (!(*this)[2 * i + 1]) packed.v[i] &= 0x0000ffff;
    }
  }
};

FAE_DEVICE RowPair quad_max(RowPair x) { return {quad_max(x[0]), quad_max(x[1])}; }

// Writes a fragment into consecutive 16x8 blocks of a lane-major Accumulator, or of its image in
// shared memory. A lane's four values of a block lie side by side.
template <int kCols>
FAE_DEVICE void store_blocks(Fragment<kCols> const& values, float* blocks,
                             int lane = lane_index()) {
#pragma unroll
  for (int i = 0; i < values.kSize; i += 4) {
    reinterpret_cast<float4*>(blocks)[i / 4 * 32 + lane] = {values[i], values[i + 1], values[i + 2],
                                                            values[i + 3]};
  }
}

template <int kCols>
FAE_DEVICE void load_blocks(Fragment<kCols>& values, float const* blocks, int lane) {
#pragma unroll
  for (int i = 0; i < values.kSize; i += 4) {
    float4 const four = reinterpret_cast<float4 const*>(blocks)[i / 4 * 32 + lane];
    values[i] = four.x;
    values[i + 1] = four.y;
    values[i + 2] = four.z;
    values[i + 3] = four.w;
  }
}

}  // namespace fae
