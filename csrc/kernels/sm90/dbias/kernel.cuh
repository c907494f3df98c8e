// The Hopper kernel for the gradient of attn_bias. That gradient is dS, summed along the axes over
// which the bias is broadcast, which here may be the batch and the heads. A CTA keeps a tile of the
// sum in registers, and each step (attention/dbias_steps.cuh) recomputes one term.
//
// The kernel is warp-specialised and persistent. Each of its two consumers takes 64 queries, and
// the MMAs of one fill the gaps of the other. A step, with ' for transposed:
//
//   tensor cores  | S = Q K' | dP = dO V'    |
//   consumer      | the mask | bias, log2(P) | release | sum += P * (dP - delta) |
//
// The loads from L2 limit the speed. Tiles of dbias that follow each other along the keys have the
// same queries, so Q and dO are loaded only if none of their stages holds them already.
//
// There is one pipeline, with a stage for each step. A step's release frees all that it has read:
//
//   buffer       producer warp   signals     is written after the release of
//   the step     0               full        the step that last had this stage
//   Q, dO        0               full        the last step that read these stages
//   K, V         1               full        the step that last had this stage
//   bias         1               bias_full   the step before, if a new tile of dbias begins
//   lse, delta   2 or 3          full        the step that last had this stage
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/dbias/consumer.cuh"
#include "kernels/sm90/dbias/producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(DbiasConfig<Cfg>::kThreads, 1)
    dbias_kernel(__grid_constant__ BackwardParams const params,
                 __grid_constant__ typename DbiasConfig<Cfg>::Maps const maps) {
  using Config = DbiasConfig<Cfg>;
  auto& shared = start_cta<typename Config::SharedStorage>(Schedule{});  // without a cluster
  int const warp = uniform_by_reduction(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    DbiasProducer<Cfg> producer(params, maps, shared);
    if (warp == 0) {
      producer.load_queries();
    } else if (warp == 1) {
      producer.load_keys_and_bias();
    } else {
      producer.load_stats(warp - 2);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    DbiasConsumer<Cfg>(params, shared, warp - kWarpgroupWarps).run();
  }
}

template <class Cfg>
cudaError_t launch_dbias(BackwardParams const& params, cudaStream_t stream) {
  using Config = DbiasConfig<Cfg>;
  typename Config::Maps maps;
  for (cudaError_t const error : maps.init(params)) {
    if (error) return error;
  }
  DbiasSchedule const& schedule = params.dbias.schedule;
  return launch<dbias_kernel<Cfg>>(
      {.grid = dim3(min(schedule.work_tiles_per_split() * schedule.splits, schedule.resident_ctas)),
       .threads = Config::kThreads,
       .smem_bytes = sizeof(typename Config::SharedStorage),
       .use_pdl = params.use_pdl},
      stream, params, maps);
}

}  // namespace fae::sm90
