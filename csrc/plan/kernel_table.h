// The compiled kernels. The build generates the definitions from csrc/kernel_table.txt.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/params/backward.h"
#include "common/params/inference.h"

namespace fae {

enum class Arch { sm80, sm90, sm100 };

struct Kernel {
  char const* name;
  Arch arch;
  Pass pass;
  DType dtype;
  Path path;
  int head_dim;
  int head_dim_v;
  int tile_q;
  int tile_kv;
  int smem_kb;
  int min_rows;
  Fp8Inputs fp8_inputs;
  // The one that matches `pass` is set.
  cudaError_t (*launch_forward)(InferenceParams const&, cudaStream_t);
  cudaError_t (*launch_backward)(BackwardParams const&, cudaStream_t);
};

// In the table's order.
std::span<Kernel const> compiled_kernels();

// The compute capabilities (major * 10 + minor) that this build holds machine code for.
std::span<int const> compiled_capabilities();

}  // namespace fae
