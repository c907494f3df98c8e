/* Calls that would write to another of their arguments, from a C99 caller. They are refused before
 * any launch, so their addresses are never used. */
#include "c_api.h"

enum { SPACING = 1 << 24 };

static void* unused_address(void) {
  static uintptr_t last;
  return (void*)(last += SPACING);
}

static fae_tensor placed(int dtype, int ndim, const int64_t* sizes) {
  fae_tensor tensor = contiguous(dtype, ndim, sizes);
  tensor.data = unused_address();
  return tensor;
}

static fae_tensor tokens(int count) {
  return placed(FAE_BFLOAT16, 4, (int64_t[]){2, count, 4, 64});
}

static fae_tensor lse_of(int count) { return placed(FAE_FLOAT32, 3, (int64_t[]){2, 4, count}); }

static fae_tensor lengths(void) { return placed(FAE_INT32, 1, (int64_t[]){2}); }

/* The last 16 bytes of a contiguous bf16 tensor. */
static void* end_of(fae_tensor tensor) {
  return (char*)tensor.data + 2 * tensor.sizes[0] * tensor.strides[0] - 16;
}

static int names(fae_status status, const char* result, const char* other) {
  return fails(status, FAE_INVALID_ARGUMENT, other) &&
         strncmp(fae_last_error(), result, strlen(result)) == 0;
}

static fae_forward_args forward_call(void) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.q = tokens(100);
  args.k = tokens(100);
  args.v = tokens(100);
  args.out = tokens(100);
  args.lse = lse_of(100);
  args.seqused_k = lengths();
  args.batch_invariant = 1;
  return args;
}

static fae_status forward(fae_forward_args args) {
  return fae_forward(&args, unused_address(), SPACING, NULL);
}

int forward_is_refused(void) {
  const fae_forward_args good = forward_call();
  fae_forward_args args = good;
  args.out = good.k;
  CHECK(names(forward(args), "out at", "overlaps k at"));
  args.out.data = end_of(good.v);
  CHECK(names(forward(args), "out at", "overlaps v at"));
  args.out.data = (char*)good.q.data + 16;
  CHECK(names(forward(args), "out at", "overlaps q at"));
  args = good;
  args.out.strides[1] = 128;
  CHECK(names(forward(args), "out has strides (25600, 128, 64, 1)", "overwrite each other"));
  args = good;
  args.lse.data = end_of(good.out);
  CHECK(names(forward(args), "out at", "overlaps lse at"));
  args.lse.data = good.q.data;
  CHECK(names(forward(args), "lse at", "overlaps q at"));
  args = good;
  args.error_word = good.seqused_k.data;
  CHECK(names(forward(args), "error_word at", "overlaps seqused_k at"));
  return 0;
}

int backward_is_refused(void) {
  fae_forward_args attention = forward_call();
  fae_backward_args good = FAE_BACKWARD_ARGS_INIT, args;
  void* const workspace = unused_address();
  attention.batch_invariant = 0;
  good.forward = &attention;
  good.dout = tokens(100);
  good.dq = tokens(100);
  good.dk = tokens(100);
  good.dv = tokens(100);
  CHECK(names(fae_backward(&good, attention.v.data, SPACING, NULL), "workspace", "overlaps v at"));
  args = good;
  args.dq = attention.q;
  CHECK(names(fae_backward(&args, workspace, SPACING, NULL), "dq at", "overlaps q at"));
  args.dq = good.dout;
  CHECK(names(fae_backward(&args, workspace, SPACING, NULL), "dq at", "overlaps dout at"));
  args = good;
  args.dv.data = end_of(good.dk);
  CHECK(names(fae_backward(&args, workspace, SPACING, NULL), "dk at", "overlaps dv at"));
  args.dv = attention.out;
  CHECK(names(fae_backward(&args, workspace, SPACING, NULL), "dv at", "overlaps out at"));
  return 0;
}

int append_is_refused(void) {
  fae_append_args good = FAE_APPEND_ARGS_INIT, args;
  good.k = tokens(2);
  good.v = tokens(2);
  good.k_cache = tokens(100);
  good.v_cache = tokens(100);
  good.cache_seqlens = lengths();
  args = good;
  args.v_cache = good.k_cache;
  CHECK(names(fae_append_kv(&args, NULL, 0, NULL), "k_cache at", "overlaps v_cache at"));
  args = good;
  args.k.data = end_of(good.v_cache);
  CHECK(names(fae_append_kv(&args, NULL, 0, NULL), "v_cache at", "overlaps k at"));
  args = good;
  args.seqused_k = good.cache_seqlens;
  args.seqused_k.data = (int32_t*)good.cache_seqlens.data + 1;
  CHECK(names(fae_append_kv(&args, NULL, 0, NULL), "seqused_k at", "overlaps cache_seqlens at"));
  return 0;
}

int merge_is_refused(void) {
  const fae_tensor outs[] = {tokens(5), tokens(5)}, lses[] = {lse_of(5), lse_of(5)};
  fae_merge_args args = {sizeof args, 2, outs, lses, tokens(5), lse_of(5)};
  args.lse.data = (float*)lses[0].data + 1;
  CHECK(names(fae_merge(&args, NULL, 0, NULL), "lse at", "overlaps lses[0] at"));
  args.lse = lses[0];
  args.out.data = end_of(outs[1]);
  CHECK(names(fae_merge(&args, NULL, 0, NULL), "out at", "overlaps outs[1] at"));
  return 0;
}

int quantize_is_refused(void) {
  fae_quantize_args good = FAE_QUANTIZE_ARGS_INIT, args;
  good.q = good.k = good.v = tokens(100);
  good.q_out = placed(FAE_FLOAT8_E4M3, 4, good.q.sizes);
  good.k_out = placed(FAE_FLOAT8_E4M3, 4, good.q.sizes);
  good.v_out = placed(FAE_FLOAT8_E4M3, 4, good.q.sizes);
  good.q_descale = lse_of(1);
  good.k_descale = lse_of(1);
  good.v_descale = lse_of(1);
  args = good;
  args.k_out.data = end_of(good.q);
  CHECK(names(fae_quantize_fp8(&args, NULL, 0, NULL), "k_out at", "overlaps q at"));
  args = good;
  args.v_descale = good.q_descale;
  CHECK(names(fae_quantize_fp8(&args, NULL, 0, NULL), "q_descale at", "overlaps v_descale at"));
  return 0;
}
