/* The binary interface of version 0.1.0 on a 64-bit host, as static assertions.
 *
 * Programs compiled against that header keep these offsets and values, so no line here may change.
 * A struct that starts with struct_size may grow, but only at its end. None of these structs has
 * padding at its end, in which a new field could hide from struct_size. */
#include "flashattn_ext.h"

#define FIELD(type, name, offset, bytes)                                                  \
  _Static_assert(offsetof(type, name) == (offset) && sizeof(((type*)0)->name) == (bytes), \
                 #type "." #name " has moved or changed its size")
#define SIZE_IS(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " has changed its size")
#define SIZE_AT_LEAST(type, bytes) _Static_assert(sizeof(type) >= (bytes), #type " has shrunk")
#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed its value")

/* Other structs hold fae_tensor by value, so fae_tensor cannot grow. */
FIELD(fae_tensor, data, 0, 8);
FIELD(fae_tensor, dtype, 8, 4);
FIELD(fae_tensor, ndim, 12, 4);
FIELD(fae_tensor, sizes, 16, 32);
FIELD(fae_tensor, strides, 48, 32);
SIZE_IS(fae_tensor, 80);

FIELD(fae_forward_args, struct_size, 0, 8);
FIELD(fae_forward_args, softmax_scale, 8, 4);
FIELD(fae_forward_args, window_left, 12, 4);
FIELD(fae_forward_args, window_right, 16, 4);
FIELD(fae_forward_args, causal, 20, 4);
FIELD(fae_forward_args, q, 24, 80);
FIELD(fae_forward_args, k, 104, 80);
FIELD(fae_forward_args, v, 184, 80);
FIELD(fae_forward_args, out, 264, 80);
FIELD(fae_forward_args, lse, 344, 80);
FIELD(fae_forward_args, cu_seqlens_q, 424, 80);
FIELD(fae_forward_args, cu_seqlens_k, 504, 80);
FIELD(fae_forward_args, seqused_q, 584, 80);
FIELD(fae_forward_args, seqused_k, 664, 80);
FIELD(fae_forward_args, alibi_slopes, 744, 80);
FIELD(fae_forward_args, sinks, 824, 80);
FIELD(fae_forward_args, rng_state, 904, 80);
FIELD(fae_forward_args, softcap, 984, 4);
FIELD(fae_forward_args, dropout_p, 988, 4);
FIELD(fae_forward_args, attention_chunk, 992, 4);
FIELD(fae_forward_args, kernels, 996, 4);
FIELD(fae_forward_args, error_word, 1000, 8);
FIELD(fae_forward_args, kv_cache, 1008, 4);
FIELD(fae_forward_args, batch_invariant, 1012, 4);
FIELD(fae_forward_args, block_table, 1016, 80);
FIELD(fae_forward_args, block_table_v, 1096, 80);
FIELD(fae_forward_args, cache_batch_idx, 1176, 80);
FIELD(fae_forward_args, cache_leftpad, 1256, 80);
FIELD(fae_forward_args, q_descale, 1336, 80);
FIELD(fae_forward_args, k_descale, 1416, 80);
FIELD(fae_forward_args, v_descale, 1496, 80);
FIELD(fae_forward_args, num_splits, 1576, 4);
FIELD(fae_forward_args, max_seqlen_q, 1580, 4);
SIZE_AT_LEAST(fae_forward_args, 1584);

FIELD(fae_backward_args, struct_size, 0, 8);
FIELD(fae_backward_args, forward, 8, 8);
FIELD(fae_backward_args, dout, 16, 80);
FIELD(fae_backward_args, dlse, 96, 80);
FIELD(fae_backward_args, dq, 176, 80);
FIELD(fae_backward_args, dk, 256, 80);
FIELD(fae_backward_args, dv, 336, 80);
FIELD(fae_backward_args, dsinks, 416, 80);
FIELD(fae_backward_args, deterministic, 496, 4);
FIELD(fae_backward_args, reserved, 500, 4);
SIZE_AT_LEAST(fae_backward_args, 504);

FIELD(fae_append_args, struct_size, 0, 8);
FIELD(fae_append_args, k, 8, 80);
FIELD(fae_append_args, v, 88, 80);
FIELD(fae_append_args, k_cache, 168, 80);
FIELD(fae_append_args, v_cache, 248, 80);
FIELD(fae_append_args, cache_seqlens, 328, 80);
FIELD(fae_append_args, seqused_k, 408, 80);
FIELD(fae_append_args, block_table, 488, 80);
FIELD(fae_append_args, block_table_v, 568, 80);
FIELD(fae_append_args, cache_batch_idx, 648, 80);
FIELD(fae_append_args, cache_leftpad, 728, 80);
FIELD(fae_append_args, k_descale, 808, 80);
FIELD(fae_append_args, v_descale, 888, 80);
FIELD(fae_append_args, rotary_cos, 968, 80);
FIELD(fae_append_args, rotary_sin, 1048, 80);
FIELD(fae_append_args, q, 1128, 80);
FIELD(fae_append_args, q_rotated, 1208, 80);
FIELD(fae_append_args, rotary_interleaved, 1288, 4);
FIELD(fae_append_args, q_advances, 1292, 4);
FIELD(fae_append_args, error_word, 1296, 8);
SIZE_AT_LEAST(fae_append_args, 1304);

FIELD(fae_merge_args, struct_size, 0, 8);
FIELD(fae_merge_args, count, 8, 8);
FIELD(fae_merge_args, outs, 16, 8);
FIELD(fae_merge_args, lses, 24, 8);
FIELD(fae_merge_args, out, 32, 80);
FIELD(fae_merge_args, lse, 112, 80);
SIZE_AT_LEAST(fae_merge_args, 192);

FIELD(fae_quantize_args, struct_size, 0, 8);
FIELD(fae_quantize_args, q, 8, 80);
FIELD(fae_quantize_args, k, 88, 80);
FIELD(fae_quantize_args, v, 168, 80);
FIELD(fae_quantize_args, q_out, 248, 80);
FIELD(fae_quantize_args, k_out, 328, 80);
FIELD(fae_quantize_args, v_out, 408, 80);
FIELD(fae_quantize_args, q_descale, 488, 80);
FIELD(fae_quantize_args, k_descale, 568, 80);
FIELD(fae_quantize_args, v_descale, 648, 80);
FIELD(fae_quantize_args, cu_seqlens_q, 728, 80);
FIELD(fae_quantize_args, cu_seqlens_k, 808, 80);
FIELD(fae_quantize_args, seqused_q, 888, 80);
FIELD(fae_quantize_args, seqused_k, 968, 80);
FIELD(fae_quantize_args, seed, 1048, 8);
FIELD(fae_quantize_args, hadamard_channels, 1056, 4);
FIELD(fae_quantize_args, reserved, 1060, 4);
FIELD(fae_quantize_args, error_word, 1064, 8);
SIZE_AT_LEAST(fae_quantize_args, 1072);

FIELD(fae_device, struct_size, 0, 8);
FIELD(fae_device, compute_capability, 8, 4);
FIELD(fae_device, sm_count, 12, 4);
FIELD(fae_device, name, 16, 8);
SIZE_AT_LEAST(fae_device, 24);

FIELD(fae_plan, struct_size, 0, 8);
FIELD(fae_plan, kernel, 8, 8);
FIELD(fae_plan, kernels, 16, 4);
FIELD(fae_plan, tile_q, 20, 4);
FIELD(fae_plan, tile_kv, 24, 4);
FIELD(fae_plan, splits, 28, 4);
FIELD(fae_plan, workspace_bytes, 32, 8);
SIZE_AT_LEAST(fae_plan, 40);

VALUE(FAE_OK, 0);
VALUE(FAE_INVALID_ARGUMENT, 1);
VALUE(FAE_UNSUPPORTED, 2);
VALUE(FAE_WORKSPACE_TOO_SMALL, 3);
VALUE(FAE_CUDA_ERROR, 4);

VALUE(FAE_ABSENT, 0);
VALUE(FAE_FLOAT16, 1);
VALUE(FAE_BFLOAT16, 2);
VALUE(FAE_FLOAT32, 3);
VALUE(FAE_INT32, 4);
VALUE(FAE_INT64, 5);
VALUE(FAE_FLOAT8_E4M3, 6);

VALUE(FAE_KERNELS_AUTO, 0);
VALUE(FAE_KERNELS_SM80, 1);
VALUE(FAE_KERNELS_SM80_99K, 2);
VALUE(FAE_KERNELS_SM90, 3);
VALUE(FAE_KERNELS_SM100, 4);

VALUE(FAE_INDEX_OK, 0);
VALUE(FAE_BAD_CU_SEQLENS_Q, 1);
VALUE(FAE_BAD_CU_SEQLENS_K, 2);
VALUE(FAE_BAD_SEQUSED_Q, 3);
VALUE(FAE_BAD_SEQUSED_K, 4);
VALUE(FAE_BAD_BLOCK_TABLE, 5);
VALUE(FAE_BAD_CACHE_BATCH_IDX, 6);
VALUE(FAE_BAD_CACHE_LEFTPAD, 7);
VALUE(FAE_CACHE_IS_FULL, 8);
VALUE(FAE_ROTARY_IS_SHORT, 9);
VALUE(FAE_DESCALE_IS_SHORT, 10);

VALUE(FAE_FP8_BLOCK, 128);
