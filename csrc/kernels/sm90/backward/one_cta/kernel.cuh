// The Hopper backward kernel: one persistent block per SM, with a warpgroup that copies and two
// that compute. An item is a tile of keys. K and V stay in shared memory, and dK and dV in
// registers, while the query tiles of all the group's heads stream past (schedule/backward_loop.h).
// Step j, with ' for transposed:
//
//   tensor cores  | S'=K Q' | dP'=V dO' |        | dQ=dS K of step j-1 | dV+=P' dO | dK+=dS' Q |
//   math group                     | P', dS'     |                     | hand over dQ          |
//
// dQ sums over all the tile's keys, so the groups exchange dS' through shared memory. Since it
// comes a step late, they need not meet: they drift apart until one's MMAs fill the other's gaps.
// A group skips the queries that see none of its keys. The next item's first tiles load during the
// last steps of this one, and if K has two stages, its first step takes this one's last dQ.
//
//   ring    written by          read by            a stage is free again when
//   feed    the loading warp    all other warps    they are done with the item
//   q       the loading warp    both math groups   the step is done (also dO and the statistics)
//   k       the loading warp    both math groups   the item's last dQ is done
//   v       the loading warp    both math groups   the item's last dP is done
//   out     one math group      its outbox warp    the bulk copy has read it
//   sum     an outbox warp      its math group     that of `out` is
//   added   both outbox warps   the ending warp    the turn at dq is ended
//
// Heads wider than 128 take sm90/backward/two_cta/kernel.cuh.
#pragma once

#include "kernels/sm90/backward/one_cta/consumer.cuh"
#include "kernels/sm90/backward/one_cta/epilogue.cuh"
#include "kernels/sm90/backward/one_cta/producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(BackwardConfig<Cfg>::kThreads, 1)
    backward(__grid_constant__ BackwardParams const params,
             __grid_constant__ typename BackwardConfig<Cfg>::Maps const maps) {
  auto& shared = start_cta<typename BackwardConfig<Cfg>::SharedStorage>(params.schedule);
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<BackwardConfig<Cfg>::kProducerRegisters>();
    if (warp == 0) BackwardProducer<Cfg>(params, maps, shared).run();
    if (warp == 1) release_semaphores<Cfg>(params, shared);
    if (warp >= 2) BackwardEpilogue<Cfg>(params, maps, shared, warp - 2).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<BackwardConfig<Cfg>::kConsumerRegisters>();
    BackwardConsumer<Cfg>(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace fae::sm90
