// Producer-consumer pipelines between the warps of a warp-specialised CTA, on mbarriers (sm90 and
// later).
//
// A pipeline is a circular buffer of stages in shared memory, with two barriers for each stage:
//
//   producer   wait_empty(), write the stage, publish()
//   consumer   wait_full(),  read the stage,  release()
//
// A TMA load signals `full` by itself, so its producer calls advance() in place of publish(). Each
// warp keeps its own PipelineState: a stage, and a phase bit that flips whenever the stage wraps
// round to 0. The phase tells this use of a barrier from the one before.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/pipeline/swizzled_tile.cuh"
#include "common/ptx/barrier.cuh"
#include "common/ptx/sync.cuh"
#include "common/schedule/tile_scheduler.h"

namespace fae {

// The barriers alone; the buffers lie elsewhere. A stage is `full` once written, and `empty` again
// once read. `producers` and `consumers` count the arrivals that this takes.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  FAE_DEVICE void init(int producers, int consumers) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }
};

// A warp's position in a pipeline. It carries over from one work tile to the next.
template <int kStages>
class PipelineState {
 public:
  FAE_DEVICE explicit PipelineState(Pipeline<kStages>& pipeline, uint32_t phase = 0, int stage = 0)
      : pipeline_(pipeline), stage_(stage), phase_(phase) {}

  FAE_DEVICE int stage() const { return stage_; }
  FAE_DEVICE uint32_t phase() const { return phase_; }
  FAE_DEVICE Barrier& full() const { return pipeline_.full[stage_]; }

  FAE_DEVICE bool is_full() const { return full().try_wait(phase_); }  // may wait a little

  // These return the stage. On its first use, every stage counts as empty.
  FAE_DEVICE int wait_empty() const { return wait(pipeline_.empty[stage_], phase_ ^ 1); }
  FAE_DEVICE int wait_full() const { return wait(pipeline_.full[stage_], phase_); }

  FAE_DEVICE void advance() {
    if (kStages == 1 || ++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // A compiler fence. Without it, the compiler may put off `advance` until the next wait, which
  // delays the MMAs that follow that wait.
  FAE_DEVICE void pin() { asm volatile("" : "+r"(stage_), "+r"(phase_)); }

  FAE_DEVICE void publish() {
    arrive_as_warp(pipeline_.full[stage_]);
    advance();
  }

  FAE_DEVICE void release() {
    arrive_as_warp(pipeline_.empty[stage_]);
    advance();
  }

  // release() if `condition` holds, without a branch. `condition` is the same in every lane.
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
  uint32_t phase_;  // 0 or 1
};

// The state at a pipeline's nth use. A warp that counts the uses anyway needs no registers for a
// state.
template <int kStages>
FAE_DEVICE PipelineState<kStages> nth_use(Pipeline<kStages>& pipeline, uint32_t nth) {
  static_assert((kStages & (kStages - 1)) == 0, "the count may wrap round");
  return PipelineState(pipeline, nth / kStages % 2, nth % kStages);
}

// Returns the CTA's shared memory, with the barriers of the whole cluster initialised.
template <class SharedStorage, class... Options>
FAE_DEVICE SharedStorage& init_cta(Schedule const& schedule, Options... options) {
  static_assert(sizeof(SharedStorage) <= kMaxSmemBytes);
  extern __shared__ __align__(1024) char dynamic_smem[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(dynamic_smem);
  if (threadIdx.x == 0) {
    shared.init(options...);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (schedule.multicast) cute::cluster_sync();
  return shared;
}

// The prologue of a warp-specialised kernel. After it, the earlier kernels' results are visible.
template <class SharedStorage, class... Options>
FAE_DEVICE SharedStorage& start_cta(Schedule const& schedule, Options... options) {
  SharedStorage& shared = init_cta<SharedStorage>(schedule, options...);
  pdl_wait_and_launch_dependents();
  return shared;
}

}  // namespace fae
