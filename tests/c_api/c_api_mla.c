/* Absorbed MLA and sparse attention, from a C99 caller. */
#include "c_api.h"

static fae_tensor halves(int a, int b, int c, int d) {
  return contiguous(FAE_BFLOAT16, 4, (int64_t[]){a, b, c, d});
}

static fae_tensor rows(int dtype, int a, int b, int c) {
  return contiguous(dtype, 3, (int64_t[]){a, b, c});
}

static fae_tensor first_channels(fae_tensor tensor, int count) {
  tensor.sizes[tensor.ndim - 1] = count;
  return tensor;
}

static int is_refused(fae_forward_args args, const char* words) {
  fae_plan plan = FAE_PLAN_INIT;
  return fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, words);
}

int bad_mla_arguments_get_a_status_and_a_message(void) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  fae_backward_args backward = FAE_BACKWARD_ARGS_INIT;
  fae_plan plan = FAE_PLAN_INIT;
  args.kernels = FAE_KERNELS_SM80;
  args.q = halves(2, 1, 16, 576);
  args.k = halves(2, 100000, 1, 576);
  args.v = first_channels(args.k, 512);
  args.out = halves(2, 1, 16, 512);
  CHECK(fae_forward_plan(&args, &kHopper, &plan) == FAE_OK && plan.tile_q == 16);
  backward.forward = &args;
  CHECK(fails(fae_backward_plan(&backward, &kHopper, &plan), FAE_INVALID_ARGUMENT, "size 576"));
  args.qv = args.out;
  CHECK(is_refused(args, "q has head size 576, but beside qv"));
  args.q.dtype = FAE_ABSENT;
  CHECK(is_refused(args, "q is absent"));
  args.k.dtype = FAE_ABSENT;
  CHECK(fae_forward_plan(&args, &kHopper, &plan) == FAE_OK && plan.tile_q == 16);
  args.qv.sizes[3] = 256;
  CHECK(is_refused(args, "qv has shape (2, 1, 16, 256)"));
  args.struct_size = offsetof(fae_forward_args, qv);
  CHECK(is_refused(args, "q is absent"));
  return 0;
}

int bad_sparse_arguments_get_a_status_and_a_message(void) {
  fae_forward_args good = FAE_FORWARD_ARGS_INIT, args;
  fae_plan plan = FAE_PLAN_INIT;
  good.kernels = FAE_KERNELS_SM80;
  good.q = good.out = rows(FAE_BFLOAT16, 5, 8, 128);
  good.k = good.v = rows(FAE_BFLOAT16, 1000, 2, 128);
  good.indices = rows(FAE_INT32, 5, 2, 64);
  CHECK(fae_forward_plan(&good, &kHopper, &plan) == FAE_OK);
  args = good;
  args.indices.sizes[1] = 8;
  CHECK(is_refused(args, "indices has shape (5, 8, 64)"));
  args = good;
  args.k = halves(10, 100, 2, 128);
  CHECK(is_refused(args, "k has 4 dimensions"));
  args = good;
  args.causal = 1;
  CHECK(is_refused(args, "causal is given with indices"));
  args = good;
  args.seqused_k = contiguous(FAE_INT32, 1, (int64_t[]){5});
  CHECK(is_refused(args, "seqused_k is given with indices"));
  args = good;
  args.dropout_p = 0.5f;
  CHECK(is_refused(args, "a call with indices has no dropout"));
  CHECK(strstr(fae_index_error_message(FAE_BAD_INDICES), "indices"));
  return 0;
}

/* Only C has qv and descales together with indices. This call has no q and no k. */
int attend_to_lists(const fae_tensor* tensors, void* workspace, size_t capacity) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  size_t bytes;
  args.qv = tensors[0];
  args.v = tensors[1];
  args.v_descale = tensors[2];
  args.indices = tensors[3];
  args.out = tensors[4];
  args.lse = tensors[5];
  CHECK(fae_forward_workspace(&args, &bytes) == FAE_OK && bytes <= capacity);
  CHECK(fae_forward(&args, workspace, bytes, NULL) == FAE_OK);
  return 0;
}
