// Streams, graphs and memory. Work is done when it is queued, so there is never any to wait for.
#include <cstring>
#include <utility>

#include "machine/global_memory.h"
#include "runtime/state.h"

namespace sim {
namespace {

CUstream_st& resolved(cudaStream_t stream) {
  bool const is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? state().default_stream : *stream;
}

CUgraph_st* graph_of(cudaGraphExec_t executable) {
  return reinterpret_cast<CUgraph_st*>(executable);
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  CUgraph_st* const capture = resolved(stream).capture;
  if (!capture) return guarded(cudaErrorLaunchFailure, work);
  capture->steps.push_back(std::move(work));
  return cudaSuccess;
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (resolved(stream).capture) return note_error(cudaErrorStreamCaptureUnsupported);
  return cudaDeviceSynchronize();
}

cudaError_t cudaDeviceSynchronize() {
  return state().fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (resolved(stream).capture) return note_error(cudaErrorIllegalState);
  resolved(stream).capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(resolved(stream).capture, nullptr);
  return *graph ? cudaSuccess : note_error(cudaErrorIllegalState);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = resolved(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long) {
  *copy = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(copy, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (auto const& step : graph_of(executable)->steps) {
    if (cudaError_t const error = enqueue(stream, step)) return error;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(graph_of(executable));
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = global_memory().allocate(bytes);
  return *memory ? cudaSuccess : note_error(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* memory) {
  return !memory || global_memory().free(memory) ? cudaSuccess : note_error(cudaErrorInvalidValue);
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return cudaMalloc(memory, bytes);
}
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return enqueue(stream, [=] {
    global_memory().range_of(u64(to), bytes);
    std::memset(to, byte, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* to, void const* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return enqueue(stream, [=] {
    bool const within = kind == cudaMemcpyDeviceToDevice;
    if (within || kind == cudaMemcpyHostToDevice) global_memory().range_of(u64(to), bytes);
    if (within || kind == cudaMemcpyDeviceToHost) global_memory().range_of(u64(from), bytes);
    std::memmove(to, from, bytes);
  });
}

cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  return cudaMemsetAsync(to, byte, bytes, nullptr);
}

cudaError_t cudaMemcpy(void* to, void const* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

}  // extern "C"
