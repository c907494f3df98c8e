// The precomputed work descriptor of the sm90 backward kernels: all that their warps need to know
// of a work tile.
//
// Computing one takes a warp 5,000 clocks while MMAs run, and 8,000 in a varlen batch (H200), which
// short work tiles cannot hide. So backward_preprocess lists them all in the workspace, and the
// main kernel only copies them.
#pragma once

#include <type_traits>

#include "common/schedule/backward_loop.h"
#include "common/schedule/dq_order.h"

namespace fae {

// A work tile's two halves go to different warpgroups or CTAs.
inline constexpr int kKeyHalves = 2;

// The steps of a work tile under a window.
struct BandMainLoop {
  using Loop = BackwardLoop;

  BackwardLoop loop;
  StepMask step_masks[kKeyHalves];

  FAE_PORTABLE StepMask step_mask(int half) const { return step_masks[half]; }

  // `Params` is BackwardParams, which is declared in the layer above.
  template <class Params>
  FAE_PORTABLE WorkTile describe_loop(Params const& params, int index) {
    Schedule const& schedule = params.schedule;
    BatchLayout const& layout = params.layout;
    WorkTile const work = schedule.work(layout, index);
    int const tile_q = params.work_list.tile_q, tile_kv = schedule.tile_rows;
    Mask const mask(params.window, work.sequence);
    bool const ascending = params.loops_alternate && schedule.wave_of(layout, work) % 2;
    loop = BackwardLoop(mask, work, layout.group, params.loop_splits, tile_q, tile_kv,
                        !mask.slides(), ascending);
    int const half_keys = tile_kv / kKeyHalves;
    for (int half = 0; half < kKeyHalves; ++half) {
      step_masks[half] = StepMask(mask, work.tile * tile_kv + half * half_keys, half_keys, tile_q);
    }
    return work;
  }
};

// The same from a TileList.
struct ListedMainLoop {
  using Loop = ListedLoop;

  ListedLoop loop;

  FAE_PORTABLE ListedStepMask step_mask(int half) const { return {half, half}; }

  template <class Params>
  FAE_PORTABLE WorkTile describe_loop(Params const& params, int index) {
    WorkTile const work = params.tile_lists.work(params.schedule, params.layout, index);
    loop = ListedLoop(params.tile_lists, work, params.layout.group, params.schedule.splits);
    return work;
  }
};

// A tile of keys.
template <bool kListsTiles>
struct BackwardWork : std::conditional_t<kListsTiles, ListedMainLoop, BandMainLoop> {
  static constexpr int kEnd = -1;  // as `work.tile`, past the last work tile

  WorkTile work;
  DqWriters dq_writers;

  // Fills this in for the schedule's work tile `index`.
  template <class Params>
  FAE_PORTABLE void describe(Params const& params, int index) {
    if (index >= params.schedule.work_tiles(params.layout)) {
      work.tile = kEnd;
      return;
    }
    WorkTile const found = this->describe_loop(params, index);
    DqRanks const ranks(Mask(params.window, found.sequence), params.work_list.tile_q,
                        params.schedule.tile_rows);
    DqWriters writers;
    if (params.first_writer_stores) writers.store_where_first(ranks, found.tile);
    if (params.last_writer_finishes) writers.finish_where_last(ranks, found.tile);
    work = found;
    dq_writers = writers;
  }
};

}  // namespace fae
