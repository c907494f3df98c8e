// The attention mask: which keys a query sees under causal, sliding-window and chunked attention.
//
// Every query sees one interval of keys, and neither end of the interval falls from one query to
// the next. So the first and last row of a tile of queries are enough to sort the KV tiles into
// three kinds. With the causal mask, for example:
//
//                  KV tile 0  KV tile 1  KV tile 2
//   query tile 0   masked     skipped    skipped
//   query tile 1   full       masked     skipped
//   query tile 2   full       full       masked
//
// Only masked tiles test single scores. That test and the ranges of tiles come from the same
// bounds, `keys_of` and `queries_of`, so they cannot disagree. All kernels use this class,
// and cache_mask.h adds to it for calls over a KV cache.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// A query sees the keys from `left` before its position to `right` after it, within its own chunk.
// Causal is {kUnbounded, 0, 0}.
struct Window {
  static constexpr int kUnbounded = 1 << 30;

  int left;
  int right;
  int chunk;  // 0 for no chunks

  FAE_PORTABLE bool hides_keys() const {
    return left != kUnbounded || right != kUnbounded || chunk > 0;
  }
};

// The tiles along one axis that some rows of the other axis must visit.
struct TileRanges {
  Range visible;     // tiles with at least one visible score
  Range full_tiles;  // tiles with only visible scores, which need no mask

  FAE_PORTABLE bool needs_mask(int tile) const { return !full_tiles.contains(tile); }
};

class Mask {
 public:
  FAE_PORTABLE Mask(Window window, Sequence const& sequence)
      : window_(window), q_len_(sequence.q.len), k_len_(sequence.k.len) {}

  FAE_PORTABLE int key_count() const { return k_len_; }

  // Alignment is bottom-right: the last query sits at the last key.
  FAE_PORTABLE int position(int query) const { return query + (k_len_ - q_len_); }

  // False if every query sees all keys before `end`. It is far cheaper than the ranges below.
  FAE_PORTABLE bool may_hide_before(int end) const { return window_.hides_keys() || end > k_len_; }

  // Whether the window is so short that most queries do not see the first keys.
  FAE_PORTABLE bool slides() const { return window_.left < k_len_ / 2; }

  // The keys that a query sees, and the queries that see a key. Both ends of both ranges are
  // monotone in the argument.
  FAE_PORTABLE Range keys_of(int query) const {
    return reach(position(query), window_.left, window_.right).clamped({0, k_len_});
  }
  FAE_PORTABLE Range queries_of(int key) const {
    if (key >= k_len_) return {q_len_, q_len_};
    Range const positions = reach(key, window_.right, window_.left);
    return positions.clamped({position(0), k_len_}).shifted(-position(0));
  }

  // From the first key that any of these queries sees to the last.
  FAE_PORTABLE Range visible_keys(int first_query, int queries) const {
    int const last_query = min(first_query + queries, q_len_) - 1;
    return {keys_of(min(first_query, last_query)).begin, keys_of(last_query).end};
  }

  // For the forward pass. Rows past the last query are never stored, so they need no mask.
  FAE_PORTABLE TileRanges key_tiles(int first_query, int queries, int tile_keys) const {
    int const last_query = min(first_query + queries, q_len_) - 1;
    return tiles_between(keys_of(min(first_query, last_query)), keys_of(last_query), tile_keys);
  }

  // For the backward pass. Rows past the last key would add to dq, so they do need the mask.
  FAE_PORTABLE TileRanges query_tiles(int first_key, int keys, int tile_queries) const {
    int const last_key = min(first_key + keys, k_len_) - 1;
    TileRanges tiles = tiles_between(queries_of(first_key), queries_of(last_key), tile_queries);
    if (first_key + keys > k_len_) tiles.full_tiles = {0, 0};
    return tiles;
  }

  // The same for rows of which the first and the last see these ranges.
  static FAE_PORTABLE TileRanges tiles_between(Range first_row, Range last_row, int tile) {
    return {.visible = {floor_div(first_row.begin, tile), ceil_div(last_row.end, tile)},
            .full_tiles = {ceil_div(last_row.begin, tile), floor_div(first_row.end, tile)}};
  }

 protected:
  // The positions within `before` and `after` of `at`, and in its chunk.
  FAE_PORTABLE Range reach(int at, int before, int after) const {
    Range const near = {at - before, at + after + 1};
    if (__builtin_expect(window_.chunk == 0, true)) return near;
    if (at < 0) return {0, 0};
    int const chunk_begin = floor_div(at, window_.chunk) * window_.chunk;
    return near.clamped({chunk_begin, chunk_begin + window_.chunk});
  }

  Window window_;
  int q_len_;
  int k_len_;
};

}  // namespace fae
