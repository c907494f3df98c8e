// The masks of a call over a KV cache, which change the window (mask.h) query by query.
//
// key_ranges adds keys. A query's range lifts the window's right bound, such as the causal one, but
// neither its left bound nor the end of its chunk. That lets the tokens of an image see each other.
// tree_mask then takes keys away: of the queries' own keys, a query keeps those that its row marks.
// In speculative decoding these are its ancestors. With three cached keys and a causal mask:
//
//            key_ranges                      tree_mask
//   query 0  x x x x . . .                   x x x x . . .    1 0 0 0
//   query 1  x x x x x + .    [4, 6)         x x x x x . .    1 1 0 0
//   query 2  x x x x x x .    [4, 6)         x x x x - x .    1 0 1 0
//   query 3  x x x x x x x                   x x x x - x x    1 0 1 1
//
// The windows of a sequence's queries together reach its last key. So a range adds no key that the
// sequence would not read anyway, and the schedule of decode need not know about it.
#pragma once

#include "common/problem/mask.h"

namespace fae {

struct CacheMaskParams {
  StridedView<int const> key_ranges;  // (batch, start + query, begin or end)
  StridedView<uint8_t const> tree;    // (batch, query, query's key)
  int tree_queries;                   // a sequence with more has no tree; 0 without tree_mask

  FAE_PORTABLE explicit operator bool() const { return bool(key_ranges) | (tree_queries > 0); }
};

// What the key ranges of some queries come to. The default stands for queries without ranges.
struct KeyRangeBounds {
  int end = 0;        // of the range that ends last
  Range common = {};  // the keys that lie in every range
};

class CacheMask : public Mask {
 public:
  FAE_PORTABLE CacheMask(CacheMaskParams const& params, Window window, Sequence const& sequence)
      : Mask(window, sequence), params_(params), batch_(sequence.batch), start_(sequence.q.start) {}

  // If not, this is the Mask of the window alone.
  FAE_PORTABLE bool is_given() const { return bool(params_); }
  FAE_PORTABLE bool has_ranges() const { return bool(params_.key_ranges); }

  // A query sees the keys of `keys_of` and of `range_of`, unless `tree_hides` them. These two also
  // take the rows past the last query, and read nothing for them.
  FAE_PORTABLE Range range_of(int query) const {
    return has_ranges() && query < q_len_ ? given_range(query).clamped(within_reach(query))
                                          : Range{};
  }
  FAE_PORTABLE bool tree_hides(int query, int key) const {
    return query < q_len_ && tree_keys().contains(key) &&
           !params_.tree(batch_, query, key - position(0));
  }

  // The keys that the tree may hide.
  FAE_PORTABLE Range tree_keys() const {
    return {q_len_ <= params_.tree_queries ? max(position(0), 0) : k_len_, k_len_};
  }

  // Of every `step`-th of these queries, so that lanes can divide them. Needs `has_ranges`.
  FAE_PORTABLE KeyRangeBounds bounds_of(Range queries, int step = 1) const {
    KeyRangeBounds bounds = {0, {0, k_len_}};
    for (int query = queries.begin; query < min(queries.end, q_len_); query += step) {
      Range const range = given_range(query).clamped({0, k_len_});
      bounds = {max(bounds.end, range.empty() ? 0 : range.end),
                {max(bounds.common.begin, range.begin), min(bounds.common.end, range.end)}};
    }
    return bounds;
  }

  // As Mask::key_tiles, given the `bounds` of these queries. The visible tiles are still one band,
  // which takes in any gap between the window and a range.
  FAE_PORTABLE TileRanges key_tiles(int first_query, int queries, int tile_keys,
                                    KeyRangeBounds bounds) const {
    int const last_query = min(first_query + queries, q_len_) - 1;
    first_query = min(first_query, last_query);
    Range first = keys_of(first_query), last = keys_of(last_query);
    if (bounds.end > 0) {
      last.end = max(last.end, min(bounds.end, within_reach(last_query).end));
      if (bounds.common.begin <= first.end)
        first.end = max(first.end, min(bounds.common.end, within_reach(first_query).end));
    }
    first.end = min(first.end, tree_keys().begin);
    return tiles_between(first, last, tile_keys);
  }

 private:
  FAE_PORTABLE Range given_range(int query) const {
    return {params_.key_ranges(batch_, start_ + query, 0),
            params_.key_ranges(batch_, start_ + query, 1)};
  }

  // The keys that a query would see if the window had no right bound.
  FAE_PORTABLE Range within_reach(int query) const {
    return reach(position(query), window_.left, Window::kUnbounded).clamped({0, k_len_});
  }

  CacheMaskParams const& params_;
  int batch_;
  int start_;
};

}  // namespace fae
