// Waiting: for another block, for the kernel before, or for anything that could hang.
#pragma once

#include "common/util/math.h"

namespace fae {

// Every spin goes through here. A FAE_DEBUG build traps after some seconds rather than hang.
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

// Blocks take turns at a tile of dq through a counter in global memory. One thread calls these;
// a barrier must order the other threads' additions after the first and before the second.
FAE_DEVICE void semaphore_wait(int const* counter, int turn) {
  spin_until([&] {
    int now;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    return now >= turn;
  });
}

FAE_DEVICE void semaphore_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// With ForwardParams::use_pdl a kernel may start before the one ahead of it has ended.

FAE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// It starts once every block has called this, or ended.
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

// A later kernel of a call may instead read the inputs after this, since the first has waited for
// them. It must still wait before it ends, or the kernel after it would wait for too little.
FAE_DEVICE void see_inputs() { __threadfence(); }

}  // namespace fae
