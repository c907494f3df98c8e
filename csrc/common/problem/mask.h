// Which keys a query sees. Tile ranges and the test of single scores come from the same bounds.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// Causal is {kUnbounded, 0, 0}.
struct Window {
  static constexpr int kUnbounded = 1 << 30;

  int left;
  int right;
  int chunk;  // 0: none

  FAE_PORTABLE bool hides_keys() const {
    return left != kUnbounded || right != kUnbounded || chunk > 0;
  }
};

// The tiles that a block of rows meets.
struct TileRanges {
  Range visible;     // hold a score that counts
  Range full_tiles;  // hold no other, and so need no mask

  FAE_PORTABLE bool needs_mask(int tile) const { return !full_tiles.contains(tile); }
};

class Mask {
 public:
  FAE_PORTABLE Mask(Window window, Sequence const& sequence)
      : window_(window), q_len_(sequence.q.len), k_len_(sequence.k.len) {}

  FAE_PORTABLE int key_count() const { return k_len_; }

  // Alignment is bottom-right: the last query sits at the last key.
  FAE_PORTABLE int position(int query) const { return query + (k_len_ - q_len_); }

  // Whether most queries have left the first keys behind.
  FAE_PORTABLE bool slides() const { return window_.left < k_len_ / 2; }

  // Neither end of these two ranges falls as the argument grows.
  FAE_PORTABLE Range keys_of(int query) const {
    return reach(position(query), window_.left, window_.right).clamped({0, k_len_});
  }
  FAE_PORTABLE Range queries_of(int key) const {
    if (key >= k_len_) return {q_len_, q_len_};
    Range const positions = reach(key, window_.right, window_.left);
    return positions.clamped({position(0), k_len_}).shifted(-position(0));
  }

  // From the first key that any of these queries sees to the last.
  FAE_PORTABLE Range keys_of_any(int first_query, int queries) const {
    int const last_query = min(first_query + queries, q_len_) - 1;
    return {keys_of(min(first_query, last_query)).begin, keys_of(last_query).end};
  }

  // Rows past the last query are never stored, so they need no mask.
  FAE_PORTABLE TileRanges key_tiles(int first_query, int queries, int tile_keys) const {
    int const last_query = min(first_query + queries, q_len_) - 1;
    return tiles_between(keys_of(min(first_query, last_query)), keys_of(last_query), tile_keys);
  }

  // Rows past the last key would add to dq, so they do need one.
  FAE_PORTABLE TileRanges query_tiles(int first_key, int keys, int tile_queries) const {
    int const last_key = min(first_key + keys, k_len_) - 1;
    TileRanges tiles = tiles_between(queries_of(first_key), queries_of(last_key), tile_queries);
    if (first_key + keys > k_len_) tiles.full_tiles = {0, 0};
    return tiles;
  }

 private:
  // The positions within `before` and `after` of `at`, and in its chunk.
  FAE_PORTABLE Range reach(int at, int before, int after) const {
    Range const near = {at - before, at + after + 1};
    if (__builtin_expect(window_.chunk == 0, true)) return near;
    if (at < 0) return {0, 0};
    int const chunk_begin = floor_div(at, window_.chunk) * window_.chunk;
    return near.clamped({chunk_begin, chunk_begin + window_.chunk});
  }

  static FAE_PORTABLE TileRanges tiles_between(Range first_row, Range last_row, int tile) {
    return {.visible = {floor_div(first_row.begin, tile), ceil_div(last_row.end, tile)},
            .full_tiles = {ceil_div(last_row.begin, tile), floor_div(first_row.end, tile)}};
  }

  Window window_;
  int q_len_;
  int k_len_;
};

}  // namespace fae
