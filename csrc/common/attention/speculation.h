// Predicts whether speculative softmax (softmax.cuh) will pay, as a branch predictor would.
//
// A step either speculates that the row max stays, or searches for the tile's maximum at once. A
// miss is a tile in which the row max changes. Speculating on such a tile runs the softmax twice,
// and holds up the whole CTA. So a warp that has two misses in short succession searches for a
// while. The choice changes no bit of the result.
#pragma once

#include "common/util/math.h"

namespace fae {

// One warp's predictor, for a main loop that goes from the last KV tile to the first.
class Speculation {
 public:
  FAE_PORTABLE bool searches(int tile) const { return !tiles_.contains(tile); }

  // Records that a speculation failed in this tile, or that a search changed a row max.
  FAE_PORTABLE void note_miss(int tile) {
    tiles_.end = max(min(tiles_.end - kTilesPerMiss, tile), tile - 2 * kTilesPerMiss);
  }

  // The same, for a persistent kernel. A miss in tile 0 is an attention sink, which says nothing
  // about the other tiles but recurs in every work tile.
  FAE_PORTABLE void note_miss_or_sink(int tile) {
    if (tile > 0) {
      note_miss(tile);
    } else if (!searches(tile)) {
      tiles_.begin = 1;
    }
  }

  // The next work tile's scores are likely to be similar, so the history carries over from
  // `last_tile` of this one to `next_tile` of that one.
  FAE_PORTABLE void start_work_tile(int last_tile, int next_tile) {
    tiles_.end = next_tile + 1 + min(tiles_.end - last_tile, kTilesPerMiss);
  }

 private:
  // A miss only brings the end of `tiles_` down to the current tile, which causes no search yet.
  // Each further miss within this many tiles lowers that end by as many again.
  static constexpr int kTilesPerMiss = 16;

  Range tiles_ = {0, kMaxRows};  // the tiles that speculate
};

}  // namespace fae
