#include "attention.h"

#include <cuda_runtime_api.h>
#include <flashattn_ext.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  float cos[CONTEXT][HEAD_DIM / 2];
  float sin[CONTEXT][HEAD_DIM / 2];
} Rotary;

/* The GPU's memory. The bf16 arrays come first, since they must be aligned to 16 bytes. */
typedef struct {
  bf16 k_pool[POOL_PAGES][PAGE_SIZE][KV_HEADS][HEAD_DIM];
  bf16 v_pool[POOL_PAGES][PAGE_SIZE][KV_HEADS][HEAD_DIM];
  Output out;
  Batch batch;
  Rotary rotary;
  int32_t error_word;
} Device;

struct Attention {
  Device* device;
  void* workspace;
  cudaStream_t stream;
  cudaGraphExec_t graph;
};

static void stop(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  exit(EXIT_FAILURE);
}

static void check(fae_status status) {
  if (status != FAE_OK) stop(fae_last_error());
}

static void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) stop(cudaGetErrorString(error));
}

/* A contiguous tensor. Its sizes end at the first 0. */
static fae_tensor contiguous(void* data, fae_dtype dtype, const int64_t sizes[4]) {
  fae_tensor tensor = {.data = data, .dtype = dtype};
  int64_t stride = 1;
  while (tensor.ndim < 4 && sizes[tensor.ndim] > 0) ++tensor.ndim;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = stride;
    stride *= sizes[axis];
  }
  return tensor;
}

#define TENSOR(data, dtype, ...) contiguous(data, FAE_##dtype, (int64_t[4]){__VA_ARGS__})

/* An append gives every sequence as many new tokens as the others. So each token goes in as a
 * sequence of its own, with its request's pages. q is rotated where it lies. */
static fae_append_args append_call(Device* device) {
  Batch* const batch = &device->batch;
  fae_append_args args = FAE_APPEND_ARGS_INIT;
  args.q = args.q_rotated = TENSOR(batch->q, BFLOAT16, MAX_TOKENS, 1, HEADS, HEAD_DIM);
  args.k = TENSOR(batch->k, BFLOAT16, MAX_TOKENS, 1, KV_HEADS, HEAD_DIM);
  args.v = TENSOR(batch->v, BFLOAT16, MAX_TOKENS, 1, KV_HEADS, HEAD_DIM);
  args.k_cache = TENSOR(device->k_pool, BFLOAT16, POOL_PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM);
  args.v_cache = TENSOR(device->v_pool, BFLOAT16, POOL_PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM);
  args.cache_seqlens = TENSOR(batch->positions, INT32, MAX_TOKENS);
  args.block_table = TENSOR(batch->token_pages, INT32, MAX_TOKENS, MAX_PAGES);
  args.rotary_cos = TENSOR(device->rotary.cos, FLOAT32, CONTEXT, HEAD_DIM / 2);
  args.rotary_sin = TENSOR(device->rotary.sin, FLOAT32, CONTEXT, HEAD_DIM / 2);
  args.error_word = &device->error_word;
  return args;
}

static fae_forward_args forward_call(Device* device, const fae_append_args* append) {
  Batch* const batch = &device->batch;
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.causal = 1;
  args.q = TENSOR(batch->q, BFLOAT16, MAX_TOKENS, HEADS, HEAD_DIM);
  args.k = append->k_cache;
  args.v = append->v_cache;
  args.out = TENSOR(device->out, BFLOAT16, MAX_TOKENS, HEADS, HEAD_DIM);
  args.cu_seqlens_q = TENSOR(batch->first_token, INT32, MAX_SEQUENCES + 1);
  args.seqused_k = TENSOR(batch->lengths, INT32, MAX_SEQUENCES);
  args.block_table = TENSOR(batch->pages, INT32, MAX_SEQUENCES, MAX_PAGES);
  args.error_word = &device->error_word;
  return args;
}

static void fill_device(Device* device) {
  static Rotary rotary;
  for (int position = 0; position < CONTEXT; ++position) {
    for (int pair = 0; pair < HEAD_DIM / 2; ++pair) {
      rotary.cos[position][pair] = (float)cos(rotary_angle(position, pair));
      rotary.sin[position][pair] = (float)sin(rotary_angle(position, pair));
    }
  }
  check_cuda(cudaMemset(device, 0, sizeof *device));
  check_cuda(cudaMemcpy(&device->rotary, &rotary, sizeof rotary, cudaMemcpyHostToDevice));
  /* Unused slots may hold anything. These hold NaN, to prove it. */
  check_cuda(cudaMemset(device->k_pool, 0xff, sizeof device->k_pool));
  check_cuda(cudaMemset(device->v_pool, 0xff, sizeof device->v_pool));
}

static void capture_graph(Attention* layer) {
  const fae_append_args append = append_call(layer->device);
  const fae_forward_args forward = forward_call(layer->device, &append);
  size_t append_bytes, forward_bytes;
  check(fae_append_kv_workspace(&append, &append_bytes));
  check(fae_forward_workspace(&forward, &forward_bytes));
  const size_t bytes = append_bytes > forward_bytes ? append_bytes : forward_bytes;
  check_cuda(cudaMalloc(&layer->workspace, bytes));

  /* A run on the empty batch comes first, so that CUDA loads the kernels outside the capture. */
  check(fae_append_kv(&append, layer->workspace, bytes, layer->stream));
  check(fae_forward(&forward, layer->workspace, bytes, layer->stream));

  cudaGraph_t graph;
  check_cuda(cudaStreamBeginCapture(layer->stream, cudaStreamCaptureModeGlobal));
  check(fae_append_kv(&append, layer->workspace, bytes, layer->stream));
  check(fae_forward(&forward, layer->workspace, bytes, layer->stream));
  check_cuda(cudaStreamEndCapture(layer->stream, &graph));
  check_cuda(cudaGraphInstantiate(&layer->graph, graph, 0));
  check_cuda(cudaGraphDestroy(graph));
}

Attention* attention_create(void) {
  Attention* const layer = malloc(sizeof *layer);
  void* memory;
  if (!layer) stop("The host is out of memory.");
  check_cuda(cudaMalloc(&memory, sizeof(Device)));
  layer->device = memory;
  check_cuda(cudaStreamCreate(&layer->stream));
  fill_device(layer->device);
  capture_graph(layer);
  return layer;
}

/* The copies are on the default stream, with which a stream from cudaStreamCreate takes turns. */
void attention_run(Attention* layer, const Batch* batch, Output out) {
  Device* const device = layer->device;
  int32_t error;
  check_cuda(cudaMemcpy(&device->batch, batch, sizeof *batch, cudaMemcpyHostToDevice));
  check_cuda(cudaGraphLaunch(layer->graph, layer->stream));
  check_cuda(cudaMemcpy(out, device->out, sizeof(Output), cudaMemcpyDeviceToHost));
  check_cuda(cudaMemcpy(&error, &device->error_word, sizeof error, cudaMemcpyDeviceToHost));
  if (error != FAE_INDEX_OK) stop(fae_index_error_message(error));
}

void attention_destroy(Attention* layer) {
  check_cuda(cudaGraphExecDestroy(layer->graph));
  check_cuda(cudaStreamDestroy(layer->stream));
  check_cuda(cudaFree(layer->workspace));
  check_cuda(cudaFree(layer->device));
  free(layer);
}
