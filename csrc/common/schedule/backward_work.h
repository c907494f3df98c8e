// What the warps of an sm90 backward kernel need to know of an item.
//
// Working it out takes a warp 5,000 clocks while MMAs run, and 8,000 in a ragged batch (H200),
// which short items cannot hide. So the pass before that kernel lists all items in the workspace.
#pragma once

#include "common/schedule/backward_loop.h"

namespace fae {

// A tile of keys, in two halves.
struct BackwardWork {
  static constexpr int kHalves = 2;
  static constexpr int kEnd = -1;  // as `work.tile`, past the last item

  WorkTile work;
  BackwardLoop loop;
  DqWriters dq_writers;
  TileRanges q_tiles[kHalves];

  FAE_PORTABLE void describe(BackwardParams const& params, int index) {
    Schedule const& schedule = params.schedule;
    BatchLayout const& layout = params.layout;
    if (index >= schedule.work_tiles(layout)) {
      work.tile = kEnd;
      return;
    }
    work = schedule.work(layout, index);
    int const tile_q = params.work_list.tile_q, tile_kv = schedule.tile_rows;
    Mask const mask(params.window, work.sequence);
    bool const ascending = params.loops_alternate && schedule.wave_of(layout, work) % 2;
    loop = BackwardLoop(mask, work, layout.group, schedule.splits, tile_q, tile_kv, !mask.slides(),
                        ascending);
    dq_writers = DqWriters(params, work, tile_q, tile_kv);
    int const half_keys = tile_kv / kHalves;
    for (int half = 0; half < kHalves; ++half) {
      q_tiles[half] = mask.query_tiles(work.tile * tile_kv + half * half_keys, half_keys, tile_q);
    }
  }
};

}  // namespace fae
