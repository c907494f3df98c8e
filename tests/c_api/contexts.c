/* A program that attends in one CUDA context after another. It prints each step that went right. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "c_api.h"

enum { TOKENS = 64, HEAD_DIM = 64, ELEMENTS = TOKENS * HEAD_DIM, BF16_ONE = 0x3f80 };

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s\n", what);
  exit(EXIT_FAILURE);
}

static void check(fae_status status) { require(status == FAE_OK, fae_last_error()); }

static void check_cuda(cudaError_t error) {
  require(error == cudaSuccess, cudaGetErrorString(error));
}

static fae_tensor filled_with(uint16_t bits) {
  fae_tensor tensor = contiguous(FAE_BFLOAT16, 4, (int64_t[]){1, TOKENS, 1, HEAD_DIM});
  uint16_t values[ELEMENTS];
  for (int i = 0; i < ELEMENTS; ++i) values[i] = bits;
  check_cuda(cudaMalloc(&tensor.data, sizeof values));
  check_cuda(cudaMemcpy(tensor.data, values, sizeof values, cudaMemcpyHostToDevice));
  return tensor;
}

/* On Hopper the prefill kernel needs more than the default 48 KB of shared memory. All values are
 * 1, and so must all results be. The memory goes with its context. */
static void attend(const char* step) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  uint16_t out[ELEMENTS];
  void* workspace;
  size_t bytes;
  args.q = args.k = filled_with(0);
  args.v = filled_with(BF16_ONE);
  args.out = filled_with(0);
  args.batch_invariant = 1;
  check(fae_forward_workspace(&args, &bytes));
  check_cuda(cudaMalloc(&workspace, bytes + 1));
  check(fae_forward(&args, workspace, bytes, NULL));
  check_cuda(cudaMemcpy(out, args.out.data, sizeof out, cudaMemcpyDeviceToHost));
  for (int i = 0; i < ELEMENTS; ++i) require(out[i] == BF16_ONE, "A result is wrong.");
  printf("%s\n", step);
}

/* The signatures below are those of CUDA 11.3. */
static void find_in_driver(const char* name, void* function_pointer) {
  void* address = NULL;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &address, 11030, cudaEnableDefault, NULL));
  require(address != NULL, name);
  memcpy(function_pointer, &address, sizeof address);
}

int main(void) {
  CUresult (*create)(CUcontext*, unsigned, CUdevice);
  CUresult (*get_current)(CUcontext*);
  CUresult (*set_current)(CUcontext);
  CUcontext primary, second;

  attend("first");
  check_cuda(cudaDeviceReset());
  attend("after a reset");

  find_in_driver("cuCtxCreate", &create);
  find_in_driver("cuCtxGetCurrent", &get_current);
  find_in_driver("cuCtxSetCurrent", &set_current);
  require(get_current(&primary) == CUDA_SUCCESS, "cuCtxGetCurrent failed.");
  require(create(&second, 0, 0) == CUDA_SUCCESS, "cuCtxCreate failed.");
  attend("in a second context");
  require(set_current(primary) == CUDA_SUCCESS, "cuCtxSetCurrent failed.");
  attend("back in the first");
  return 0;
}
