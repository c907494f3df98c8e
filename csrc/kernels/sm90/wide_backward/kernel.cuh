// The Hopper backward kernel for head sizes over 256. Read schedule/rounds.h first: it divides the
// pass into work tiles, each of which is an ordinary GEMM or two.
//
// The kernel is warp-specialised and persistent. One producer warp fetches the work tiles and loads
// their operands by TMA, and two consumer warpgroups each take 64 rows. With ' for transposed:
//
//   a tile of scores       | S' = K Q' | dP' = V dO' | P' and dS', stored in the slot |
//   a tile of a gradient   | dV = P' dO, dK = dS' Q or dQ = dS K | added to its fp32 sum |
//
// The producer runs ahead into the next work tile during an epilogue, but not into the next phase.
//
//   pipeline   written by     read by          a stage is free again when
//   work       the producer   both consumers   the work tile's results are written
//   operands   the producer   both consumers   the step's MMAs have finished
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/wide_backward/consumer.cuh"
#include "kernels/sm90/wide_backward/producer.cuh"

namespace fae::sm90 {
namespace wide_backward {

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(__grid_constant__ BackwardParams const params, __grid_constant__ Maps const maps) {
  static_assert(Cfg::kTileQ == kTileRows && Cfg::kTileKv == kTileRows);
  auto& shared = start_cta<SharedStorage>(Schedule{});  // without a cluster
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<104>();
    if (warp == 0) Producer(params, maps, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<200>();
    Consumer<Cfg::kDType>(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace wide_backward

template <class Cfg>
cudaError_t launch_wide_backward(BackwardParams const& params, cudaStream_t stream) {
  wide_backward::Maps maps;
  for (cudaError_t const error : maps.init(params)) {
    if (error) return error;
  }
  if (cudaError_t const error = wide_backward::clear_sums(params, stream)) return error;
  return launch<wide_backward::kernel<Cfg>>({.grid = dim3(params.rounds.ctas),
                                             .threads = wide_backward::kThreads,
                                             .smem_bytes = sizeof(wide_backward::SharedStorage)},
                                            stream, params, maps);
}

}  // namespace fae::sm90
