// Launches the Hopper backward kernel that suits the head size: one_cta/ up to 128, two_cta/ above.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/backward/one_cta/kernel.cuh"
#include "kernels/sm90/backward/two_cta/kernel.cuh"

namespace fae::sm90 {

template <auto kKernel, class Block>
cudaError_t launch_blocks(BackwardParams const& params, cudaStream_t stream) {
  typename Block::Maps maps;
  for (cudaError_t const error : maps.init(params)) {
    if (error) return error;
  }
  return launch<kKernel>({.blocks = dim3(Block::kPerItem * params.schedule.blocks),
                          .threads = Block::kThreads,
                          .smem_bytes = sizeof(typename Block::Shared),
                          .cluster_blocks = Block::kPerItem,
                          .overlap = params.overlap_launches},
                         stream, params, maps);
}

template <class Row>
cudaError_t launch_backward(BackwardParams const& params, cudaStream_t stream) {
  if constexpr (is_wide_head(Row::kHeadDim)) {
    return launch_blocks<wide_backward<Row>, WideBlock<Row>>(params, stream);
  } else {
    return launch_blocks<backward<Row>, BackwardBlock<Row>>(params, stream);
  }
}

}  // namespace fae::sm90
