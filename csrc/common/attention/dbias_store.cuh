// Stores of fp32 sums to dbias, or to its partials.
#pragma once

#include "common/params/dbias.h"
#include "common/ptx/workarounds.cuh"
#include "common/util/fragment.cuh"

namespace fae::dbias {

template <DType kDType>
FAE_DEVICE void store_value(char* to, float value, bool is_fp32) {
  if (is_fp32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    *reinterpret_cast<uint16_t*>(to) = uint16_t(pack_pair<kDType>(value, 0.f));
  }
}

// Transposes the 2 x 2 words of two lanes whose indices differ in `bit`: the lower lane gets both
// `first` words, and the upper one both `second` words.
template <class Word>
FAE_DEVICE void transpose_words(Word& first, Word& second, int bit) {
  bool const is_upper = lane_index() & bit;
  Word const other = __shfl_xor_sync(kWholeWarp, is_upper ? first : second, bit);
  first = is_upper ? other : first;
  second = is_upper ? second : other;
}

// The queries and keys of one batch entry and head of the target.
template <DType kDType>
class TargetMatrix {
 public:
  FAE_DEVICE TargetMatrix(BiasGradient const& dbias, TileIndex tile, int split)
      : target_(dbias.target),
        first_(&target_.bytes(tile.batch, tile.head) + split * target_.split_bytes),
        rows_(dbias.sizes[2]),
        cols_(dbias.sizes[3]) {}

  // These two leave out what lies past the ends.
  FAE_DEVICE void store(int row, int col, float value) const {
    if (row < rows_ && col < cols_) store_value<kDType>(at(row, col), value, target_.is_fp32);
  }

  template <int kCols>
  FAE_DEVICE void store(Fragment<kCols> const& values, TileCoord coord) const {
    if (!target_.is_aligned || coord.col + kCols > cols_) {
      store_singly(values, coord);
    } else if (target_.is_fp32) {
      store_chunks(values, coord);
    } else if constexpr (kCols % 32 == 0) {
      store_chunks(pack<kDType>(values), coord);
    } else {
      store_singly(values, coord);
    }
  }

 private:
  FAE_DEVICE char* at(int row, int col) const {
    return first_ + row * target_.bytes.strides[2] + col * target_.bytes.strides[3];
  }

  template <int kCols>
  FAE_DEVICE void store_singly(Fragment<kCols> const& values, TileCoord coord) const {
    int64_t const stride = target_.bytes.strides[3];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* to = at(coord.lane_row(half), coord.lane_col());
      int const cols_left = coord.lane_row(half) < rows_ ? cols_ - coord.lane_col() : 0;
#pragma unroll
      for (int i = 0; i < values.kSize; ++i) {
        if (half_of(i) != half) continue;
        if (col_of(i) < cols_left) store_value<kDType>(to, values[i], target_.is_fp32);
        to = opaque(to + (i % 2 ? 7 : 1) * stride);
      }
    }
  }

  // In these two, shuffles give each lane 16 bytes of a row, because shared memory is being filled
  // for the next tile.
  template <int kCols>
  FAE_DEVICE void store_chunks(Fragment<kCols> const& values, TileCoord coord) const {
    int const lane_chunk = lane_index() % 2 * 2 + lane_index() % 4 / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = coord.lane_row(half);
      float4* const to = opaque(reinterpret_cast<float4*>(at(row, 0)) + coord.col / 4 + lane_chunk);
      __builtin_assume(__isGlobal(to));
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
        float const* const own = values.v + col / 2 + 2 * half;
        float4 chunk = {own[0], own[1], own[4], own[5]};
        transpose_words(chunk.x, chunk.z, 1);
        transpose_words(chunk.y, chunk.w, 1);
        if (row < rows_) to[col / 4] = chunk;
      }
    }
  }

  // Streaming stores do not evict the inputs from L2.
  template <int kCols>
  FAE_DEVICE void store_chunks(PackedFragment<kCols> const& packed, TileCoord coord) const {
    static_assert(kCols % 32 == 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = coord.lane_row(half);
      uint4* const to = reinterpret_cast<uint4*>(at(row, 0)) + coord.col / 8 + lane_index() % 4;
#pragma unroll
      for (int col = 0; col < kCols; col += 32) {
        uint32_t const* const own = packed.v + col / 4 + half;
        uint4 chunk = {own[0], own[2], own[4], own[6]};
        transpose_words(chunk.x, chunk.y, 1);
        transpose_words(chunk.z, chunk.w, 1);
        transpose_words(chunk.x, chunk.z, 2);
        transpose_words(chunk.y, chunk.w, 2);
        if (row < rows_) __stcs(to + col / 8, chunk);
      }
    }
  }

  DbiasTarget const& target_;
  char* first_;
  int rows_;
  int cols_;
};

}  // namespace fae::dbias
