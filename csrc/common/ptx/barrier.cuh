// The hardware's barriers: mbarriers in shared memory, and named barriers.
#pragma once

#include <cutlass/arch/barrier.h>

#include "common/util/warp.cuh"

namespace fae {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kWarpgroupThreads = 128;  // a warpgroup
inline constexpr int kWarpgroupWarps = 4;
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
};

}  // namespace fae
