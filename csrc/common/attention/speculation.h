// Which steps of a warp speculate, and which search for the maximum at once (softmax.cuh).
//
// A failed speculation does its softmax twice, and holds up the whole block. So a warp that has two
// in short succession searches for a while. The choice changes no bit.
#pragma once

#include "common/util/math.h"

namespace fae {

// For a walk from the last key tile to the first.
class Speculation {
 public:
  FAE_PORTABLE bool searches(int tile) const { return !tiles_.contains(tile); }

  // An excess: a speculation failed in this tile, or a search moved a reference.
  FAE_PORTABLE void note_excess(int tile) {
    tiles_.end = max(min(tiles_.end - kTilesPerExcess, tile), tile - 2 * kTilesPerExcess);
  }

  // The same, for a warp that will take more items. An excess in tile 0 is an attention sink, which
  // says nothing of the other tiles but recurs in every item.
  FAE_PORTABLE void note_excess_or_sink(int tile) {
    if (tile > 0) {
      note_excess(tile);
    } else if (!searches(tile)) {
      tiles_.begin = 1;
    }
  }

  // The scores of the next item are likely to be alike, so the count of tiles goes on.
  FAE_PORTABLE void jump(int last_tile, int next_tile) {
    tiles_.end = next_tile + 1 + min(tiles_.end - last_tile, kTilesPerExcess);
  }

 private:
  // Each excess pays for this many searches, but the first is spent on waiting for a second.
  static constexpr int kTilesPerExcess = 16;

  Range tiles_ = {0, kMaxRows};  // that speculate
};

}  // namespace fae
