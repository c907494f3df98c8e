// The Hopper backward kernel for head sizes above 128. ../one_cta/kernel.cuh is the simpler one,
// and best read first.
//
// At these sizes a CTA's registers hold dK and dV of only 64 keys, and adding dQ to global memory
// once for so few keys would take longer than the MMAs. So two CTAs form a cluster, and share a
// work tile of 128 keys. Each sends its dS' to the other through distributed shared memory, and
// computes half the columns of dQ over all 128 keys. Within a CTA the two consumer warpgroups
// divide the products, not the keys, which keeps the MMAs wide. Step j, with ' for transposed:
//
//   dV consumer  | S'=K Q' | P' | dQ of step j-1 | dV+=P' dO, add dQ |
//   dK consumer       | dP'=V dO' | dS' | dQ of step j-1 | dK+=dS' Q, send dS', add dQ |
//
// The four producer warps load the queries, load the keys, acquire the dQ semaphores and release
// them (producer.cuh).
//
//   pipeline    written by         read by           a stage is free again when
//   work        the query warp     all other warps   dK and dV are stored
//   q           the query warp     both consumers    dK is done (it also holds lse and delta)
//   dout        the query warp     both consumers    dP and dV are done
//   k           the key warp       both consumers    the work tile's last dQ is done
//   v           the key warp       the dK consumer   the work tile's last step is done
//   weights     the dV consumer    the dK consumer   dS is computed
//   dscores     both dK consumers  both consumers    the next step's dS has come
//   dq_done     the dV consumer    the dK consumer   the dK consumer has sent the next dS
//   semaphore   the acquire warp   both consumers    the release warp has released the semaphore
//   dq_written  both consumers     the release warp  that of `semaphore` is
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
  cute::cluster_sync();  // neither CTA may exit while a copy between them is in flight
}

}  // namespace fae::sm90
