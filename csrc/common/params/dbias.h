// The gradient of attn_bias, which a kernel of its own computes (kernels/*/dbias/kernel.cuh).
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// A tile of scores, or of dbias. Its rows and columns count tiles.
struct TileIndex {
  int batch, head, q_tile, kv_tile;
};

// A tile of dbias is a sum of terms: the tiles of dS along the axes over which the bias is
// broadcast. A work tile is all terms of some consecutive tiles, or else one split of one tile's
// terms. A CTA takes one work tile, or in a persistent kernel several.
struct DbiasSchedule {
  int tiles;
  int terms;  // of each tile
  int tiles_per_cta;
  int splits;
  int terms_per_split;
  FastDivmod tile_terms;  // divides by `terms`
  // How many tiles and terms lie along each axis. On every axis, one of the two counts is 1.
  FastDivmod tile_heads, tile_rows, tile_cols;
  FastDivmod term_batch, term_heads, term_cols;
  FastDivmod group;   // query heads per KV head
  int resident_ctas;  // how many the GPU runs at once

  FAE_PORTABLE int work_tiles_per_split() const { return ceil_div(tiles, tiles_per_cta); }

  // Keys are innermost and heads outside, so CTAs that run together share their inputs in L2.
  FAE_PORTABLE TileIndex tile(int index) const {
    int const kv_tile = take_digit(index, tile_cols);
    int const q_tile = take_digit(index, tile_rows);
    int const head = take_digit(index, tile_heads);
    return {index, head, q_tile, kv_tile};
  }

  // Heads and batch entries are innermost, since their terms have the same tile of the bias.
  FAE_PORTABLE TileIndex term(TileIndex tile, int index) const {
    int const head = take_digit(index, term_heads);
    int const batch = take_digit(index, term_batch);
    int const kv_tile = take_digit(index, term_cols);
    return {tile.batch + batch, tile.head + head, tile.q_tile + index, tile.kv_tile + kv_tile};
  }

 private:
  static FAE_PORTABLE int take_digit(int& number, FastDivmod base) {
    int const all = number;
    number = base.quotient(all);
    return all - number * base.value;
  }
};

// Where the dbias kernel stores its sums: in dbias itself, or with splits in the workspace. Those
// partials are float32 (split, batch, head, query, key), contiguous but for the padding of rows.
struct DbiasTarget {
  static constexpr int kPartialRowMultiple = 4;

  StridedView<char, 4> bytes;
  int64_t split_bytes;
  bool is_fp32;
  bool is_aligned;  // rows are contiguous, and start at multiples of 16 bytes
};

struct BiasGradient {
  StridedView<char, 4> bytes;  // as Bias::bytes, and in the bias's dtype
  int sizes[4];                // an axis of size 1 is summed over; all 0 for no gradient
  DbiasSchedule schedule;
  DbiasTarget target;

  FAE_PORTABLE bool sums_queries() const { return sizes[2] == 1; }
  FAE_PORTABLE bool sums_keys() const { return sizes[3] == 1; }
};

}  // namespace fae
