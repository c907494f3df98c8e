// A persistent block's items. One warp claims each and works out what all roles need to know of it.
// The others read that from shared memory, which spares their registers and their time.
#pragma once

#include "sm90/pipeline.cuh"

namespace fae::sm90 {

// `Item::describe` fills an item from a Work, which it keeps as `work`.
template <class Item>
struct ItemFeed {
  // The math warps hold two items where they overlap; the loads may run two more ahead.
  static constexpr int kStages = 4;
  static constexpr int kEnd = -1;  // as `work.tile`

  Item items[kStages];
  Ring<kStages> ring;

  FAE_DEVICE void init(int following_warps) { ring.init(1, following_warps); }
};

template <class Item>
class ItemReader {
 public:
  FAE_DEVICE Item const& current() const { return feed_.items[stage_of(taken_ - 1)]; }
  FAE_DEVICE Item const& previous() const { return feed_.items[stage_of(taken_ - 2)]; }

 protected:
  using Feed = ItemFeed<Item>;

  FAE_DEVICE explicit ItemReader(Feed& feed) : feed_(feed) {}

  static FAE_DEVICE int stage_of(uint32_t nth) { return nth % Feed::kStages; }
  FAE_DEVICE Cursor<Feed::kStages> at(uint32_t nth) const {
    return Cursor(feed_.ring, nth / Feed::kStages % 2, stage_of(nth));
  }
  FAE_DEVICE bool take() {
    ++taken_;
    return uniform(current().work.tile) != Feed::kEnd;
  }

  Feed& feed_;
  uint32_t taken_ = 0;
};

template <class Item>
class ItemLeader : public ItemReader<Item> {
 public:
  FAE_DEVICE explicit ItemLeader(ItemFeed<Item>& feed) : ItemReader<Item>(feed) {}

  // False at the end. An item is claimed only now, when the one before is nearly done: claiming it
  // early would spoil the balance.
  template <class Params>
  FAE_DEVICE bool next(Params const& params) {
    Schedule const& schedule = params.schedule;
    auto cursor = this->at(this->taken_);
    Item& slot = this->feed_.items[cursor.wait_empty()];
    if (is_elected_lane()) {
      int const index = schedule.queue ? atomicAdd(&schedule.queue->next_item, 1)
                                       : schedule.dealt_item(blockIdx.x, this->taken_);
      if (index < schedule.items(params.geometry)) {
        slot.describe(params, schedule.work(params.geometry, index));
      } else {
        slot.work.tile = ItemFeed<Item>::kEnd;
      }
    }
    cursor.publish();
    return this->take();
  }
};

template <class Item>
class ItemFollower : public ItemReader<Item> {
 public:
  FAE_DEVICE explicit ItemFollower(ItemFeed<Item>& feed) : ItemReader<Item>(feed) {}

  // False at the end.
  FAE_DEVICE bool next() {
    this->at(this->taken_).wait_full();
    return this->take();
  }

  FAE_DEVICE void release_current() const { this->at(this->taken_ - 1).release(); }
  FAE_DEVICE void release_previous() const { this->at(this->taken_ - 2).release(); }
};

}  // namespace fae::sm90
