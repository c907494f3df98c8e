// The Hopper backward kernel for heads wider than 128, where a block's registers hold dK and dV of
// only 64 keys. Adding dQ to global memory for so few keys would take longer than the MMAs. So two
// blocks form a cluster, and share an item of 128 keys: each sends its dS' to the other, and
// computes half the columns of dQ over all the keys. Within a block the math groups divide the
// products, not the keys, which keeps the MMAs wide. Step j, with ' for transposed:
//
//   value group  | S'=K Q' | P' | dQ of step j-1 | dV+=P' dO, add dQ |
//   key group         | dP'=V dO' | dS' | dQ of step j-1 | dK+=dS' Q, send dS', add dQ |
//
//   ring      written by          read by           a stage is free again when
//   feed      the query warp      all other warps   dK and dV are stored
//   q         the query warp      both groups       dK is done (it also holds the statistics)
//   dout      the query warp      both groups       dP and dV are done
//   k         the key warp        both groups       the item's last dQ is done
//   v         the key warp        the key group     the item's last step is done
//   weights   the value group     the key group     dS is computed
//   dscores   both key groups     both groups       the next step's have come
//   dq_done   the value group     the key group     that has sent the next dS
//   turn      the awaiting warp   both groups       the ending warp has ended the turn
//   added     both groups         the ending warp   that of `turn` is
#pragma once

#include "kernels/sm90/backward/two_cta/consumer_dk.cuh"
#include "kernels/sm90/backward/two_cta/consumer_dv.cuh"
#include "kernels/sm90/backward/two_cta/producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(TwoCtaConfig<Cfg>::kThreads, 1)
    backward_two_cta(__grid_constant__ BackwardParams const params,
                     __grid_constant__ typename TwoCtaConfig<Cfg>::Maps const maps) {
  auto& shared = start_cta<typename TwoCtaConfig<Cfg>::SharedStorage>(params.schedule);
  cute::cluster_sync();
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    TwoCtaProducer<Cfg> const producer = {params, maps, shared};
    if (warp == 0) producer.load_queries();
    if (warp == 1) producer.load_keys();
    if (warp == 2) producer.acquire_semaphores();
    if (warp == 3) producer.release_semaphores();
  } else if (warp < 2 * kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    ConsumerDv<Cfg>(params, shared, warp % kWarpgroupWarps).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    ConsumerDk<Cfg>(params, shared, warp % kWarpgroupWarps).run();
  }
  cute::cluster_sync();  // nothing is then on its way between the blocks
}

}  // namespace fae::sm90
