// Two blocks that walk the same keys (Schedule::paired) share each load: one sends a tile to both.
#pragma once

#include "common/pipeline/tma.cuh"

namespace fae {

// Each is loaded by the block of that rank.
enum class Kv { keys, values };

// A block's part in filling its ring of keys or of values.
class KvMulticast {
 public:
  KvMulticast() = default;  // of a block on its own

  // `peer_empty` has a barrier for each stage. A block sends only one of K and V, so the same
  // barriers serve both rings.
  FAE_DEVICE KvMulticast(Schedule const& schedule, Barrier* peer_empty, Kv tensor)
      : is_multicast_(schedule.multicast), peer_empty_(peer_empty), sender_(unsigned(tensor)) {}

  // By a whole warp, once the ring's stage is empty and expects the bytes. Calls `load(receivers)`,
  // unless that is left to the other block.
  template <int kStages, class Load>
  FAE_DEVICE void fill(PipelineState<kStages> const& pipeline, Load load) const {
    if (!is_multicast_) {
      load(MulticastMask::cta);
    } else if (cute::block_rank_in_cluster() == sender_) {
      spin_until([&] { return peer_empty_[pipeline.stage()].try_wait(pipeline.phase()); });
      load(MulticastMask::cluster);
    } else if (is_elected_lane()) {
      peer_empty_[pipeline.stage()].arrive(sender_);
    }
    __syncwarp();
  }

 private:
  bool is_multicast_ = false;
  Barrier* peer_empty_ = nullptr;
  unsigned sender_ = 0;
};

}  // namespace fae
