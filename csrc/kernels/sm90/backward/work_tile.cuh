// The work tile of both sm90 backward kernels, and how a CTA's warps receive it. A work tile is 128
// keys of one KV head, in two halves of 64: one for each consumer warpgroup in one_cta/, and one
// for each CTA in two_cta/.
#pragma once

#include "common/attention/softmax_backward.cuh"
#include "common/pipeline/tma.cuh"
#include "common/pipeline/work_pipeline.cuh"
#include "common/schedule/backward_work.h"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// The producer of a CTA's WorkPipeline. It takes an index from the global work counter, and copies
// that descriptor from the list that backward_preprocess wrote, one word per lane. Call `next` as
// late as possible, since fetching work early spoils the load balance between CTAs.
template <class WorkInfo>
class ListedWorkProducer : public WorkReader<WorkInfo> {
  static constexpr int kWords = sizeof(WorkInfo) / sizeof(int);
  static_assert(sizeof(WorkInfo) == sizeof(typename WorkInfo::Descriptor) && kWords <= 32);
  static_assert(WorkInfo::kEnd == WorkPipeline<WorkInfo>::kEnd);

 public:
  FAE_DEVICE explicit ListedWorkProducer(WorkPipeline<WorkInfo>& work_pipeline)
      : WorkReader<WorkInfo>(work_pipeline) {}

  // Returns false if no work is left.
  FAE_DEVICE bool next(BackwardParams const& params) {
    return next(params, fetch_next_work(&params.schedule.queue->next_work, 1));
  }

  // The same, for an index that the caller has fetched.
  FAE_DEVICE bool next(BackwardParams const& params, int index) {
    auto const* descriptor = static_cast<WorkInfo const*>(params.work_list.first) +
                             min(index, params.schedule.max_work_tiles);
    int const nth = min(lane_index(), kWords - 1);
    int const word = reinterpret_cast<int const*>(descriptor)[nth];
    auto state = this->at(this->taken_);
    reinterpret_cast<int*>(&this->work_pipeline_.stages[state.wait_empty()])[nth] = word;
    state.publish();
    return this->take();
  }
};

// Follows the CTA's work tiles, and calls `visit(item, step, semaphores)` for every step of their
// main loops, with the dQ semaphores of that step.
template <class WorkInfo, class Visit>
FAE_DEVICE void for_each_step(BackwardParams const& params, WorkPipeline<WorkInfo>& work_pipeline,
                              Visit visit) {
  for (WorkConsumer work_tiles(work_pipeline); work_tiles.next(); work_tiles.release_current()) {
    // A copy in registers, because shared memory is slow while MMAs run.
    WorkInfo const item = work_tiles.current();
    for (auto loop = item.loop; !loop.done(); loop.advance()) {
      int const slab = item.first_slab(params, loop.q_tile());
      visit(item, loop, params.semaphores_of(loop.head(), slab));
    }
  }
}

static_assert(kKeyHalves <= BackwardParams::kSemaphoresPerTile);

// The precomputed descriptor, with the methods that need the kernel's tile sizes.
template <class Cfg>
struct BackwardWorkTile : BackwardWork<Cfg::kListsTiles> {
  using Descriptor = BackwardWork<Cfg::kListsTiles>;
  using Descriptor::dq_writers, Descriptor::work;
  using Loop = typename Descriptor::Loop;
  using HalfMask = decltype(std::declval<Descriptor>().step_mask(0));
  using TileBias = BiasOf<Cfg, Cfg::kTileQ, RowsAre::keys>;
  static_assert(Cfg::kTileKv == kKeyHalves * kWarpgroupRows);
  using Stats = RowStats<Cfg::kTileQ, 4>;
  using Softmax = SoftmaxGradient<Cfg::kDType, Cfg::kPath, Cfg::kTileQ, TileBias>;

  static constexpr int kTileSlabs = Cfg::kTileQ / Accumulator::kSlabRows;
  static constexpr int kMaxPerFetch = 1;  // for WorkPipeline: work tiles are fetched one by one

  FAE_DEVICE int key(int in_tile) const { return work.tile * Cfg::kTileKv + in_tile; }

  FAE_DEVICE TileRows keys(int in_tile = 0) const {
    return {work.sequence.batch, work.sequence.k, work.head, key(in_tile)};
  }
  FAE_DEVICE TileRows queries(Loop const& at, int in_tile = 0) const {
    return {work.sequence.batch, work.sequence.q, at.head(), at.q_tile() * Cfg::kTileQ + in_tile};
  }

  // Tells `softmax` where the warp's 16 keys and the step's queries lie. On a full tile, a plain
  // kernel reads nothing of this descriptor, since a load from shared memory takes some 400 clocks
  // while MMAs run.
  FAE_DEVICE void place(Softmax& softmax, BackwardParams const& params, Loop const& at,
                        int first_key, bool needs_mask) const {
    if (Cfg::kPath == Path::plain && !needs_mask) return;
    Sequence const sequence = work.sequence;
    TileCoord const coord = {key(first_key), at.q_tile() * Cfg::kTileQ};
    Mask const mask(params.window, sequence);
    // A partial tile of a list often lies within the window. Queries past the end have a P of 0.
    bool const needs_window =
        needs_mask && (!Cfg::kListsTiles || mask.may_hide_before(key(Cfg::kTileKv)));
    softmax.place(mask, sequence.batch, at.head(), coord, needs_window);
    if constexpr (Cfg::kListsTiles) {
      if (needs_mask) softmax.add_block_mask(sequence.batch, at.head(), coord);
      if constexpr (Cfg::kBiasStages == 0)
        softmax.set_bias({params.bias, sequence, at.head(), coord});
    }
  }

  // The slab of dq_acc at which this query tile begins.
  FAE_DEVICE int first_slab(BackwardParams const& params, int q_tile) const {
    return params.first_dq_slab(work) + q_tile * kTileSlabs;
  }

  // The count that a step's dQ semaphore must reach before this key tile may write.
  FAE_DEVICE int writers_to_await(BackwardParams const& params, Loop const& at) const {
    if (Cfg::kListsTiles && params.tile_lists.writers) {
      return params.tile_lists.dq_rank(work.sequence.batch, at.head(), at.q_tile(), work.tile);
    }
    DqRanks const ranks(Mask(params.window, work.sequence), Cfg::kTileQ, Cfg::kTileKv);
    return dq_writers.writers_to_await(params.dq_policy(), ranks, at.q_tile(), work.tile);
  }

  // If the main loop is split among several work tiles, each stores its partial dK or dV in fp32,
  // and backward_postprocess sums them. This stores the 16 keys of one warp.
  template <int kCols>
  FAE_DEVICE void store_partial(Fragment<kCols> const& sum, Accumulator const& partials,
                                int first_key) const {
    Sequence const& sequence = work.sequence;
    int const slab = partials.first_slab(sequence.batch, sequence.k.start) +
                     floor_div(key(first_key), Accumulator::kSlabRows);
    if (key(first_key) < sequence.k.len)
      store_blocks(sum, partials.slab(work.head, slab, work.split));
    __syncwarp();
  }
};

// Returns the lane's index through a shuffle, so that it stays in a register. ptxas would otherwise
// read the special register again at each use, which is as slow as a load from shared memory.
FAE_DEVICE int kept_lane_index() { return __shfl_sync(kWholeWarp, lane_index(), lane_index()); }

}  // namespace fae::sm90
