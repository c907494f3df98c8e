// The Hopper forward kernel for wide heads: head sizes up to 512, absorbed MLA and sparse
// attention. It is persistent and warp-specialised, and runs the schedule of the prefill kernel,
// split-KV included. A work tile has 64 rows, which interleave the heads of a GQA group.
//
// The 512 columns of O do not fit the registers of one warpgroup. So two consumers have the same
// rows, and half of the columns each. Only the QK consumer computes S and P. The PV consumer gets P
// from it (mailbox.cuh), and holds its product back until the next softmax, which would otherwise
// leave the tensor cores idle. With PV' for the second half of the columns:
//
//   tensor cores  | QK 1      | PV' 0     | PV 1 | QK 2      | PV' 1     | PV 2 | QK 3 ...
//   QK consumer               | softmax 1 |                  | softmax 2 |
//
// Q and only two tiles of 64 keys fill the shared memory: one of K and one of V, or in MLA two of
// the cache's rows, which serve as both. So the loads work in four slices of columns, each of which
// is loaded again as soon as its last MMA is done:
//
//   pipeline      written by  a stage is empty again when
//   work          warp 0      each warp has finished the work tile
//   q             producer    the work tile's last QK is done (the PV consumer loads the first)
//   k, each slice producer    that slice's QK is done
//   v, 0 and 1    producer    that slice's PV is done
//   v, 2 and 3    producer    that slice's PV' is done
//
// With 64 rows, a CTA does only 64 to 120 FLOP for each byte of K and V. So a cluster of two CTAs
// takes neighbouring work tiles, and reads their keys from DRAM once. Where TMA loads them, it also
// shares each load by multicast.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/wide/producer.cuh"
#include "kernels/sm90/wide/pv_consumer.cuh"
#include "kernels/sm90/wide/qk_consumer.cuh"

namespace fae::sm90 {
namespace wide {

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    forward(__grid_constant__ InferenceParams const params,
            __grid_constant__ typename Config<Cfg>::Maps const maps) {
  auto& shared = init_cta<typename Config<Cfg>::SharedStorage>(params.schedule, maps.go_by_rows());
  int const warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  int const warp = uniform(threadIdx.x / 32 % kWarpgroupWarps);
  EarlierSegments earlier;
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<Config<Cfg>::kProducerRegisters>();
    start_prefill_warp(params.schedule, warp == 0);
    Producer<Cfg>(params, maps, shared, warp).run();
  } else if (warpgroup == 1) {
    cutlass::arch::warpgroup_reg_alloc<Config<Cfg>::kQkRegisters>();
    pdl_wait();
    QkConsumer<Cfg>(params, shared, warp, maps.go_by_rows()).run(earlier);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config<Cfg>::kPvRegisters>();
    pdl_wait();
    PvConsumer<Cfg>(params, shared, warp, maps.go_by_rows()).run(earlier);
  }
}

}  // namespace wide

template <class Cfg>
cudaError_t launch_wide(InferenceParams params, cudaStream_t stream) {
  using Config = wide::Config<Cfg>;
  // Without rotary channels, q reads as zeros. K must still be a tensor, so V stands in for it.
  if (params.k.cols == 0) {
    params.k = params.v;
    params.k_pages = params.v_pages;
  }
  typename Config::Maps maps = {};
  if (cudaError_t const error = maps.init(params)) return error;
  return launch<wide::forward<Cfg>>({.grid = dim3(params.schedule.ctas),
                                     .threads = wide::kThreads,
                                     .smem_bytes = sizeof(typename Config::SharedStorage),
                                     .cluster_size = params.schedule.multicast ? 2 : 1,
                                     .use_pdl = params.use_pdl},
                                    stream, params, maps);
}

}  // namespace fae::sm90
