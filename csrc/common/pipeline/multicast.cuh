// Two blocks that walk the same keys (Schedule::paired) share each load: one sends a tile to both.
#pragma once

#include "common/pipeline/tma.cuh"

namespace fae {

// Each is loaded by the block of that rank.
enum class Kv { keys, values };

// A block's part in filling its ring of keys or of values.
class Pairing {
 public:
  Pairing() = default;  // of a block on its own

  // `peer_has_room` has a barrier for each stage. A block sends only one of K and V, so the same
  // barriers serve both rings.
  FAE_DEVICE Pairing(Schedule const& schedule, Barrier* peer_has_room, Kv tensor)
      : is_paired_(schedule.paired), peer_has_room_(peer_has_room), sender_(unsigned(tensor)) {}

  // By a whole warp, once the ring's stage is empty and expects the bytes. Calls `load(receivers)`,
  // unless that is left to the other block.
  template <int kStages, class Load>
  FAE_DEVICE void fill(Cursor<kStages> const& ring, Load load) const {
    if (!is_paired_) {
      load(Receivers::block);
    } else if (cute::block_rank_in_cluster() == sender_) {
      spin_until([&] { return peer_has_room_[ring.stage()].try_wait(ring.lap()); });
      load(Receivers::pair);
    } else if (is_elected_lane()) {
      peer_has_room_[ring.stage()].arrive(sender_);
    }
    __syncwarp();
  }

 private:
  bool is_paired_ = false;
  Barrier* peer_has_room_ = nullptr;
  unsigned sender_ = 0;
};

}  // namespace fae
