// What both backward kernels know of an item: a tile of 128 keys, in two halves of 64.
#pragma once

#include "async/tma.cuh"
#include "common/backward_list.h"
#include "common/softmax_gradient.cuh"
#include "sm90/backward_feed.cuh"
#include "sm90/tile.cuh"

namespace fae::sm90 {

inline constexpr int kKeyHalves = ListedItem::kHalves;
static_assert(kKeyHalves <= BackwardParams::kTurnsPerTile);

template <class Row>
struct BackwardItem : ListedItem {
  static_assert(Row::kTileKv == kKeyHalves * kGroupRows);
  using Stats = RowStats<Row::kTileQ, 4>;
  using Softmax = SoftmaxGradient<Row::kDType, Row::kPath, Row::kTileQ>;

  static constexpr int kTileSlabs = Row::kTileQ / Accumulator::kSlabRows;
  static constexpr int kBatch = 1;  // for ItemFeed: items are claimed one by one

  FAE_DEVICE int key(int in_tile) const { return work.tile * Row::kTileKv + in_tile; }

  FAE_DEVICE TileRows keys(int in_tile = 0) const {
    return {work.sequence.batch, work.sequence.k, work.head, key(in_tile)};
  }
  FAE_DEVICE TileRows queries(BackwardWalk const& at, int in_tile = 0) const {
    return {work.sequence.batch, work.sequence.q, at.head(), at.q_tile() * Row::kTileQ + in_tile};
  }

  // For a warp's 16 keys. An uncut step of a plain kernel reads nothing of the item, since a load
  // from shared memory takes some 400 clocks while MMAs run.
  FAE_DEVICE void place(Softmax& softmax, BackwardParams const& params, BackwardWalk const& at,
                        int first_key, bool cut) const {
    if (Row::kPath == Path::general || cut) {
      softmax.place(Mask(params.window, work.sequence), work.sequence.batch, at.head(),
                    {key(first_key), at.q_tile() * Row::kTileQ}, cut);
    }
  }

  // Of a step's query tile, in dq_acc.
  FAE_DEVICE int first_slab(BackwardParams const& params, int q_tile) const {
    return params.dq_acc.first_slab(work.sequence.batch, work.sequence.q.start) +
           q_tile * kTileSlabs;
  }

  // How many key tiles must have ended their turn at a step's dq before this one may begin.
  FAE_DEVICE int turns_before(BackwardParams const& params, int q_tile) const {
    if (params.dq_order == DqOrder::any || dq_ends.stores(q_tile)) return 0;
    if (params.dq_order == DqOrder::first_leads && !dq_ends.finishes(q_tile)) return 1;
    return dq_turn(Mask(params.window, work.sequence), q_tile, work.tile, Row::kTileQ,
                   Row::kTileKv);
  }

  // If the walk is split, each part leaves its sums for the last pass. For a warp's 16 keys.
  template <int kCols>
  FAE_DEVICE void store_part(Fragment<kCols> const& sum, Accumulator const& parts,
                             int first_key) const {
    Sequence const& sequence = work.sequence;
    int const slab = parts.first_slab(sequence.batch, sequence.k.start) +
                     div_down(key(first_key), Accumulator::kSlabRows);
    if (key(first_key) < sequence.k.len) store_blocks(sum, parts.slab(work.head, slab, work.split));
    __syncwarp();
  }
};

// The lane's index, in a register of its own. ptxas would rather read it again at each use, and
// that is as slow as a load from shared memory.
FAE_DEVICE int kept_lane_index() { return __shfl_sync(kWholeWarp, lane_index(), lane_index()); }

}  // namespace fae::sm90
