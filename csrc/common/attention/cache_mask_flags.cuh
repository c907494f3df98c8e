// tree_mask and key_ranges (problem/cache_mask.h) on a warp's scores, for the prefill kernels.
//
// They are read from global memory in each step that needs them. Few steps do, and the main loops
// have no registers in which to keep them.
#pragma once

#include "common/problem/cache_mask.h"
#include "common/util/fragment.cuh"

namespace fae {

// Which of a tile's kKeys keys the lane's two rows see.
template <int kKeys>
struct CacheMaskFlags {
  using Flags = FragmentFlags<kKeys>;
  static_assert(sizeof(typename Flags::Word) == sizeof(uint32_t));

  Flags visible;
  int counts[2];  // over the whole quad

  // Called by a whole warp.
  FAE_DEVICE CacheMaskFlags(CacheMask const& mask, TileCoord coord)
      : CacheMaskFlags(mask, {coord.lane_row(0), coord.lane_row(1)}, coord.col) {}

  // For rows that are not neighbouring queries.
  FAE_DEVICE CacheMaskFlags(CacheMask const& mask, int const (&queries)[2], int first_key) {
    TileCoord const coord = {0, first_key};
    int const lane_key = coord.lane_col();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible.rows[half] = Flags::within(mask.keys_of(queries[half]).shifted(-lane_key)) |
                           Flags::within(mask.range_of(queries[half]).shifted(-lane_key));
    }
    if (coord.col + kKeys > mask.tree_keys().begin) apply_tree(mask, queries, coord);
    // One pair of shuffles adds up both rows.
    int both = count_ones(visible.rows[0]) | count_ones(visible.rows[1]) << 16;
    both += __shfl_xor_sync(kWholeWarp, both, 1);
    both += __shfl_xor_sync(kWholeWarp, both, 2);
    counts[0] = both & 0xffff;
    counts[1] = both >> 16;
  }

 private:
  // Each block of 8 keys has two of a row's flags. The loop is not unrolled, to spare registers and
  // the instruction cache.
  FAE_DEVICE void apply_tree(CacheMask const& mask, int const (&queries)[2], TileCoord coord) {
    Range const keys = mask.tree_keys().shifted(-coord.col).clamped({0, kKeys});
#pragma unroll 1
    for (int block = floor_div(keys.begin, 8); 8 * block < keys.end; ++block) {
      int const lane_key = coord.lane_col() + 8 * block;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bool const hides = mask.tree_hides(queries[half_of(i)], lane_key + col_of(i));
        visible.rows[half_of(i)] &= ~(uint32_t(hides) << (2 * block + col_of(i)));
      }
    }
  }
};

// CacheMask::key_tiles, called by a whole warp, whose lanes divide the queries' ranges.
FAE_DEVICE TileRanges key_tiles_by_warp(CacheMask const& mask, int first_query, int queries,
                                        int tile_keys) {
  KeyRangeBounds bounds;
  if (mask.has_ranges()) {
    auto const mine = mask.bounds_of({first_query + lane_index(), first_query + queries}, 32);
    bounds = {__reduce_max_sync(kWholeWarp, mine.end),
              {__reduce_max_sync(kWholeWarp, mine.common.begin),
               __reduce_min_sync(kWholeWarp, mine.common.end)}};
  }
  return mask.key_tiles(first_query, queries, tile_keys, bounds);
}

// For a kernel that takes neither.
FAE_DEVICE TileRanges key_tiles_by_warp(Mask const& mask, int first_query, int queries,
                                        int tile_keys) {
  return mask.key_tiles(first_query, queries, tile_keys);
}

}  // namespace fae
