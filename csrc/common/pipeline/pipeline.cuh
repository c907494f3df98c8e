// How the warps of a persistent block hand things to each other.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/pipeline/swizzled_tile.cuh"
#include "common/ptx/barrier.cuh"
#include "common/ptx/sync.cuh"
#include "common/schedule/tile_scheduler.h"

namespace fae {

// The barriers of a ring of buffers. A stage is `full` once written, and `empty` again once read.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  FAE_DEVICE void init(int writers, int readers) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }
};

// A warp's place in a ring. It carries over from one item to the next.
template <int kStages>
class PipelineState {
 public:
  FAE_DEVICE explicit PipelineState(Pipeline<kStages>& pipeline, uint32_t phase = 0, int stage = 0)
      : pipeline_(pipeline), stage_(stage), phase_(phase) {}

  FAE_DEVICE int stage() const { return stage_; }
  FAE_DEVICE uint32_t phase() const { return phase_; }
  FAE_DEVICE Barrier& full() const { return pipeline_.full[stage_]; }

  FAE_DEVICE bool is_full() const { return full().try_wait(phase_); }  // may wait a little

  // These return the stage. In the first lap, every stage counts as empty.
  FAE_DEVICE int wait_empty() const { return wait(pipeline_.empty[stage_], phase_ ^ 1); }
  FAE_DEVICE int wait_full() const { return wait(pipeline_.full[stage_], phase_); }

  FAE_DEVICE void advance() {
    if (kStages == 1 || ++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // Or the compiler may put off `advance` until the next wait, which the MMAs then follow late.
  FAE_DEVICE void pin() { asm volatile("" : "+r"(stage_), "+r"(phase_)); }

  FAE_DEVICE void publish() {
    arrive_as_warp(pipeline_.full[stage_]);
    advance();
  }

  FAE_DEVICE void release() {
    arrive_as_warp(pipeline_.empty[stage_]);
    advance();
  }

  // Without a branch. `condition` is the same in every lane.
  FAE_DEVICE void release_if(bool condition) {
    arrive_as_warp_if(pipeline_.empty[stage_], condition);
    PipelineState next = *this;
    next.advance();
    stage_ = condition ? next.stage_ : stage_;
    phase_ = condition ? next.phase_ : phase_;
  }

 private:
  FAE_DEVICE int wait(Barrier const& barrier, uint32_t parity) const {
    spin_until([&] { return barrier.try_wait(parity); });
    return stage_;
  }

  Pipeline<kStages>& pipeline_;
  int stage_;
  uint32_t phase_;  // its parity
};

// The place of a ring's nth use, for a warp that counts them anyway.
template <int kStages>
FAE_DEVICE PipelineState<kStages> nth_use(Pipeline<kStages>& pipeline, uint32_t nth) {
  static_assert((kStages & (kStages - 1)) == 0, "the count may wrap round");
  return PipelineState(pipeline, nth / kStages % 2, nth % kStages);
}

// The block's shared memory, with its barriers ready and the earlier kernels' results visible.
template <class SharedStorage, class... Options>
FAE_DEVICE SharedStorage& start_cta(Schedule const& schedule, Options... options) {
  static_assert(sizeof(SharedStorage) <= kMaxSmemBytes);
  extern __shared__ __align__(1024) char dynamic_smem[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(dynamic_smem);
  if (threadIdx.x == 0) {
    shared.init(options...);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (schedule.multicast) cute::cluster_sync();
  pdl_wait_and_launch_dependents();
  return shared;
}

}  // namespace fae
