/* Masks and biases, from a C99 caller. */
#include "c_api.h"

enum { SPACING = 1 << 24 };

/* For calls that are only planned, or are refused before any launch. */
static fae_tensor placed(int dtype, int ndim, const int64_t* sizes) {
  static uintptr_t last;
  fae_tensor tensor = contiguous(dtype, ndim, sizes);
  tensor.data = (void*)(last += SPACING);
  return tensor;
}

static fae_tensor of_4_axes(int dtype, int64_t a, int64_t b, int64_t c, int64_t d) {
  return placed(dtype, 4, (int64_t[]){a, b, c, d});
}

static fae_tensor like(fae_tensor tensor) {
  return placed(tensor.dtype, tensor.ndim, tensor.sizes);
}

static fae_tensor patterns_for(int64_t blocks) {
  return placed(FAE_INT32, 2, (int64_t[]){blocks, FAE_MASK_PATTERN_WORDS});
}

static fae_tensor ranges_for(int64_t batch, int64_t queries) {
  return placed(FAE_INT32, 3, (int64_t[]){batch, queries, 2});
}

static fae_forward_args forward_call(int batch, int queries, int keys) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.q = of_4_axes(FAE_BFLOAT16, batch, queries, 4, 64);
  args.k = args.v = of_4_axes(FAE_BFLOAT16, batch, keys, 2, 64);
  args.out = like(args.q);
  args.lse = placed(FAE_FLOAT32, 3, (int64_t[]){batch, 4, queries});
  return args;
}

static fae_backward_args backward_call(const fae_forward_args* forward) {
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = forward;
  args.dout = like(forward->out);
  args.dq = like(forward->q);
  args.dk = like(forward->k);
  args.dv = like(forward->v);
  return args;
}

static int is_refused(fae_forward_args args, const char* words) {
  void* const workspace = like(args.q).data;
  return fails(fae_forward(&args, workspace, SPACING, NULL), FAE_INVALID_ARGUMENT, words);
}

static int backward_is_refused(fae_backward_args args, const char* words) {
  void* const workspace = like(args.dq).data;
  return fails(fae_backward(&args, workspace, SPACING, NULL), FAE_INVALID_ARGUMENT, words);
}

static int packing_is_refused(fae_pack_mask_args args, const char* words) {
  return fails(fae_pack_mask(&args, NULL), FAE_INVALID_ARGUMENT, words);
}

int bad_bool_masks_are_refused(void) {
  fae_forward_args args = forward_call(2, 10, 20);
  args.attn_mask = of_4_axes(FAE_BOOL, 1, 1, 10, 15);
  CHECK(is_refused(args, "attn_mask has shape (1, 1, 10, 15). Give it shape (2, 4, 10, 20)"));
  args.attn_mask = of_4_axes(FAE_BOOL, 1, 2, 10, 20);
  CHECK(is_refused(args, "attn_mask has shape (1, 2, 10, 20)"));
  args.attn_mask = placed(FAE_BOOL, 2, (int64_t[]){10, 20});
  CHECK(is_refused(args, "attn_mask has shape (10, 20)"));
  args.attn_mask = of_4_axes(FAE_INT32, 1, 1, 10, 20);
  CHECK(is_refused(args, "attn_mask has dtype int32. Convert it to bool"));
  args.attn_mask = contiguous(FAE_BOOL, 4, args.attn_mask.sizes);
  CHECK(is_refused(args, "its data is NULL"));
  args = forward_call(2, 1 << 21, 1 << 21);
  args.attn_mask = of_4_axes(FAE_BOOL, 2, 1, 1 << 21, 1 << 21);
  CHECK(is_refused(args, "2147483648 blocks"));
  return 0;
}

int bad_blocks_are_refused(void) {
  fae_forward_args good = forward_call(2, 300, 200), args;
  good.mask_block_q = 128;
  good.mask_blocks = of_4_axes(FAE_INT32, 1, 4, 3, 4);
  good.mask_patterns = patterns_for(5);
  args = good;
  args.mask_block_k = 96;
  CHECK(is_refused(args, "mask_block_k is 96"));
  args.mask_block_q = 0;
  CHECK(is_refused(args, "mask_block_q is 0"));
  args = good;
  args.mask_blocks.sizes[2] = 1;
  CHECK(is_refused(args, "mask_blocks has shape (1, 4, 1, 4). Give it shape (2, 4, 3, 4)"));
  args.mask_blocks = of_4_axes(FAE_BOOL, 1, 4, 3, 4);
  CHECK(is_refused(args, "mask_blocks has dtype bool"));
  args.mask_blocks.dtype = FAE_ABSENT;
  CHECK(is_refused(args, "mask_patterns is given without mask_blocks"));
  args = good;
  args.mask_patterns.strides[0] = 512;
  CHECK(is_refused(args, "mask_patterns has stride 512 on axis 0"));
  args.mask_patterns.sizes[1] = 128;
  CHECK(is_refused(args, "mask_patterns has shape (5, 128)"));
  args = good;
  args.attn_mask = of_4_axes(FAE_BOOL, 1, 1, 1, 200);
  CHECK(is_refused(args, "attn_mask is given with mask_blocks"));
  return 0;
}

int bad_ranges_are_refused(void) {
  fae_forward_args args = forward_call(2, 10, 20);
  args.mask_ranges = ranges_for(2, 1);
  CHECK(is_refused(args, "mask_ranges has shape (2, 1, 2). Give it shape (2, 10, 2)"));
  args.mask_ranges = ranges_for(2, 10);
  args.mask_ranges.strides[0] = 21;
  CHECK(is_refused(args, "mask_ranges has stride 21 on axis 0"));
  args.mask_ranges.strides[1] = 4;
  CHECK(is_refused(args, "mask_ranges has stride 4 on axis 1"));
  args.mask_ranges = ranges_for(1, 10);
  args.mask_ranges.data = (int32_t*)args.mask_ranges.data + 1;
  CHECK(is_refused(args, "a multiple of 8"));
  args.mask_blocks = of_4_axes(FAE_INT32, 1, 1, 1, 1);
  CHECK(is_refused(args, "mask_blocks is given with mask_ranges"));
  return 0;
}

int bad_biases_are_refused(void) {
  fae_forward_args args = forward_call(2, 10, 20);
  fae_backward_args backward = backward_call(&args);
  backward.dbias = of_4_axes(FAE_FLOAT32, 1, 4, 10, 20);
  CHECK(backward_is_refused(backward, "dbias is given, but the forward call has no attn_bias"));
  args.attn_bias = of_4_axes(FAE_FLOAT16, 1, 4, 10, 20);
  CHECK(is_refused(args, "attn_bias has dtype float16. Convert it to bfloat16"));
  args.attn_bias = of_4_axes(FAE_BFLOAT16, 1, 4, 20, 10);
  CHECK(is_refused(args, "attn_bias has shape (1, 4, 20, 10)"));
  args.attn_bias = like(backward.dbias);
  args.attn_bias.data = (char*)args.attn_bias.data + 2;
  CHECK(is_refused(args, "attn_bias starts at address"));
  args.attn_bias = of_4_axes(FAE_BFLOAT16, 1, 4, 10, 20);
  CHECK(backward_is_refused(backward, "dbias has dtype float32"));
  backward.dbias = of_4_axes(FAE_BFLOAT16, 2, 4, 10, 20);
  CHECK(backward_is_refused(backward, "dbias has shape (2, 4, 10, 20)"));
  backward.dbias = like(args.attn_bias);
  backward.dbias.strides[1] = 0;
  CHECK(backward_is_refused(backward, "dbias has stride 0 on axis 1"));
  return 0;
}

int calls_that_take_no_mask_or_bias_are_refused(void) {
  fae_forward_args good = forward_call(2, 10, 20), args;
  good.attn_bias = of_4_axes(FAE_FLOAT32, 1, 1, 1, 1);
  args = good;
  args.kv_cache = 1;
  CHECK(is_refused(args, "attn_bias is given with a KV cache"));
  args = good;
  args.k.dtype = args.v.dtype = FAE_FLOAT8_E4M3;
  args.attn_mask = of_4_axes(FAE_BOOL, 1, 1, 1, 1);
  CHECK(is_refused(args, "attn_mask is given with float8_e4m3fn"));
  args = good;
  args.batch_invariant = 1;
  args.mask_ranges = ranges_for(1, 10);
  CHECK(is_refused(args, "mask_ranges) is given with batch_invariant"));
  args = good;
  args.q = args.k = args.v = args.out = placed(FAE_BFLOAT16, 3, (int64_t[]){20, 4, 64});
  args.lse.dtype = FAE_ABSENT;
  args.cu_seqlens_q = args.cu_seqlens_k = placed(FAE_INT32, 1, (int64_t[]){3});
  CHECK(is_refused(args, "attn_bias is given with cu_seqlens_q"));
  return 0;
}

int bad_packing_is_refused(void) {
  fae_pack_mask_args good = FAE_PACK_MASK_ARGS_INIT, args;
  CHECK(packing_is_refused(good, "mask is absent"));
  good.mask = of_4_axes(FAE_BOOL, 2, 1, 65, 192);
  CHECK(packing_is_refused(good, "blocks is absent"));
  good.blocks = of_4_axes(FAE_INT32, 2, 1, 2, 3);
  args = good;
  args.mask.dtype = FAE_INT32;
  CHECK(packing_is_refused(args, "mask has dtype int32"));
  args.mask.ndim = 3;
  CHECK(packing_is_refused(args, "mask has shape (2, 1, 65)"));
  args.mask = of_4_axes(FAE_BOOL, 1, 2, 1 << 21, 1 << 21);
  CHECK(packing_is_refused(args, "2147483648 blocks"));
  args = good;
  args.blocks.strides[2] = 4;
  CHECK(packing_is_refused(args, "blocks has stride 4 on axis 2"));
  args.blocks.sizes[2] = 1;
  CHECK(packing_is_refused(args, "Give it shape (2, 1, 2, 3)"));
  args = good;
  args.patterns = patterns_for(6);
  CHECK(packing_is_refused(args, "patterns has shape (6, 256). Give it shape (12, 256)"));
  args.patterns = patterns_for(12);
  args.patterns.data = (char*)good.mask.data + 2 * 65 * 192 - 4;
  CHECK(packing_is_refused(args, "overlaps mask at"));
  return 0;
}

/* A struct that ends before the masks has none, whatever follows it in the caller's memory. */
int older_structs_have_no_mask_or_bias(void) {
  fae_forward_args args = forward_call(2, 300, 200);
  fae_backward_args backward = backward_call(&args);
  fae_plan plan = FAE_PLAN_INIT;
  args.struct_size = offsetof(fae_forward_args, attn_mask);
  backward.struct_size = offsetof(fae_backward_args, dbias);
  memset((char*)&args + args.struct_size, 0xab, sizeof args - args.struct_size);
  memset(&backward.dbias, 0xab, sizeof backward.dbias);
  CHECK(fae_backward_plan(&backward, &kHopper, &plan) == FAE_OK);
  CHECK(!strstr(plan.kernel, "_mask") && !strstr(plan.kernel, "_bias"));
  return 0;
}

/* Needs a GPU. */
int results_must_not_overlap_a_mask_or_bias(void) {
  fae_forward_args good = forward_call(2, 128, 128), args;
  fae_backward_args backward = backward_call(&good);
  good.attn_bias = of_4_axes(FAE_BFLOAT16, 1, 4, 128, 128);
  args = good;
  args.attn_mask = of_4_axes(FAE_BOOL, 1, 1, 1, 128);
  args.attn_mask.data = (char*)args.lse.data - 127;
  CHECK(is_refused(args, "overlaps attn_mask at"));
  args = good;
  args.mask_ranges = ranges_for(1, 128);
  args.out.data = args.mask_ranges.data;
  CHECK(is_refused(args, "overlaps mask_ranges at"));
  args = good;
  args.mask_blocks = of_4_axes(FAE_INT32, 1, 1, 2, 2);
  args.mask_patterns = patterns_for(4);
  args.lse.data = args.mask_patterns.data;
  CHECK(is_refused(args, "overlaps mask_patterns at"));
  args.lse = good.lse;
  CHECK(fails(fae_forward(&args, args.mask_blocks.data, SPACING, NULL), FAE_INVALID_ARGUMENT,
              "overlaps mask_blocks at"));
  backward.dbias = good.attn_bias;
  CHECK(backward_is_refused(backward, "overlaps attn_bias at"));
  backward.dbias = like(good.attn_bias);
  backward.dbias.strides[2] = 64;
  CHECK(backward_is_refused(backward, "dbias has strides"));
  return 0;
}

static int runs(fae_forward_args args, const char* kernel_suffix) {
  fae_plan plan = FAE_PLAN_INIT;
  return fae_forward_plan(&args, &kHopper, &plan) == FAE_OK && strstr(plan.kernel, kernel_suffix);
}

int only_an_aligned_bias_is_loaded_by_tma(void) {
  fae_forward_args good = forward_call(2, 300, 200), args;
  good.attn_bias = contiguous(FAE_BFLOAT16, 4, (int64_t[]){1, 4, 300, 200});
  CHECK(runs(good, "_bias"));
  args = good;
  args.attn_bias.data = (void*)(uintptr_t)0x1008;
  CHECK(runs(args, "_mask"));
  args = good;
  args.attn_bias.dtype = FAE_FLOAT32;
  CHECK(runs(args, "_mask"));
  args = good;
  args.attn_bias.strides[2] = 204;
  CHECK(runs(args, "_mask"));
  args.attn_bias.strides[2] = -200;
  CHECK(runs(args, "_mask"));
  args.attn_bias.strides[2] = 0;
  CHECK(runs(args, "_bias"));
  args.attn_bias.sizes[3] = 1;
  CHECK(runs(args, "_mask"));
  return 0;
}

/* The bits of `options` choose what a call has. Those from FAMILY up are a fae_kernels. */
enum { BOOL_MASK = 1, BLOCKS = 2, RANGES = 3, FORM = 3, BIAS = 4, CAUSAL = 8 };
enum { DETERMINISTIC = 16, FAMILY = 32 };

typedef struct call_size {
  int batch, queries, keys;
} call_size;

static fae_backward_args call_with(int options, call_size size, fae_forward_args* forward) {
  const int batch = size.batch, queries = size.queries, keys = size.keys;
  fae_backward_args backward;
  *forward = forward_call(batch, queries, keys);
  forward->kernels = options / FAMILY;
  forward->causal = options & CAUSAL;
  switch (options & FORM) {
    case BOOL_MASK:
      forward->attn_mask = of_4_axes(FAE_BOOL, batch, 1, queries, keys);
      break;
    case BLOCKS:
      forward->mask_blocks = of_4_axes(FAE_INT32, batch, 4, (queries + 63) / 64, (keys + 63) / 64);
      break;
    case RANGES:
      forward->mask_ranges = ranges_for(batch, queries);
      break;
  }
  if (options & BIAS) forward->attn_bias = of_4_axes(FAE_BFLOAT16, 1, 4, queries, keys);
  backward = backward_call(forward);
  backward.dbias = like(forward->attn_bias);
  backward.deterministic = options & DETERMINISTIC;
  return backward;
}

/* An odd length misaligns the bias, and a length of 0 drops it. Both change the kernel. */
static const int kLengths[] = {0, 1, 64, 129, 512, 1025, 4096};
enum { LENGTHS = sizeof kLengths / sizeof *kLengths };

static int covers_smaller_calls(int options, int longest) {
  const call_size largest = {3, kLengths[longest], kLengths[longest]};
  fae_forward_args forward;
  fae_backward_args backward = call_with(options, largest, &forward);
  fae_plan plan = FAE_PLAN_INIT;
  size_t forward_bytes, backward_bytes;
  CHECK(fae_forward_workspace(&forward, &forward_bytes) == FAE_OK);
  CHECK(fae_backward_workspace(&backward, &backward_bytes) == FAE_OK);
  for (int batch = 1; batch <= largest.batch; batch += 2) {
    for (int i = 0; i <= longest; ++i) {
      for (int j = 0; j <= longest; ++j) {
        backward = call_with(options, (call_size){batch, kLengths[i], kLengths[j]}, &forward);
        CHECK(fae_forward_plan(&forward, NULL, &plan) == FAE_OK);
        CHECK(plan.workspace_bytes <= forward_bytes);
        CHECK(fae_backward_plan(&backward, NULL, &plan) == FAE_OK);
        CHECK(plan.workspace_bytes <= backward_bytes);
      }
    }
  }
  return 0;
}

/* Needs a GPU. */
int a_workspace_query_covers_smaller_calls(void) {
  for (int options = 0; options < FAMILY * (FAE_KERNELS_SM80_99K + 1); ++options) {
    for (int longest = 0; longest < LENGTHS && options & (FORM | BIAS); longest += 2) {
      const int line = covers_smaller_calls(options, longest);
      if (line) return line;
    }
  }
  return 0;
}

/* Absent tensors are left out of the call. */
typedef struct tensors {
  fae_tensor q, k, v, dout, out, lse, dq, dk, dv;
  fae_tensor mask, blocks, patterns, ranges, bias, dbias, workspace;
} tensors;

/* Needs a GPU. With `blocks`, the mask is packed first. */
int attend_and_differentiate(const tensors* given) {
  fae_pack_mask_args pack = {sizeof pack, given->mask, given->blocks, given->patterns};
  fae_forward_args forward = FAE_FORWARD_ARGS_INIT;
  fae_backward_args backward = FAE_BACKWARD_ARGS_INIT;
  const size_t available = given->workspace.sizes[0] * sizeof(float);
  fae_plan plan = FAE_PLAN_INIT;
  forward.q = given->q;
  forward.k = given->k;
  forward.v = given->v;
  forward.out = given->out;
  forward.lse = given->lse;
  forward.mask_ranges = given->ranges;
  forward.attn_bias = given->bias;
  if (given->blocks.dtype == FAE_ABSENT) {
    forward.attn_mask = given->mask;
  } else {
    CHECK(fae_pack_mask(&pack, NULL) == FAE_OK);
    forward.mask_blocks = pack.blocks;
    forward.mask_patterns = pack.patterns;
  }
  CHECK(fae_forward_plan(&forward, NULL, &plan) == FAE_OK && plan.workspace_bytes <= available);
  CHECK(fae_forward(&forward, given->workspace.data, plan.workspace_bytes, NULL) == FAE_OK);

  backward.forward = &forward;
  backward.dout = given->dout;
  backward.dq = given->dq;
  backward.dk = given->dk;
  backward.dv = given->dv;
  backward.dbias = given->dbias;
  CHECK(fae_backward_plan(&backward, NULL, &plan) == FAE_OK && plan.workspace_bytes <= available);
  CHECK(fae_backward(&backward, given->workspace.data, plan.workspace_bytes, NULL) == FAE_OK);
  return 0;
}
