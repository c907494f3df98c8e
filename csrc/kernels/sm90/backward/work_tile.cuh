// What both backward kernels know of an item: a tile of 128 keys, in two halves of 64.
#pragma once

#include "common/attention/softmax_backward.cuh"
#include "common/pipeline/tma.cuh"
#include "common/pipeline/work_pipeline.cuh"
#include "common/schedule/backward_work.h"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// How the helping warps of both backward kernels come by a block's items.
// The warp that claims a block's items, and copies each from the list to the feed. It should claim
// late, since claiming early spoils the balance.
template <class Item>
class ItemClaimer : public ItemReader<Item> {
  static constexpr int kWords = sizeof(Item) / sizeof(int);
  static_assert(sizeof(Item) == sizeof(ListedItem) && kWords <= 32);
  static_assert(Item::kEnd == ItemFeed<Item>::kEnd);

 public:
  FAE_DEVICE explicit ItemClaimer(ItemFeed<Item>& feed) : ItemReader<Item>(feed) {}

  // False at the end.
  FAE_DEVICE bool next(BackwardParams const& params) {
    return next(params, draw_from(&params.schedule.queue->next_item, 1));
  }

  // For an index that the caller has drawn.
  FAE_DEVICE bool next(BackwardParams const& params, int index) {
    auto const* listed = params.items.first + lesser(index, params.schedule.max_items);
    int const nth = lesser(lane_index(), kWords - 1);
    int const word = reinterpret_cast<int const*>(listed)[nth];
    auto slot = this->at(this->taken_);
    reinterpret_cast<int*>(&this->feed_.items[slot.wait_empty()])[nth] = word;
    slot.publish();
    return this->take();
  }
};

// Follows a block's items, and calls `visit(item, q_tile, turns)` with each step's counters.
template <class Item, class Visit>
FAE_DEVICE void for_each_step(BackwardParams const& params, ItemFeed<Item>& feed, Visit visit) {
  for (ItemFollower items(feed); items.next(); items.release_current()) {
    Item const item = items.current();  // in registers, as shared memory is slow while MMAs run
    for (BackwardWalk walk = item.walk; !walk.done(); walk.advance()) {
      int const slab = item.first_slab(params, walk.q_tile());
      visit(item, walk.q_tile(), params.turns_of(walk.head(), slab));
    }
  }
}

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
