// Launching a kernel.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace fae {

struct LaunchShape {
  dim3 blocks;
  int threads;
  int smem_bytes = 0;
  int cluster_blocks = 1;
  bool overlap = false;  // only for kernels that call wait_for_earlier_kernels()
};

// More than 48 KB of shared memory must be asked for, once per kernel and device.
template <auto kKernel>
cudaError_t allow_shared_memory(int bytes) {
  static std::atomic<uint64_t> allowed_devices = 0;
  int device;
  if (cudaError_t const error = cudaGetDevice(&device)) return error;
  uint64_t const bit = device < 64 ? uint64_t(1) << device : 0;
  if (allowed_devices & bit) return cudaSuccess;
  cudaError_t const error =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (error == cudaSuccess) allowed_devices |= bit;
  return error;
}

template <auto kKernel, class... Args>
cudaError_t launch(LaunchShape shape, cudaStream_t stream, Args const&... args) {
  if (shape.smem_bytes > 48 * 1024) {
    if (cudaError_t const error = allow_shared_memory<kKernel>(shape.smem_bytes)) return error;
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster_blocks), 1, 1};
  }
  cudaLaunchConfig_t const config = {.gridDim = shape.blocks,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = size_t(shape.smem_bytes),
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  return cudaLaunchKernelEx(&config, kKernel, args...);
}

}  // namespace fae
