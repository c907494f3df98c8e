// The KV tiles that a CTA of the forward pass visits, and their order.
//
// The producer and the consumers of a work tile step through the same object, so they cannot
// disagree about the number of steps. A window leaves a band of consecutive tiles. Which of them
// need the mask is not said here, because that differs between the warps: see TileRanges.
// Under an attn_mask, schedule/tile_list.h takes the place of this file.
#pragma once

#include "common/problem/mask.h"

namespace fae {

// Visits a band from its last tile to its first. Under a causal mask the tiles that need masking
// then come first, and the rest of the loop runs without a mask.
class BandTiles {
 public:
  struct End {};

  class Iterator {
   public:
    FAE_PORTABLE explicit Iterator(Range tiles) : tile_(tiles.end - 1), last_(tiles.begin) {}

    FAE_PORTABLE int operator*() const { return tile_; }
    FAE_PORTABLE int index() const { return tile_; }  // counts down, by one for each step
    FAE_PORTABLE Iterator& operator++() {
      --tile_;
      return *this;
    }
    FAE_PORTABLE bool operator==(End) const { return tile_ < last_; }

    // For a loop that loads one step ahead.
    FAE_PORTABLE bool has_next() const { return tile_ > last_; }
    FAE_PORTABLE int next_tile() const { return tile_ - 1; }

   private:
    int tile_;
    int last_;
  };

  BandTiles() = default;
  FAE_PORTABLE explicit BandTiles(Range tiles) : tiles_(tiles) {}

  // The tiles of `tile_keys` keys in which any of these queries sees a key.
  FAE_PORTABLE BandTiles(Mask const& mask, int first_query, int queries, int tile_keys)
      : tiles_(mask.key_tiles(first_query, queries, tile_keys).visible) {}

  // Replaces an empty band by one fully masked tile. In a warp-specialised kernel, no role then
  // needs a special case for a work tile that sees no key.
  FAE_PORTABLE BandTiles at_least_one() const {
    return BandTiles({tiles_.begin, max(tiles_.end, tiles_.begin + 1)});
  }

  FAE_PORTABLE int count() const { return tiles_.size(); }
  FAE_PORTABLE bool empty() const { return tiles_.empty(); }

  // The tile of a step, for 0 <= step < count().
  FAE_PORTABLE int operator[](int step) const { return tiles_.end - 1 - step; }
  FAE_PORTABLE int first() const { return (*this)[0]; }
  FAE_PORTABLE int last() const { return tiles_.begin; }
  FAE_PORTABLE int last_index() const { return last(); }

  // The tile that is visited so many steps before the last, or the first if there are too few.
  FAE_PORTABLE int before_last(int steps) const { return min(last() + steps, first()); }

  FAE_PORTABLE Iterator before_begin() const { return Iterator({tiles_.begin, tiles_.end + 1}); }
  FAE_PORTABLE Iterator begin() const { return Iterator(tiles_); }
  FAE_PORTABLE End end() const { return {}; }

  // For loops that rely on the tiles being consecutive: the loads from a paged cache, and the sm90
  // consumers, which have no registers or instruction cache to spare for a general loop.
  FAE_PORTABLE Range range() const { return tiles_; }

  // The same band, after `convert` has been applied to each bound.
  template <class Convert>
  FAE_PORTABLE BandTiles with(Convert convert) const {
    return BandTiles({convert(tiles_.begin), convert(tiles_.end)});
  }

 private:
  Range tiles_;
};

}  // namespace fae
