// The precomputed work descriptor of the sm90 backward kernels: all that their warps need to know
// of a work tile.
//
// Computing one takes a warp 5,000 clocks while MMAs run, and 8,000 in a varlen batch (H200), which
// short work tiles cannot hide. So backward_preprocess lists them all in the workspace, and the
// main kernel only copies them.
#pragma once

#include "common/schedule/backward_loop.h"
#include "common/schedule/dq_order.h"

namespace fae {

// A tile of keys. Its two halves go to different warpgroups or CTAs, so each has its own StepMask.
struct BackwardWork {
  static constexpr int kHalves = 2;
  static constexpr int kEnd = -1;  // as `work.tile`, past the last work tile

  WorkTile work;
  BackwardLoop loop;
  DqWriters dq_writers;
  StepMask step_masks[kHalves];

  // Fills this in for the schedule's work tile `index`. `Params` is BackwardParams, which is
  // declared in the layer above.
  template <class Params>
  FAE_PORTABLE void describe(Params const& params, int index) {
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
    DqRanks const ranks(mask, tile_q, tile_kv);
    DqWriters writers;
    if (params.first_writer_stores) writers.store_where_first(ranks, work.tile);
    if (params.last_writer_finishes) writers.finish_where_last(ranks, work.tile);
    dq_writers = writers;
    int const half_keys = tile_kv / kHalves;
    for (int half = 0; half < kHalves; ++half) {
      step_masks[half] = StepMask(mask, work.tile * tile_kv + half * half_keys, half_keys, tile_q);
    }
  }
};

}  // namespace fae
