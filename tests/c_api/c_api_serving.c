/* The KV cache, append and merge, from a C99 caller. */
#include "c_api.h"

static fae_tensor halves(int a, int b, int c, int d) {
  return contiguous(FAE_BFLOAT16, 4, (int64_t[]){a, b, c, d});
}

static fae_tensor int_list(int count) { return contiguous(FAE_INT32, 1, (int64_t[]){count}); }

static fae_tensor int_table(int rows, int cols) {
  return contiguous(FAE_INT32, 2, (int64_t[]){rows, cols});
}

static fae_forward_args paged_call(int batch, int queries, int pages_each) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.q = args.out = halves(batch, queries, 8, 64);
  args.k = args.v = halves(1000, 16, 2, 64);
  args.block_table = int_table(batch, pages_each);
  args.seqused_k = int_list(batch);
  args.causal = 1;
  return args;
}

static fae_forward_args packed_paged_call(int batch, int tokens, int pages_each) {
  fae_forward_args args = paged_call(batch, 1, pages_each);
  args.q = args.out = contiguous(FAE_BFLOAT16, 3, (int64_t[]){tokens, 8, 64});
  args.cu_seqlens_q = int_list(batch + 1);
  return args;
}

static int is_refused(fae_forward_args args, const char* words) {
  fae_plan plan = FAE_PLAN_INIT;
  return fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, words);
}

static int append_is_refused(fae_append_args args, const char* words) {
  size_t bytes;
  return fails(fae_append_kv_workspace(&args, &bytes), FAE_INVALID_ARGUMENT, words);
}

static int merge_is_refused(fae_merge_args args, const char* words) {
  size_t bytes;
  return fails(fae_merge_workspace(&args, &bytes), FAE_INVALID_ARGUMENT, words);
}

int bad_cache_arguments_get_a_status_and_a_message(void) {
  const fae_forward_args good = paged_call(3, 1, 10);
  fae_forward_args args = good;
  fae_backward_args backward = FAE_BACKWARD_ARGS_INIT;
  fae_plan plan = FAE_PLAN_INIT;
  CHECK(fae_forward_plan(&good, &kHopper, &plan) == FAE_OK && strstr(plan.kernel, "short"));
  args.block_table.dtype = FAE_INT64;
  CHECK(is_refused(args, "block_table has dtype int64"));
  args.block_table = int_table(2, 10);
  CHECK(is_refused(args, "block_table has shape (2, 10)"));
  args = good;
  args.block_table_v = int_table(3, 9);
  CHECK(is_refused(args, "block_table_v has shape (3, 9)"));
  args.block_table.dtype = FAE_ABSENT;
  CHECK(is_refused(args, "block_table_v is given without block_table"));
  args = good;
  args.cache_leftpad = int_list(2);
  CHECK(is_refused(args, "cache_leftpad has shape (2,)"));
  args = good;
  args.tree_mask = contiguous(FAE_BOOL, 3, (int64_t[]){3, 1, 1});
  args.key_ranges = contiguous(FAE_INT32, 3, (int64_t[]){3, 1, 2});
  CHECK(fae_forward_plan(&args, &kHopper, &plan) == FAE_OK);
  args.tree_mask.sizes[2] = 2;
  CHECK(is_refused(args, "tree_mask has shape (3, 1, 2)"));
  args.key_ranges.dtype = FAE_INT64;
  CHECK(is_refused(args, "key_ranges has dtype int64"));
  args = good;
  args.num_splits = -1;
  CHECK(is_refused(args, "num_splits is -1"));
  args = good;
  args.dropout_p = 0.5f;
  CHECK(is_refused(args, "dropout_p is 0.5"));
  args = good;
  args.k.dtype = args.v.dtype = FAE_FLOAT8_E4M3;
  args.k_descale = contiguous(FAE_FLOAT32, 2, (int64_t[]){3, 8});
  CHECK(is_refused(args, "k_descale has shape (3, 8)"));
  args = packed_paged_call(3, 100, 10);
  args.cu_seqlens_k = int_list(4);
  CHECK(is_refused(args, "cu_seqlens_k is given with a KV cache"));
  backward.forward = &good;
  CHECK(fails(fae_backward_plan(&backward, &kHopper, &plan), FAE_INVALID_ARGUMENT, "KV cache"));
  return 0;
}

int bad_append_arguments_get_a_status_and_a_message(void) {
  fae_append_args good = FAE_APPEND_ARGS_INIT, args;
  size_t bytes;
  good.k = good.v = halves(3, 1, 2, 64);
  good.k_cache = good.v_cache = halves(3, 256, 2, 64);
  good.cache_seqlens = int_list(3);
  CHECK(fae_append_kv_workspace(&good, &bytes) == FAE_OK);
  CHECK(fails(fae_append_kv(NULL, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "args is NULL"));
  CHECK(fails(fae_append_kv(&good, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "its data is NULL"));
  args = good;
  args.k = halves(3, 1, 4, 64);
  CHECK(append_is_refused(args, "k has shape (3, 1, 4, 64)"));
  args = good;
  args.k_cache = args.v_cache = halves(2, 256, 2, 64);
  CHECK(append_is_refused(args, "k_cache has 2 rows, for 3 sequences"));
  args = good;
  args.v_cache.strides[0] = 0;
  CHECK(append_is_refused(args, "v_cache has stride 0"));
  args = good;
  args.cache_seqlens.dtype = FAE_ABSENT;
  CHECK(append_is_refused(args, "cache_seqlens is absent"));
  args = good;
  args.rotary_cos = contiguous(FAE_FLOAT32, 2, (int64_t[]){256, 40});
  CHECK(append_is_refused(args, "rotary_sin"));
  args.rotary_sin = args.rotary_cos;
  CHECK(append_is_refused(args, "rotary_cos has shape (256, 40)"));
  args = good;
  args.cu_seqlens_k_new = int_list(4);
  CHECK(append_is_refused(args, "k has shape (3, 1, 2, 64)"));
  args.k = args.v = contiguous(good.k.dtype, 3, (int64_t[]){7, 2, 64});
  CHECK(fae_append_kv_workspace(&args, &bytes) == FAE_OK);
  args.cu_seqlens_q = int_list(4);
  CHECK(append_is_refused(args, "q is absent"));
  return 0;
}

int bad_write_arguments_get_a_status_and_a_message(void) {
  fae_write_args args = FAE_WRITE_ARGS_INIT;
  CHECK(fails(fae_write_kv(NULL, NULL), FAE_INVALID_ARGUMENT, "args is NULL"));
  CHECK(fails(fae_write_kv(&args, NULL), FAE_INVALID_ARGUMENT, "k is absent"));
  args.k = args.v = args.k_cache = args.v_cache = halves(3, 16, 2, 64);
  CHECK(fails(fae_write_kv(&args, NULL), FAE_INVALID_ARGUMENT, "k has shape (3, 16, 2, 64)"));
  args.k = args.v = contiguous(args.k_cache.dtype, 3, (int64_t[]){7, 2, 64});
  CHECK(fails(fae_write_kv(&args, NULL), FAE_INVALID_ARGUMENT, "its data is NULL"));
  return 0;
}

int bad_merge_arguments_get_a_status_and_a_message(void) {
  const fae_tensor out = halves(2, 5, 3, 64);
  const fae_tensor lse = contiguous(FAE_FLOAT32, 3, (int64_t[]){2, 3, 5});
  fae_tensor outs[] = {out, out}, lses[] = {lse, lse};
  const fae_merge_args good = {sizeof good, 2, outs, lses, out, lse};
  fae_merge_args args = good;
  size_t bytes = 1;
  CHECK(fae_merge_workspace(&good, &bytes) == FAE_OK && bytes == 0);
  CHECK(fails(fae_merge_workspace(&good, NULL), FAE_INVALID_ARGUMENT, "bytes is NULL"));
  CHECK(fails(fae_merge(&good, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "its data is NULL"));
  args.count = 0;
  CHECK(merge_is_refused(args, "count is 0"));
  args.count = FAE_MAX_MERGE_PARTS + 1;
  CHECK(merge_is_refused(args, "count is 17"));
  args = good;
  args.lses = NULL;
  CHECK(merge_is_refused(args, "lses is NULL"));
  args.outs = NULL;
  CHECK(merge_is_refused(args, "outs is NULL"));
  args = good;
  args.out.dtype = FAE_INT32;
  CHECK(merge_is_refused(args, "out has dtype int32"));
  args.out = lse;
  args.out.ndim = 2;
  CHECK(merge_is_refused(args, "out has 2 dimensions"));
  args = good;
  args.lse.strides[1] = 0;
  CHECK(merge_is_refused(args, "lse has stride 0"));
  lses[1] = contiguous(FAE_FLOAT32, 3, (int64_t[]){2, 5, 3});
  CHECK(merge_is_refused(good, "lses[1] has shape (2, 5, 3)"));
  outs[1].dtype = FAE_FLOAT16;
  CHECK(merge_is_refused(good, "outs[1] has dtype float16"));
  outs[0].sizes[1] = 4;
  CHECK(merge_is_refused(good, "outs[0] has shape (2, 4, 3, 64)"));
  return 0;
}

static int fits(fae_forward_args args, size_t bytes) {
  fae_plan plan = FAE_PLAN_INIT;
  return fae_forward_plan(&args, NULL, &plan) == FAE_OK && plan.workspace_bytes <= bytes;
}

/* Needs a GPU. The largest dense call is a prefill, and the smaller ones decode. */
int a_workspace_query_covers_smaller_cache_calls(void) {
  const fae_forward_args dense = paged_call(64, 300, 512);
  const fae_forward_args packed = packed_paged_call(64, 300, 512);
  size_t dense_bytes, packed_bytes;
  CHECK(fae_forward_workspace(&dense, &dense_bytes) == FAE_OK);
  CHECK(fae_forward_workspace(&packed, &packed_bytes) == FAE_OK);
  for (int batch = 1; batch <= 64; batch *= 4) {
    for (int pages = 1; pages <= 512; pages *= 8) {
      for (int queries = 0; queries <= 300; ++queries) {
        CHECK(fits(paged_call(batch, queries, pages), dense_bytes));
        CHECK(fits(packed_paged_call(batch, queries, pages), packed_bytes));
      }
    }
  }
  return 0;
}

/* Needs a GPU. As TensorRT-LLM lays them out: one pool of (heads, slots, head_dim) pages for both K
 * and V, and `tables` of shape (batch, 2, max_pages). */
int append_and_attend_in_one_pool(const fae_tensor* q, const fae_tensor* k, const fae_tensor* v,
                                  const fae_tensor* pool, const fae_tensor* tables,
                                  const fae_tensor* lengths, const fae_tensor* new_lengths,
                                  const fae_tensor* out, const fae_tensor* workspace) {
  fae_append_args append = FAE_APPEND_ARGS_INIT;
  fae_forward_args forward = FAE_FORWARD_ARGS_INIT;
  const size_t bytes = workspace->sizes[0] * sizeof(float);
  fae_tensor cache = *pool, table = int_table(tables->sizes[0], tables->sizes[2]);
  cache.sizes[1] = pool->sizes[2];
  cache.sizes[2] = pool->sizes[1];
  cache.strides[1] = pool->strides[2];
  cache.strides[2] = pool->strides[1];
  table.strides[0] = tables->strides[0];

  append.k = *k;
  append.v = *v;
  append.cache_seqlens = *lengths;
  forward.q = *q;
  forward.out = *out;
  forward.causal = 1;
  forward.seqused_k = append.seqused_k = *new_lengths;
  forward.k = forward.v = append.k_cache = append.v_cache = cache;
  table.data = tables->data;
  forward.block_table = append.block_table = table;
  table.data = (int32_t*)tables->data + tables->strides[1];
  forward.block_table_v = append.block_table_v = table;
  CHECK(fae_append_kv(&append, workspace->data, bytes, NULL) == FAE_OK);
  CHECK(fae_forward(&forward, workspace->data, bytes, NULL) == FAE_OK);
  return 0;
}
