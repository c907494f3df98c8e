// How the warps of a persistent block hand things to each other.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "async/swizzled_tile.cuh"
#include "common/sync.cuh"

namespace fae {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kGroupThreads = 128;  // a warpgroup
inline constexpr int kGroupWarps = 4;
inline constexpr int kMaxSmemBytes = 227 * 1024;

// The shuffle tells ptxas that the value is the same in every lane. It can then keep addresses and
// MMA descriptors in uniform registers.
FAE_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

FAE_DEVICE bool is_elected_lane() { return cute::elect_one_sync(); }

// One arrival for the whole warp, after what all its lanes did before. It is predicated: a
// branch at the end of a loop's body would make ptxas take the whole loop for divergent.
FAE_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
          "r"(cute::cast_smem_ptr_to_uint(&barrier))
      : "memory");
}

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

// Hardware barriers for whole warps. Number 0 belongs to __syncthreads.
struct NamedBarrier {
  int id;
  int threads;

  FAE_DEVICE void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }
  FAE_DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }
  FAE_DEVICE bool all(bool mine) const {
    int result;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.and.pred p, %1, %2, p; "
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(id), "r"(threads), "r"(int(mine))
        : "memory");
    return __all_sync(kWholeWarp, result);  // or ptxas takes the result for divergent
  }
};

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
