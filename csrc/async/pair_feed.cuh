// For a cluster of two blocks that work on each item together.
#pragma once

#include "async/item_feed.cuh"

namespace fae {

// Copies `count` values to the other block in the background. `to` and `full` are given as they lie
// in this block. That barrier must expect the bytes, and the source needs fence_async_proxy().
template <class T>
FAE_DEVICE void send_to_peer(T* to, T const* from, int count, Barrier& full) {
  auto const in_peer = [](void* own) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), blockIdx.x % 2 ^ 1);
  };
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(in_peer(to)),
      "r"(cute::cast_smem_ptr_to_uint(from)), "r"(int(count * sizeof(T))), "r"(in_peer(&full))
      : "memory");
}

template <class Item>
struct PairFeed : ItemFeed<Item> {
  int4 message;  // an item's index, in the least that can be sent
  Ring<1> message_ring;

  FAE_DEVICE void init(int following_warps) {
    ItemFeed<Item>::init(following_warps);
    message_ring.init(1, 1);
  }
};

// In place of ItemLeader. The first block claims each item from the queue, and tells the second.
template <class Item>
class PairLeader : public ItemReader<Item> {
 public:
  FAE_DEVICE explicit PairLeader(PairFeed<Item>& feed)
      : ItemReader<Item>(feed), message_(feed.message), ring_(feed.message_ring) {}

  // False at the end.
  template <class Params>
  FAE_DEVICE bool next(Params const& params) {
    Schedule const& schedule = params.schedule;
    int const index = blockIdx.x % 2 == 0 ? claim_and_tell(schedule) : hear();
    auto slot = this->at(this->taken_);
    Item& item = this->feed_.items[slot.wait_empty()];
    if (lane_index() == 0) {
      if (index < schedule.items(params.geometry)) {
        item.describe(params, schedule.work(params.geometry, index));
      } else {
        item.work.tile = ItemFeed<Item>::kEnd;
      }
    }
    slot.publish();
    return this->take();
  }

 private:
  FAE_DEVICE int claim_and_tell(Schedule const& schedule) {
    Cursor const cursor = nth_use(ring_, this->taken_);
    cursor.wait_empty();
    int index = 0;
    if (lane_index() == 0) {
      message_.x = index = atomicAdd(&schedule.queue->next_item, 1);
      fence_async_proxy();
      send_to_peer(&message_, &message_, 1, cursor.full());
    }
    return uniform(index);
  }

  FAE_DEVICE int hear() {
    Cursor const cursor = nth_use(ring_, this->taken_);
    if (lane_index() == 0) cursor.full().arrive_and_expect_tx(sizeof(message_));
    cursor.wait_full();
    int const index = uniform(message_.x);
    ring_.empty[0].arrive(0, lane_index() == 0);
    return index;
  }

  int4& message_;
  Ring<1>& ring_;
};

}  // namespace fae
