// Blackwell's tensor cores, its tensor memory and its arithmetic on pairs of floats. Whole warps
// call all of these.
//
// The namespace `hw` holds all that the kernel does which a Hopper GPU cannot, and all that it
// waits for. The tests put a model of this header first on the include path, and so run the same
// kernel without a Blackwell GPU. See docs/blackwell.md.
//
// Tensor memory has 128 lanes of 512 columns of 32 bits, and an address is lane << 16 | column.
// Warp w reaches the 32 lanes from 32 * (w % 4) on, one for each of its threads.
#pragma once

#include <cute/arch/copy_sm100.hpp>
#include <utility>

#include "common/pipeline/tma.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm100/descriptors.h"

namespace fae::sm100::hw {

// As on Hopper. The model's versions can dawdle, or leave out a wait.
using fae::fence_async_proxy;
using fae::launch;
using fae::PipelineState;
using fae::wait_bulk_reads;

// With bit 85 of a map set, Blackwell's TMA may touch any of the 128 KB after the tensor's start
// when a box is out of bounds. The driver sets it for a map that looks large, as all ours do, and a
// small tensor can then fault. Clearing it is the remedy in NVIDIA's driver release notes.
inline void confine(CUtensorMap& map) { map.opaque[85 / 64] &= ~(uint64_t(1) << 85 % 64); }

// The model can replace this threshold, to count what it saves.
FAE_DEVICE constexpr float rescale_threshold(float log2) { return log2; }

// The model does the tensor cores' work in a warp that the kernel has no use for.
FAE_DEVICE void run_spare_warp() {}

// By a whole warpgroup.
template <int kCount>
FAE_DEVICE void keep_registers() {
  cutlass::arch::warpgroup_reg_dealloc<kCount>();
}
template <int kCount>
FAE_DEVICE void take_registers() {
  cutlass::arch::warpgroup_reg_alloc<kCount>();
}

// One warp allocates, once, and frees before the block ends. `address` is in shared memory.
FAE_DEVICE void allocate(uint32_t& address, int cols) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   cute::cast_smem_ptr_to_uint(&address)),
               "r"(cols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

FAE_DEVICE void deallocate(uint32_t address, int cols) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(cols)
               : "memory");
}

// A barrier orders uses of tensor memory only if the warp that arrives has called the first of
// these, and the warp that waits then calls the second.
FAE_DEVICE void fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
FAE_DEVICE void fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

#define FAE_MMA(kind, a_text, a_operand)                                                        \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %4, 0; tcgen05.mma.cta_group::1.kind::" kind \
               " [%0], " a_text ", %2, %3, add; }" ::"r"(sum),                                  \
               a_operand, "l"(b), "r"(instruction), "r"(int(adds))                              \
               : "memory")

// Starts `sum = a b` or `sum += a b`. A 64-bit `a` is a descriptor, and a 32-bit one an address in
// tensor memory. The same lane is elected each time, so `commit` covers all of a warp's MMAs.
template <Element kElement, class A>
FAE_DEVICE void start_mma(uint32_t sum, A a, uint64_t b, uint32_t instruction, bool adds) {
  if (!is_elected_lane()) return;
  if constexpr (kElement == Element::e4m3) {
    if constexpr (sizeof(A) == 8) FAE_MMA("f8f6f4", "%1", "l"(a));
    if constexpr (sizeof(A) == 4) FAE_MMA("f8f6f4", "[%1]", "r"(a));
  } else {
    if constexpr (sizeof(A) == 8) FAE_MMA("f16", "%1", "l"(a));
    if constexpr (sizeof(A) == 4) FAE_MMA("f16", "[%1]", "r"(a));
  }
}

#undef FAE_MMA

// One arrival, when all the MMAs started so far have ended. It includes fence_before_sync().
FAE_DEVICE void commit(Barrier& barrier) {
  if (!is_elected_lane()) return;
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   cute::cast_smem_ptr_to_uint(&barrier))
               : "memory");
}

// Neighbouring columns of a thread's lane.
template <int kCount>
struct Cells {
  uint32_t v[kCount];
};

// `cells` may be used after wait_loads(cells).
FAE_DEVICE void start_load(uint32_t address, Cells<32>& cells) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    cute::SM100::TMEM::LOAD::SM100_TMEM_LOAD_32dp32b32x::copy(address, cells.v[kIndex]...);
  }(std::make_index_sequence<32>{});
}

template <int kLoads>
FAE_DEVICE void wait_loads(Cells<32> (&loads)[kLoads]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  // Or the compiler could move a use of the registers above the wait.
#pragma unroll
  for (int i = 0; i < 32 * kLoads; ++i) asm volatile("" : "+r"(loads[i / 32].v[i % 32]));
}

template <int kCount>
FAE_DEVICE void start_store(uint32_t address, Cells<kCount> const& cells) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32);
  using namespace cute::SM100::TMEM::STORE;
  using Atom = std::conditional_t<
      kCount == 8, SM100_TMEM_STORE_32dp32b8x,
      std::conditional_t<kCount == 16, SM100_TMEM_STORE_32dp32b16x, SM100_TMEM_STORE_32dp32b32x>>;
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Atom::copy(cells.v[kIndex]..., address);
  }(std::make_index_sequence<kCount>{});
}

FAE_DEVICE void wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Each is one instruction.
FAE_DEVICE float2 add(float2 a, float2 b) { return __fadd2_rn(a, b); }
FAE_DEVICE float2 add_rounding_down(float2 a, float2 b) { return __fadd2_rd(a, b); }
FAE_DEVICE float2 multiply(float2 a, float2 b) { return __fmul2_rn(a, b); }
FAE_DEVICE float2 multiply_add(float2 a, float2 b, float2 c) { return __ffma2_rn(a, b, c); }

}  // namespace fae::sm100::hw
