// Synchronisation beyond one CTA: semaphores in global memory, and programmatic dependent launch
// (PDL) between kernels. Also the one spin loop that all waits share.
#pragma once

#include "common/util/math.h"

namespace fae {

// Every spin goes through here, so that a FAE_DEBUG build traps after some seconds rather than
// hang.
template <class Ready>
FAE_DEVICE void spin_until(Ready ready) {
#ifdef FAE_DEBUG
  constexpr int64_t kPatienceCycles = int64_t(1) << 33;
  if (ready()) return;
  int64_t const start = clock64();
  while (!ready()) {
    if (clock64() - start > kPatienceCycles) __trap();
  }
#else
  while (!ready()) {
  }
#endif
}

// A semaphore is a counter in global memory that orders the CTAs which write one tile of dQ. A CTA
// waits until the counter has reached its rank, writes, and increments the counter. One thread
// calls these two, so a barrier must order the other threads' writes after the wait and before the
// release.
FAE_DEVICE void semaphore_wait(int const* counter, int rank) {
  spin_until([&] {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count >= rank;
  });
}

FAE_DEVICE void semaphore_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// The same two for a count that could overflow an int.
FAE_DEVICE void semaphore_wait(LongCount const* counter, LongCount rank) {
  spin_until([&] {
    LongCount count;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
    return count >= rank;
  });
}

FAE_DEVICE void semaphore_release(LongCount* counter, LongCount increment) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(increment)
               : "memory");
}

// PDL (sm90 and later, with LaunchShape::use_pdl) lets a kernel start before the one ahead of it in
// the stream has ended, which hides the launch and the prologue.

// Returns once the earlier kernel has ended and its writes are visible.
FAE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every CTA of this one has called this function, or ended.
FAE_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Most kernels call this before they touch global memory.
FAE_DEVICE void pdl_wait_and_launch_dependents() {
  pdl_wait();
  pdl_launch_dependents();
}

// A kernel that is not the first of its call may read the call's inputs after this, without
// pdl_wait, since the first kernel has waited for them. It must still call pdl_wait before it ends,
// or the kernel after it could start to read results that are not finished.
FAE_DEVICE void see_inputs() { __threadfence(); }

}  // namespace fae
