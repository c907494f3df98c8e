// Blackwell's instructions: the tcgen05 MMAs, tensor memory (TMEM), and arithmetic on pairs of
// floats. A whole warp must call each function.
//
// The namespace `hw` holds everything that the kernel does and a Hopper GPU cannot, and every wait
// and fence of the kernel. The tests put an emulator of this header (tests/sm100/model) first on
// the include path, and so run the same kernel without a Blackwell GPU. See docs/blackwell.md.
//
// TMEM has 128 lanes of 512 columns of 32-bit cells, and an address is lane << 16 | column. Warp w
// can access the 32 lanes from 32 * (w % 4) on, one for each of its threads.
#pragma once

#include <cute/arch/copy_sm100.hpp>
#include <utility>

#include "common/pipeline/tma.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm100/descriptors.h"

namespace fae::sm100::hw {

// These are the same as on Hopper. The kernel calls them through `hw` so that the emulator can add
// delays, or leave out a wait.
using fae::fence_async_proxy;
using fae::launch;
using fae::PipelineState;
using fae::wait_bulk_reads;

// With bit 85 of a tensor map set, Blackwell's TMA may touch any of the 128 KB after the tensor's
// start when a box is out of bounds. The driver sets the bit for a map that looks large, as all
// ours do, and a small tensor can then fault. Clearing the bit is the remedy in NVIDIA's driver
// release notes.
inline void confine_to_tensor(CUtensorMap& map) {
  map.opaque[85 / 64] &= ~(uint64_t(1) << 85 % 64);
}

// The emulator can replace the threshold of conditional rescaling, to count the rescales that it
// saves.
FAE_DEVICE constexpr float rescale_threshold(float log2) { return log2; }

// The kernel has no work for this warp. The emulator uses it to stand in for the tensor cores.
FAE_DEVICE void run_empty_warp() {}

// setmaxnreg, which a whole warpgroup must call.
template <int kCount>
FAE_DEVICE void reg_dealloc() {
  cutlass::arch::warpgroup_reg_dealloc<kCount>();
}
template <int kCount>
FAE_DEVICE void reg_alloc() {
  cutlass::arch::warpgroup_reg_alloc<kCount>();
}

// One warp allocates TMEM, once, and frees it before the CTA exits. `address` receives the result
// and must be in shared memory.
FAE_DEVICE void tmem_alloc(uint32_t& address, int cols) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   cute::cast_smem_ptr_to_uint(&address)),
               "r"(cols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

FAE_DEVICE void tmem_dealloc(uint32_t address, int cols) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(cols)
               : "memory");
}

// A barrier orders accesses to TMEM only if the arriving warp calls the first of these fences
// before it, and the waiting warp calls the second after it.
FAE_DEVICE void fence_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
FAE_DEVICE void fence_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

#define FAE_MMA(kind, a_text, a_operand)                                                        \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %4, 0; tcgen05.mma.cta_group::1.kind::" kind \
               " [%0], " a_text ", %2, %3, add; }" ::"r"(accumulator),                          \
               a_operand, "l"(b), "r"(instruction), "r"(int(accumulate))                        \
               : "memory")

// Issues `accumulator = a b` or `accumulator += a b`. A 64-bit `a` is a shared-memory descriptor,
// and a 32-bit `a` is a TMEM address. The same lane is elected each time, so `commit` covers all of
// a warp's MMAs.
template <Element kElement, class A>
FAE_DEVICE void mma_issue(uint32_t accumulator, A a, uint64_t b, uint32_t instruction,
                          bool accumulate) {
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

// Arrives once on `barrier` when all the MMAs issued so far have finished. This implies
// fence_before_thread_sync().
FAE_DEVICE void commit(Barrier& barrier) {
  if (!is_elected_lane()) return;
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   cute::cast_smem_ptr_to_uint(&barrier))
               : "memory");
}

// Consecutive columns of a thread's TMEM lane, in registers.
template <int kCount>
struct TmemCells {
  uint32_t v[kCount];
};

// The load is asynchronous: `cells` may be read only after wait_loads.
FAE_DEVICE void tmem_load(uint32_t address, TmemCells<32>& cells) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    cute::SM100::TMEM::LOAD::SM100_TMEM_LOAD_32dp32b32x::copy(address, cells.v[kIndex]...);
  }(std::make_index_sequence<32>{});
}

template <int kLoads>
FAE_DEVICE void wait_loads(TmemCells<32> (&loads)[kLoads]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  // This fence keeps the compiler from moving a use of the registers above the wait.
#pragma unroll
  for (int i = 0; i < 32 * kLoads; ++i) asm volatile("" : "+r"(loads[i / 32].v[i % 32]));
}

template <int kCount>
FAE_DEVICE void tmem_store(uint32_t address, TmemCells<kCount> const& cells) {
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

// Packed fp32 arithmetic. Each function is one instruction.
FAE_DEVICE float2 add(float2 a, float2 b) { return __fadd2_rn(a, b); }
FAE_DEVICE float2 add_rounding_down(float2 a, float2 b) { return __fadd2_rd(a, b); }
FAE_DEVICE float2 multiply(float2 a, float2 b) { return __fmul2_rn(a, b); }
FAE_DEVICE float2 multiply_add(float2 a, float2 b, float2 c) { return __ffma2_rn(a, b, c); }

}  // namespace fae::sm100::hw
