// Launches the Hopper backward kernel that suits the head size: one_cta/ up to 128, two_cta/ above.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/backward/one_cta/kernel.cuh"
#include "kernels/sm90/backward/two_cta/kernel.cuh"

namespace fae::sm90 {

// Encodes the TMA descriptors, and launches the schedule's persistent CTAs, or clusters of them.
template <auto kKernel, class Config>
cudaError_t launch_persistent(BackwardParams const& params, cudaStream_t stream) {
  typename Config::Maps maps;
  for (cudaError_t const error : maps.init(params)) {
    if (error) return error;
  }
  return launch<kKernel>({.grid = dim3(Config::kCtasPerWorkTile * params.schedule.ctas),
                          .threads = Config::kThreads,
                          .smem_bytes = sizeof(typename Config::SharedStorage),
                          .cluster_size = Config::kCtasPerWorkTile,
                          .use_pdl = params.use_pdl},
                         stream, params, maps);
}

template <class Cfg>
cudaError_t launch_backward(BackwardParams const& params, cudaStream_t stream) {
  if constexpr (Cfg::kCtasPerTile == 2) {
    return launch_persistent<backward_two_cta<Cfg>, TwoCtaConfig<Cfg>>(params, stream);
  } else {
    return launch_persistent<backward<Cfg>, BackwardConfig<Cfg>>(params, stream);
  }
}

}  // namespace fae::sm90
