// Which steps of a warp speculate, and which search for the maximum at once (softmax.cuh).
//
// A failed speculation does its softmax twice, which costs as much as dozens of searches. So the
// warp learns from its failures. The choice changes no bit.
#pragma once

#include "common/portable.h"

namespace fae {

// For a walk from the last key tile to the first.
class Speculation {
 public:
  FAE_PORTABLE bool searches(int tile) const { return !tiles_.contains(tile); }

  // For a warp that expects the tile after this one to pass a limit.
  FAE_PORTABLE void search_after(int tile) { tiles_.end = lesser(tiles_.end, tile - 1); }

  // A row has passed its limit in this tile.
  FAE_PORTABLE void note_excess(int tile) {
    if (tile == 0) {
      // An attention sink, which says nothing of the other tiles but recurs in every item.
      if (!searches(tile)) tiles_.begin = 1;
    } else if (tile != tiles_.end) {  // or `search_after` would always start a whole run
      tiles_.end = tile - kSearchedTiles;
    }
  }

  // A run of searches goes on into the next item, whose scores are likely to be alike.
  FAE_PORTABLE void jump(int last_tile, int next_tile) {
    tiles_.end = next_tile + 1 - greater(last_tile - tiles_.end, 0);
  }

 private:
  static constexpr int kSearchedTiles = 32;  // after an excess

  Range tiles_ = {0, kMaxRows};  // that speculate
};

}  // namespace fae
