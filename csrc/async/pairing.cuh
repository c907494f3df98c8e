// Two blocks that walk the same keys (Schedule::paired) share each load: one sends a tile to both.
#pragma once

#include "async/pipeline.cuh"

namespace fae {

// A block's part in filling one ring.
class Pairing {
 public:
  Pairing() = default;  // of a block on its own

  // `peer_has_room` has a barrier for each stage, and `sender` is the rank of the block that loads.
  FAE_DEVICE Pairing(Schedule const& schedule, Barrier* peer_has_room, unsigned sender)
      : is_paired_(schedule.paired), peer_has_room_(peer_has_room), sender_(sender) {}

  FAE_DEVICE bool is_paired() const { return is_paired_; }
  FAE_DEVICE bool loads() const { return !is_paired_ || cute::block_rank_in_cluster() == sender_; }

  // By the block that does not load, once its stage is empty and expects the bytes.
  template <int kStages>
  FAE_DEVICE void offer_room(Cursor<kStages> const& ring) const {
    if (is_elected_lane()) peer_has_room_[ring.stage()].arrive(sender_);
  }

  template <int kStages>
  FAE_DEVICE void wait_for_room(Cursor<kStages> const& ring) const {
    spin_until([&] { return peer_has_room_[ring.stage()].try_wait(ring.lap()); });
  }

 private:
  bool is_paired_ = false;
  Barrier* peer_has_room_ = nullptr;
  unsigned sender_ = 0;
};

}  // namespace fae
