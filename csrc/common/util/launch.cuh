// The one way in which kernels are launched, with large shared memory, clusters and programmatic
// dependent launch (PDL) as options.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace fae {

struct LaunchShape {
  dim3 grid;
  int threads;
  int smem_bytes = 0;
  int cluster_size = 1;
  bool use_pdl = false;       // only for kernels that call pdl_wait() (ptx/sync.cuh)
  int unused_smem_bytes = 0;  // what other launches of the kernel may take beyond `smem_bytes`
};

inline constexpr uint64_t kNoContext = 0;

// A number that only the current context has ever had. A device number would not do, since a device
// may have several contexts, and nor would a CUcontext, which stays the same over a device reset.
inline uint64_t current_context() {
  // The function is looked up at run time, so that the library loads on a machine without a driver.
  static auto const get_id = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetId", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuCtxGetId_v12000>(function);
  }();
  unsigned long long id;
  return get_id && get_id(nullptr, &id) == CUDA_SUCCESS ? id + 1 : kNoContext;
}

// More than 48 KB of shared memory must be requested, once per kernel and context. A small cache
// remembers the contexts that have done so. Contexts that collide in the cache merely request it
// again, as does a new thread, which has no context yet.
template <auto kKernel>
cudaError_t allow_shared_memory(int bytes) {
  constexpr int kEntries = 32;
  static std::atomic<uint64_t> allowed_contexts[kEntries] = {};
  uint64_t const context = current_context();
  std::atomic<uint64_t>& entry = allowed_contexts[context % kEntries];
  if (context != kNoContext && entry == context) return cudaSuccess;
  cudaError_t const error =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (error == cudaSuccess) entry = context;
  return error;
}

template <auto kKernel, class... Args>
cudaError_t launch(LaunchShape shape, cudaStream_t stream, Args const&... args) {
  if (shape.smem_bytes > 48 * 1024) {
    int const most = shape.smem_bytes + shape.unused_smem_bytes;
    if (cudaError_t const error = allow_shared_memory<kKernel>(most)) return error;
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.use_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster_size), 1, 1};
  }
  cudaLaunchConfig_t const config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = size_t(shape.smem_bytes),
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  return cudaLaunchKernelEx(&config, kKernel, args...);
}

}  // namespace fae
