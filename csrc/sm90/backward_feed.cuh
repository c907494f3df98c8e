// How the helping warps of both backward kernels come by a block's items.
#pragma once

#include "async/item_feed.cuh"
#include "common/backward_list.h"

namespace fae::sm90 {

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

}  // namespace fae::sm90
