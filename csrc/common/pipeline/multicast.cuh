// TMA multicast of K and V. With Schedule::multicast, the two CTAs of a cluster loop over the same
// keys. One CTA loads each tile of K into the shared memory of both, and the other does so for V,
// which halves the reads from L2.
//
// The sender may load a stage only when it is empty in both CTAs. The other CTA reports that by
// arriving on the sender's `peer_empty` barrier.
#pragma once

#include "common/pipeline/tma.cuh"

namespace fae {

// Each tensor is loaded by the CTA whose rank in the cluster equals its value.
enum class Kv { keys, values };

// A CTA's part in filling its pipeline of K or of V.
class KvMulticast {
 public:
  KvMulticast() = default;  // for a CTA without a cluster

  // `peer_empty` has a barrier for each stage. A CTA sends only one of K and V, so the same
  // barriers serve both pipelines.
  FAE_DEVICE KvMulticast(Schedule const& schedule, Barrier* peer_empty, Kv tensor)
      : KvMulticast(schedule, peer_empty, unsigned(tensor)) {}

  // For a kernel that divides the loads in another way. `sender` is a rank in the cluster.
  FAE_DEVICE KvMulticast(Schedule const& schedule, Barrier* peer_empty, unsigned sender)
      : is_multicast_(schedule.multicast), peer_empty_(peer_empty), sender_(sender) {}

  // Called by a whole warp, once this CTA's stage is empty and its `full` barrier expects the
  // bytes. Calls `load(receivers)`, unless the other CTA is the sender.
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
