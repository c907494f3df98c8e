// The Hopper kernel for the lse of e4m3 queries. The FP8 tensor cores keep only about 14 bits of a
// sum, which is too coarse for the lse. So this kernel runs beside the FP8 one, and computes QK
// again on the 16-bit tensor cores, for which every e4m3 value is exact. It reads no V.
//
// It takes the same work tiles. One producer warp loads Q and K, and the other three widen each
// tile of K to fp16. A consumer warpgroup for each 64 query rows widens its own Q, into registers.
// One consumer's exponentials overlap another's MMAs, and ping-pong gains nothing (H200):
//
//   consumer 0   | QK 0 | exp 0        | QK 1 | exp 1        |
//   consumer 1          | QK 0 | exp 0        | QK 1 | exp 1        |
//   consumer 2                 | QK 0 | exp 0        | QK 1 | exp 1        |
//
// At head size 128 the MMAs set the pace: without its exponentials the kernel still takes about
// three quarters of its time (H200).
//
//   pipeline  written by      read by          a stage is empty again when
//   work      load warp       all other warps  the work tile's lse is stored
//   q         load warp       one consumer     Q is in registers
//   raw       load warp       widening warps   the e4m3 tile of K has been widened
//   k         widening warps  all consumers    QK is done; the stage also holds the descales
#pragma once

#include "kernels/sm90/forward/fp8/lse/consumer.cuh"
#include "kernels/sm90/forward/fp8/lse/producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(LseConfig<Cfg>::kThreads, 1)
    fp8_lse(__grid_constant__ InferenceParams const params,
            __grid_constant__ typename LseConfig<Cfg>::Maps const maps) {
  using Config = LseConfig<Cfg>;
  auto& shared = start_cta<typename Config::SharedStorage>(params.schedule, params.is_cache);
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    LseProducer<Cfg> const producer = {params, maps, shared};
    if (warp == 0) {
      producer.load_q_and_k();
    } else {
      producer.widen_k(warp - 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    LseConsumer<Cfg>(params, shared, warp - kWarpgroupWarps).run();
  }
}

template <class Cfg>
cudaError_t launch_lse(InferenceParams params, cudaStream_t stream) {
  params.schedule.multicast = false;  // the work tiles of the FP8 kernel's clusters run singly here
  typename LseConfig<Cfg>::Maps maps = {};
  if (cudaError_t const error = params.is_cache ? maps.init_for_cache(params) : maps.init(params)) {
    return error;
  }
  return launch<fp8_lse<Cfg>>(launch_shape_of<LseConfig<Cfg>>(params), stream, params, maps);
}

}  // namespace fae::sm90
