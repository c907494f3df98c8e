// Ways to steer nvcc and ptxas. None of them changes a value: each makes the compiler keep an order
// or learn a fact that the speed of a kernel depends on. Each names the compiler that it was seen
// with, so that it can be tried again with a later one.
//
// An empty asm statement with "+r" operands is a compiler fence: the operands must exist in
// registers at that point, and the compiler forgets how they were computed. A fence that serves
// one place stays in that place, beside its reason.
#pragma once

#include "common/util/warp.cuh"

namespace fae {

// Keeps the compiler from taking a 64-bit sum apart. It would regroup the terms of an address, and
// either hoist more of them out of a loop than there are registers for, or recompute them all
// inside the loop. Seen with nvcc 13.0.
template <class T>
FAE_DEVICE T opaque(T value) {
  asm("" : "+l"(value));
  return value;
}

// A zero that is written here and no later. The compiler would put a plain zero between the
// following wgmma instructions, which serialises them. Seen with nvcc 13.0.
FAE_DEVICE uint32_t opaque_zero() {
  uint32_t zero;
  asm volatile("mov.b32 %0, 0;" : "=r"(zero));
  return zero;
}

// Keeps a local variable out of registers, by adding an offset that is 0 but is not known to be.
// Each call's address is another, so the compiler cannot hold on to what it has stored either.
template <class T>
FAE_DEVICE T& in_local_memory(T& variable) {
  size_t address = __cvta_generic_to_local(&variable) + 16 * (gridDim.z - 1);
  asm volatile("" : "+l"(address));
  return *static_cast<T*>(__cvta_local_to_generic(address));
}

// These two return a value that is already the same in all lanes of the warp. A shuffle or a
// reduction proves that to ptxas, which then keeps the addresses and MMA descriptors that derive
// from the value in uniform registers. Seen with nvcc 13.0.
FAE_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
FAE_DEVICE int uniform_by_reduction(int value) { return __reduce_max_sync(kWholeWarp, value); }

// Makes ptxas finish the arithmetic that `word` depends on before what follows. ptxas lifts a wait
// for wgmma above the arithmetic that was meant to overlap the MMAs, but it does not lift the wait
// above a store. This store never happens, since no grid is that deep. Seen with nvcc 13.0.
FAE_DEVICE void compute_now(uint32_t word) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %1, 0x7fff; @p st.volatile.shared.b32 [%1], %0; }" ::"r"(
          word),
      "r"(gridDim.z)
      : "memory");
}

// Runs `body` behind a branch. ptxas would predicate a short body, and the instructions then take
// their time even when the condition is false. It does not predicate a loop, and this one never
// repeats, since no grid is that deep. Seen with nvcc 13.0.
template <class Body>
FAE_DEVICE void if_rarely(bool condition, Body body) {
  if (__builtin_expect(!condition, true)) return;
#pragma unroll 1
  do {
    body();
  } while (gridDim.z == 0x7fff);
}

}  // namespace fae
