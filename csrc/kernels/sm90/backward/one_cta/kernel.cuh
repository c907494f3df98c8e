// The Hopper backward kernel for head sizes up to 128. Larger ones take ../two_cta/kernel.cuh.
//
// As in FlashAttention 3, the kernel is warp-specialised, with one producer warpgroup and two
// consumer warpgroups. It is persistent, with one CTA per SM. A work tile is a tile of 128 keys, of
// which each consumer takes 64. K and V stay in shared memory, and dK and dV in registers, while
// the query tiles of all heads of the GQA group stream past (schedule/backward_loop.h). Step j,
// with ' for transposed:
//
//   tensor cores  | S'=K Q' | dP'=V dO' |        | dQ=dS K of step j-1 | dV+=P' dO | dK+=dS' Q |
//   consumer                       | P', dS'     |                     | stage dQ              |
//
// dQ sums over all 128 keys, so the consumers exchange dS' through shared memory. Because dQ is
// computed one step late, they need not run in lockstep: they drift apart until the MMAs of one
// fill the gaps of the other. A consumer skips the query tiles that see none of its keys. The next
// work tile's first loads overlap the last steps of this one, and if K has two stages, its first
// step also computes this one's last dQ.
//
// Of the producer warpgroup, warp 0 fetches work and loads tiles (producer.cuh). Warps 2 and 3 are
// the epilogue warps, one for each consumer, which move dQ, dK and dV to global memory
// (epilogue.cuh). Warp 1 releases the dQ semaphores, which order the key tiles' writes
// (schedule/dq_order.h).
//
//   pipeline    written by           read by             a stage is free again when
//   work        the load warp        all other warps     they are done with the work tile
//   q           the load warp        both consumers      the step is done
//   k           the load warp        both consumers      the work tile's last dQ is done
//   v           the load warp        both consumers      the work tile's last dP is done
//   epilogue    one consumer         its epilogue warp   the bulk copy has read it
//   dq_acc      an epilogue warp     its consumer        that of `epilogue` is
//   dq_written  both epilogue warps  the semaphore warp  the dQ semaphore is released
//
// A stage of `q` also holds dO, the lse, delta and the bias.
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
