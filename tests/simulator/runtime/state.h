// What the stand-in for the CUDA runtime remembers between calls.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

#include "machine/fault.h"
#include "machine/grid.h"

// The runtime's headers leave these two undefined.
struct CUgraph_st {
  std::vector<std::function<void()>> steps;
};

struct CUstream_st {
  CUgraph_st* capture = nullptr;
};

namespace sim {

struct State {
  std::recursive_mutex mutex;
  Settings settings;
  CUstream_st default_stream;
  u64 context = 1;  // the id of the current one
  u64 contexts_made = 1;
  cudaError_t last_error = cudaSuccess;
  std::string fault;  // the first that has not been taken
  bool prints_faults = true;
};

State& state();

cudaError_t note_error(cudaError_t error);

// Runs `work`, and turns a Fault into `error`.
cudaError_t guarded(cudaError_t error, std::function<void()> const& work);

// Does the work now, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

}  // namespace sim
