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
struct Ring {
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
class Cursor {
 public:
  FAE_DEVICE explicit Cursor(Ring<kStages>& ring, uint32_t lap = 0, int stage = 0)
      : ring_(ring), stage_(stage), lap_(lap) {}

  FAE_DEVICE int stage() const { return stage_; }
  FAE_DEVICE uint32_t lap() const { return lap_; }
  FAE_DEVICE Barrier& full() const { return ring_.full[stage_]; }

  FAE_DEVICE bool is_full() const { return full().try_wait(lap_); }  // may wait a little

  // These return the stage. In the first lap, every stage counts as empty.
  FAE_DEVICE int wait_empty() const { return wait(ring_.empty[stage_], lap_ ^ 1); }
  FAE_DEVICE int wait_full() const { return wait(ring_.full[stage_], lap_); }

  FAE_DEVICE void advance() {
    if (kStages == 1 || ++stage_ == kStages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

  // Or the compiler may put off `advance` until the next wait, which the MMAs then follow late.
  FAE_DEVICE void pin() { asm volatile("" : "+r"(stage_), "+r"(lap_)); }

  FAE_DEVICE void publish() {
    arrive_as_warp(ring_.full[stage_]);
    advance();
  }

  FAE_DEVICE void release() {
    arrive_as_warp(ring_.empty[stage_]);
    advance();
  }

  // Without a branch. `condition` is the same in every lane.
  FAE_DEVICE void release_if(bool condition) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p; "
        "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            cute::cast_smem_ptr_to_uint(&ring_.empty[stage_])),
        "r"(int(condition))
        : "memory");
    Cursor next = *this;
    next.advance();
    stage_ = condition ? next.stage_ : stage_;
    lap_ = condition ? next.lap_ : lap_;
  }

 private:
  FAE_DEVICE int wait(Barrier const& barrier, uint32_t parity) const {
    spin_until([&] { return barrier.try_wait(parity); });
    return stage_;
  }

  Ring<kStages>& ring_;
  int stage_;
  uint32_t lap_;  // its parity
};

// The place of a ring's nth use, for a warp that counts them anyway.
template <int kStages>
FAE_DEVICE Cursor<kStages> nth_use(Ring<kStages>& ring, uint32_t nth) {
  static_assert((kStages & (kStages - 1)) == 0, "the count may wrap round");
  return Cursor(ring, nth / kStages % 2, nth % kStages);
}

// The block's shared memory, with its barriers ready and the earlier kernels' results visible.
template <class Shared, class... Options>
FAE_DEVICE Shared& start_block(Schedule const& schedule, Options... options) {
  static_assert(sizeof(Shared) <= kMaxSmemBytes);
  extern __shared__ __align__(1024) char dynamic_smem[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_smem);
  if (threadIdx.x == 0) {
    shared.init(options...);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (schedule.paired) cute::cluster_sync();
  wait_for_earlier_kernels();
  return shared;
}

}  // namespace fae
