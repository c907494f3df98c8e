// Instructions that move data, where CuTe has no wrapper or lacks the variant that we need.
// A uint32_t address is one in shared memory.
#pragma once

#include "common/util/warp.cuh"

namespace fae {

// cp.async (sm80 and later): a thread copies 16 bytes from global to shared memory in the
// background. Where the source does not exist, the thread reads nothing and writes zeros. The
// predicate is made inside each statement, since asm cannot take one as an operand.

// Also lets L2 prefetch the 128-byte line.
FAE_DEVICE void cp_async_or_zero(uint32_t to, void const* from, uint32_t exists) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; "
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(exists));
}

// With an L2 eviction policy in place of the prefetch.
FAE_DEVICE void cp_async_or_zero(uint32_t to, void const* from, uint32_t exists, uint64_t policy) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3; }" ::"r"(to),
      "l"(from), "r"(exists), "l"(policy));
}

// The source exists if `index` is below `end`. The compiler moves no memory access across this
// copy, so a thread may reuse a buffer that it has just read, without a barrier.
FAE_DEVICE void cp_async_if_below(uint32_t to, void const* from, int index, int end) {
  asm volatile(
      "{ .reg .pred zeros; setp.ge.s32 zeros, %2, %3; "
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(index), "r"(end)
      : "memory");
}

// Reads only the first `bytes`, from 0 to 16.
FAE_DEVICE void cp_async_first_bytes(uint32_t to, void const* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

FAE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Bulk copies (sm90 and later): one thread hands a contiguous range to the TMA unit.

// Adds floats in shared memory to those in global memory, as part of the thread's next bulk group.
FAE_DEVICE void bulk_reduce_add(float* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// `to` and the mbarrier that counts the bytes may lie in any CTA of the cluster.
FAE_DEVICE void bulk_copy_in_cluster(uint32_t to, uint32_t from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(to),
      "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Waits until all of the thread's committed bulk groups have reached global memory.
FAE_DEVICE void wait_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Proxy fences. TMA and the asynchronous MMAs reach memory through the "async proxy", which
// ordinary barriers do not order against ordinary loads and stores.

// Ordinary writes to shared memory need this before wgmma or a bulk copy reads them, and ordinary
// reads whose values are not yet used need it before a bulk copy overwrites them. The fence may
// stand on either side of the barrier between the two. It stalls a thread until the thread's own
// writes have landed.
FAE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders this thread's bulk copies against its ordinary accesses to global memory.
FAE_DEVICE void fence_bulk_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Four 8x8 matrices of 16-bit words between a warp's registers and shared memory. Each lane gives
// the address of one row.

FAE_DEVICE uint4 ldmatrix_transposed(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

FAE_DEVICE void stmatrix(uint32_t address, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Adds four floats to global memory, each atomically (sm90 and later).
FAE_DEVICE void red_add(float* to, float4 terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(terms.x),
               "f"(terms.y), "f"(terms.z), "f"(terms.w)
               : "memory");
}

// The L2 cache.

// For data that is read once: its lines are the first to be evicted.
FAE_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Loads from global memory without a branch. 16 bits land in the low half. Without the
// mov, ptxas takes the register's old value to be needed, and keeps it all through the kernel.
FAE_DEVICE uint32_t load_16_or_32_bits(void const* from, uint32_t is_32) {
  uint32_t bits;
  asm("{ .reg .pred wide; setp.ne.b32 wide, %2, 0; mov.b32 %0, 0; "
      "@wide ld.global.b32 %0, [%1]; @!wide ld.global.u16 %0, [%1]; }"
      : "=r"(bits)
      : "l"(from), "r"(is_32));
  return bits;
}

FAE_DEVICE void prefetch_line_l2(void const* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// sm90 and later.
FAE_DEVICE void bulk_prefetch_l2(void const* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

inline constexpr int kLineFloats = 32;

// Spares L2 the write-back of a line that nothing will read again. The line's contents are then
// undefined.
FAE_DEVICE void discard_line(float* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Called by a whole warp, whose lanes discard one line each.
template <int kFloats>
FAE_DEVICE void discard_lines(float* first) {
  static_assert(kFloats % kLineFloats == 0 && kFloats <= 32 * kLineFloats);
  if (int const at = kLineFloats * lane_index(); at < kFloats) discard_line(first + at);
}

}  // namespace fae
