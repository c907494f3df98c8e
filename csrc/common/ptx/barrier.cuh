// The hardware's barriers for warp-specialised kernels (sm90 and later).
//
// An mbarrier is a word in shared memory. Its phase completes when it has counted its arrivals and
// the bytes that TMA was expected to bring, and any thread can wait for that. A named barrier is
// a __syncthreads for only some of a CTA's warps.
#pragma once

#include <cutlass/arch/barrier.h>

#include "common/ptx/workarounds.cuh"
#include "common/util/warp.cuh"

namespace fae {

using Barrier = cutlass::arch::ClusterTransactionBarrier;  // an mbarrier

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kMaxSmemBytes = 227 * 1024;  // of one CTA, on sm90 and sm100

// True in exactly one lane of the warp, and always the same one.
FAE_DEVICE bool is_elected_lane() { return cute::elect_one_sync(); }

// One arrival for the whole warp, ordered after what all its lanes did before. The arrival is
// predicated, because a branch at the end of a loop's body makes ptxas treat the whole loop as
// divergent. Seen with nvcc 13.0.
FAE_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
          "r"(cute::cast_smem_ptr_to_uint(&barrier))
      : "memory");
}

// The same if `condition` holds, still without a branch. `condition` is equal in all lanes.
FAE_DEVICE void arrive_as_warp_if(Barrier& barrier, bool condition) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p; "
      "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(cute::cast_smem_ptr_to_uint(&barrier)),
      "r"(int(condition))
      : "memory");
}

// One thread makes kCount arrivals with one instruction.
template <int kCount>
FAE_DEVICE void arrive_many(Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(&barrier)),
      "n"(kCount)
      : "memory");
}

// One arrival, made by the hardware once this thread's earlier cp.async copies have landed.
FAE_DEVICE void arrive_after_cp_async(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                   cute::cast_smem_ptr_to_uint(&barrier))
               : "memory");
}

// Whole warps take part, `threads` in all. Id 0 belongs to __syncthreads.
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
