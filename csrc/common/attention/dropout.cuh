// The dropout mask, from a counter-based generator. The mask is a pure function of the random
// state, the sequence, the head and the position, so every kernel and pass finds the same one and
// nothing is stored. flashattn_ext/_backends/tiled/dropout.py computes it in Python.
#pragma once

#include "common/attention/score_layout.cuh"
#include "common/problem/score.h"
#include "common/util/fragment.cuh"

namespace fae {

class Dropout {
 public:
  FAE_DEVICE Dropout(DropoutParams const& params, int batch, int head) : params_(params) {
    if (!active()) return;
    uint64_t const seed = params.rng_state(0);
    uint64_t const stream = params.rng_state(1);
    uint2 const random =
        philox({batch ^ uint32_t(stream), head ^ uint32_t(stream >> 32)}, uint32_t(seed));
    head_key_ = random.x;
    salt_ = {uint32_t(seed >> 32), random.y};
  }

  FAE_DEVICE bool active() const { return params_.threshold != 0; }

  // Flags the entries that dropout keeps. One Philox call gives 64 bits, which serve queries {i, i
  // + 8} against keys {j, j + 8}. A lane holds all four of those in S and in its transpose alike,
  // so neither pass wastes a bit.
  template <int kCols, RowsAre kRowsAre>
  FAE_DEVICE FragmentFlags<kCols> kept(TileCoord coord) const {
    constexpr bool kTransposed = kRowsAre == RowsAre::keys;
    uint32_t const row = coord.lane_row(0);
    uint32_t const threshold = params_.threshold << 16;
    FragmentFlags<kCols> flags = {};
#pragma unroll
    for (int quartet = 0; quartet < kCols / 8; ++quartet) {
      int const first = quartet / 2 * 8 + quartet % 2;
      uint32_t const col = coord.lane_col() + col_of(first);
      uint2 const random = philox(
          {(kTransposed ? col : row) + salt_.x, (kTransposed ? row : col) + salt_.y}, head_key_);
#pragma unroll
      for (int later_row = 0; later_row < 2; ++later_row) {
#pragma unroll
        for (int later_col = 0; later_col < 2; ++later_col) {
          uint32_t const word = (kTransposed ? later_col : later_row) ? random.y : random.x;
          uint32_t const sample = (kTransposed ? later_row : later_col) ? word : word << 16;
          if (sample >= threshold) flags.rows[later_row] |= flags.bit_of(first + 4 * later_col);
        }
      }
    }
    return flags;
  }

 private:
  // Philox 2x32 (Salmon et al., 2011), 7 rounds.
  static FAE_DEVICE uint2 philox(uint2 counter, uint32_t key) {
#pragma unroll
    for (int round = 0; round < 7; ++round) {
      uint64_t const product = uint64_t(0xD256D193u) * counter.x;
      counter = {uint32_t(product >> 32) ^ key ^ counter.y, uint32_t(product)};
      key += 0x9E3779B9u;
    }
    return counter;
  }

  DropoutParams const& params_;
  uint32_t head_key_ = 0;
  uint2 salt_ = {};
};

}  // namespace fae
