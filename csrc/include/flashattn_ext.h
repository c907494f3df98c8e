/* flashattn_ext: exact attention in O(N) memory on NVIDIA GPUs. C99.
 *
 * No function allocates device memory, synchronises, prints or ends the process. Calls run on the
 * current device. The caller owns the workspace and need not clear it; calls with separate
 * workspaces may run at once.
 *
 * What a call writes, its workspace included, must share no byte with its other arguments, except
 * where a field says so. Such a call gets FAE_INVALID_ARGUMENT. Interleaved views do not overlap.
 *
 * Structs that start with `struct_size` only ever grow at their end, and fields beyond a caller's
 * `struct_size` take their defaults. Start from the FAE_*_INIT macros.
 */
#ifndef FLASHATTN_EXT_H
#define FLASHATTN_EXT_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define FAE_VERSION 100 /* major * 10000 + minor * 100 + patch */

#define FAE_FP8_BLOCK 128 /* tokens that share a per-block descale */
#define FAE_MAX_MERGE_PARTS 16
#define FAE_MAX_TREE_QUERIES 64
#define FAE_MASK_BLOCK 64          /* the queries, and the keys, of one pattern of a mask */
#define FAE_MASK_PATTERN_WORDS 256 /* int32 in one such pattern */

#if defined(__GNUC__)
#define FAE_API __attribute__((visibility("default")))
#else
#define FAE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The same type as cudaStream_t, so that this header needs no CUDA header. */
typedef struct CUstream_st* fae_stream;

typedef enum fae_status {
  FAE_OK = 0,
  FAE_INVALID_ARGUMENT = 1,
  FAE_UNSUPPORTED = 2, /* a valid call that this GPU or this build cannot run */
  FAE_WORKSPACE_TOO_SMALL = 3,
  FAE_CUDA_ERROR = 4
} fae_status;

typedef enum fae_dtype {
  FAE_ABSENT = 0, /* an optional tensor that is not given */
  FAE_FLOAT16 = 1,
  FAE_BFLOAT16 = 2,
  FAE_FLOAT32 = 3,
  FAE_INT32 = 4,
  FAE_INT64 = 5,
  FAE_FLOAT8_E4M3 = 6, /* true value = stored value * descale */
  FAE_BOOL = 7         /* one byte; any value but 0 is true */
} fae_dtype;

/* A family of kernels. The sm90 and sm100 families use the sm80 kernels for what their own lack. */
typedef enum fae_kernels {
  FAE_KERNELS_AUTO = 0, /* by the device's compute capability */
  FAE_KERNELS_SM80 = 1,
  FAE_KERNELS_SM80_99K = 2, /* the sm80 tiles for GPUs with 99 KB of shared memory */
  FAE_KERNELS_SM90 = 3,
  FAE_KERNELS_SM100 = 4, /* never chosen by AUTO: these have not yet run on a Blackwell GPU */
  /* As AUTO, but the kernels for short sequences serve every call that they can: forward at any
   * length, and backward up to 512 keys. The values above never use them. */
  FAE_KERNELS_SHORT = 5
} fae_kernels;

/* What a kernel stores in `error_word` when it meets a bad value in an index tensor. */
typedef enum fae_index_error {
  FAE_INDEX_OK = 0,
  FAE_BAD_CU_SEQLENS_Q = 1,
  FAE_BAD_CU_SEQLENS_K = 2,
  FAE_BAD_SEQUSED_Q = 3,
  FAE_BAD_SEQUSED_K = 4,
  FAE_BAD_BLOCK_TABLE = 5,
  FAE_BAD_CACHE_BATCH_IDX = 6,
  FAE_BAD_CACHE_LEFTPAD = 7,
  FAE_CACHE_IS_FULL = 8,
  FAE_ROTARY_IS_SHORT = 9,
  FAE_DESCALE_IS_SHORT = 10,
  FAE_BAD_CU_SEQLENS_K_NEW = 11,
  FAE_BAD_SLOTS = 12,
  FAE_BAD_INDICES = 13
} fae_index_error;

/* Device memory. Strides count elements. A zeroed struct is an absent tensor. */
typedef struct fae_tensor {
  void* data;
  int32_t dtype; /* fae_dtype */
  int32_t ndim;
  int64_t sizes[4];
  int64_t strides[4];
} fae_tensor;

/* B sequences, Nq and Nk tokens each or Tq and Tk packed; H query heads, Hk KV heads.
 *
 *           dense            packed (cu_seqlens_q and cu_seqlens_k given)
 *   q       (B, Nq, H, d)    (Tq, H, d)
 *   k       (B, Nk, Hk, d)   (Tk, Hk, d)
 *   v       (B, Nk, Hk, dv)  (Tk, Hk, dv)
 *   out     (B, Nq, H, dv)   (Tq, H, dv)
 *   lse     (B, H, Nq)       (H, Tq)
 *
 * q, k, v, out and their gradients share one 16-bit dtype, except that in fae_forward k and v, or
 * q, k and v, may be e4m3. Their head sizes are at most 512. Their last stride is 1; their address,
 * other strides and head size are multiples of 16 bytes. All other tensors may have any strides.
 *
 * fae_forward also takes absorbed MLA: d = 576 with dv = 512. If v is the first channels of k, with
 * the same address and strides, each row is read once.
 *
 * Query i sits at key position p = i + Nk - Nq, by its own sequence's lengths. */
typedef struct fae_forward_args {
  size_t struct_size;
  float softmax_scale;  /* NaN: 1 / sqrt(d), or with qv 1 / sqrt(d + dv) */
  int32_t window_left;  /* keeps keys j >= p - window_left; -1: unbounded */
  int32_t window_right; /* keeps keys j <= p + window_right; -1: unbounded */
  int32_t causal;       /* non-zero: window_right is 0 */
  fae_tensor q, k, v;
  fae_tensor out;                        /* in fae_forward, may be the very same view as q */
  fae_tensor lse;                        /* float32; optional in fae_forward */
  fae_tensor cu_seqlens_q, cu_seqlens_k; /* optional, int32 (B + 1): offsets of packed sequences */
  fae_tensor seqused_q, seqused_k;       /* optional, int32 (B): only the first n tokens count */
  fae_tensor alibi_slopes;               /* optional, float32 (H) or (B, H) */
  fae_tensor sinks;        /* optional, float32 (H): adds exp(sink) to the denominator */
  fae_tensor rng_state;    /* int64 (2), any bits, read by the kernel; needed if dropout_p > 0 */
  float softcap;           /* c > 0: score = c * tanh(score / c) */
  float dropout_p;         /* in [0, 1) */
  int32_t attention_chunk; /* c > 0: also keeps only keys with j / c == p / c */
  int32_t kernels;         /* fae_kernels */
  /* Optional, writable by the device. A bad value in an index tensor gives NaN in the rows
   * concerned and a fae_index_error here. The library never clears it. */
  int32_t* error_word;

  /* Non-zero, or implied by one of the next four: k and v are a KV cache, and fae_backward refuses
   * the call. They are then (rows or pages, slots, Hk, d) for dense and packed q alike, and
   * cu_seqlens_k is absent. Sequence b's keys lie in its slots from cache_leftpad[b] up to
   * seqused_k[b]. No other slot or table entry affects the result. A seqused_k of -1 marks an
   * unused row, which has no keys. */
  int32_t kv_cache;
  int32_t batch_invariant;  /* non-zero: a row's bits depend only on its query and its keys */
  fae_tensor block_table;   /* optional, int32 (B, max_pages): each sequence's pages, in order */
  fae_tensor block_table_v; /* optional, likewise: the pages of v, where they are not k's */
  /* Optional, int32 (B): each sequence's row of k and v, or of the block tables, which may then
   * have any number of rows. Absent, sequence b has row b. */
  fae_tensor cache_batch_idx;
  fae_tensor cache_leftpad; /* optional, int32 (B) */
  /* Optional, float32, ignored for a 16-bit tensor. Each is one element; or (B, Hk), for q too; or,
   * unpaged, (B, the tensor's heads, blocks), by FAE_FP8_BLOCK tokens from a sequence's start. */
  fae_tensor q_descale, k_descale, v_descale;
  int32_t num_splits; /* the most splits of a sequence's keys (split-KV); 0: no limit */
  /* With packed q and a cache: no sequence has more queries; 0: unknown. At 32 or less the kernels
   * for prefill are not launched. A bound that is too low costs time, and nothing else. */
  int32_t max_seqlen_q;
  /* Optional, float32, shaped as lse, for e4m3 q without a cache: added to each of a row's products
   * q.k, before the scale. fae_quantize_fp8 gives them. */
  fae_tensor score_offsets;

  /* Masks and biases, for dense 16-bit calls without a cache. An axis marked `|1` may have size 1.
   *
   * A mask is combined by AND with the window. Give at most one of attn_mask, mask_blocks and
   * mask_ranges. A row that keeps no key has out 0 and lse -inf. */
  fae_tensor attn_mask; /* optional, bool (B|1, H|1, Nq|1, Nk|1): true keeps the key */
  /* Optional, int32 (B|1, H|1, ceil(Nq / mask_block_q), ceil(Nk / mask_block_k)). 1 keeps a block's
   * keys, n + 2 those of pattern n in each 64 x 64 of it, and any other value none. */
  fae_tensor mask_blocks;
  fae_tensor mask_patterns; /* optional, contiguous int32 (n, 256), from fae_pack_mask */
  /* Optional, int32 (B|1, Nq, 2), contiguous in the last two axes and aligned to 8 bytes. A query
   * keeps the keys from its first value up to, but not including, its second. */
  fae_tensor mask_ranges;
  int32_t mask_block_q, mask_block_k; /* positive multiples of FAE_MASK_BLOCK */
  /* Optional, q's dtype or float32, (B|1, H|1, Nq|1, Nk|1): added to the scores after softcap and
   * ALiBi. -inf, or the dtype's lowest finite value, hides the key. It is fastest in q's dtype,
   * with its address and strides as q's must be. */
  fae_tensor attn_bias;

  /* These two need a KV cache. Optional, bool (B, N, N) with N up to FAE_MAX_TREE_QUERIES; for
   * dense q, N is Nq. In a sequence of n <= N queries, query i keeps the jth of the last n keys
   * only if [b, i, j] is true. A sequence with more queries has no tree. */
  fae_tensor tree_mask;
  /* Optional, int32 (B, Nq, 2) or packed (Tq, 2), with any values. A query also keeps the keys from
   * its first value up to, but not including, its second, whatever causal and window_right say.
   * window_left, attention_chunk and tree_mask still apply. Keys count from cache_leftpad. */
  fae_tensor key_ranges;

  /* These two have no backward pass. Optional, 16-bit, shaped and aligned as out: adds qv.v to each
   * product q.k, before the scale. d is then at most 64, and q and k may both be absent. */
  fae_tensor qv;
  /* Optional, int32 (T, Hk, n): sparse attention. q is then (T, H, d), k is (slots, Hk, d), v is
   * (slots, Hk, dv), and lse is (H, T). Each token attends to the slots in its list, in which -1 is
   * no slot. Such a call has no other index tensor, and no mask, bias, window, ALiBi, dropout or
   * batch_invariant. A descale is one element, or (T, Hk). */
  fae_tensor indices;

  /* No sequence has more keys; 0: unknown. Like max_seqlen_q, it only guides the choice of kernels,
   * and a bound that is too low costs time, and nothing else. */
  int32_t max_seqlen_k;
  int32_t reserved; /* 0 */
} fae_forward_args;

typedef struct fae_backward_args {
  size_t struct_size;
  /* The forward call. Its `out` and `lse` are inputs here, and may be merged over more keys. */
  const fae_forward_args* forward;
  fae_tensor dout;
  fae_tensor dlse;       /* optional, float32, shaped as lse */
  fae_tensor dq, dk, dv; /* overwritten */
  fae_tensor dsinks;     /* optional, float32 (H), overwritten */
  int32_t deterministic; /* non-zero: the same bits on every run */
  int32_t reserved;      /* 0 */
  fae_tensor dbias;      /* optional, with attn_bias's shape and dtype, overwritten */
} fae_backward_args;

/* Turns a bool mask into mask_blocks and mask_patterns, with blocks of FAE_MASK_BLOCK. That saves
 * each call that uses the mask from reading all of it. */
typedef struct fae_pack_mask_args {
  size_t struct_size;
  fae_tensor mask;   /* bool (B, H, Nq, Nk) */
  fae_tensor blocks; /* contiguous int32 (B, H, ceil(Nq / 64), ceil(Nk / 64)), overwritten */
  /* Optional, contiguous int32 (the number of blocks, 256), overwritten. Pattern n is that of the
   * nth block. A caller may keep only the patterns that `blocks` names, and renumber them. */
  fae_tensor patterns;
} fae_pack_mask_args;

/* Writes new keys and values into a KV cache, and applies rotary embeddings. A sequence that has no
 * room, or whose positions pass the rotary tables, writes nothing; nor does a token with a bad
 * page. A cache_seqlens of -1 marks an unused row, which writes nothing and is no error. */
typedef struct fae_append_args {
  size_t struct_size;
  fae_tensor k, v; /* 16-bit, (B, Nnew, Hk, d) and (B, Nnew, Hk, dv), or packed */
  /* Their dtype, or e4m3: divided by the descale, and saturated. The two may be one pool if
   * block_table_v is given, or if both get the same values: v and v_cache are the same channels
   * of k and k_cache, without rotary, and for e4m3 with one descale for both. */
  fae_tensor k_cache, v_cache;
  fae_tensor cache_seqlens; /* int32 (B): the slot that each sequence's first new token takes */
  /* Optional, int32 (B), overwritten. Where each cache now ends, for fae_forward. An unused row
   * keeps its -1. A sequence that failed gets another negative value, and so NaN from that call. */
  fae_tensor seqused_k;
  fae_tensor block_table, block_table_v, cache_batch_idx,
      cache_leftpad;               /* as in fae_forward_args */
  fae_tensor k_descale, v_descale; /* likewise */
  /* Optional, float32 or k's dtype, (positions, r / 2). They rotate the first r channels of k,
   * and of q. A token's position is its slot. */
  fae_tensor rotary_cos, rotary_sin;
  /* Optional, k's dtype, (B, Nq, H, d) or packed; they may be the same view. Without q_rotated,
   * only q's shape is read, for seqused_q. */
  fae_tensor q, q_rotated;
  int32_t rotary_interleaved; /* non-zero: pairs channels (2m, 2m + 1); 0: (m, m + r / 2) */
  int32_t q_advances;  /* non-zero: query i is at cache_seqlens + i; 0: all are at the first */
  int32_t* error_word; /* as in fae_forward_args */
  /* Optional, int32 (B): only the first n new tokens of a sequence are appended and rotated. If q
   * is given, this holds only for the sequences that have as many new keys as queries. */
  fae_tensor seqused_q;
  /* Optional, int32 (B + 1). With the first, k and v are packed, as (Tnew, Hk, d) and
   * (Tnew, Hk, dv). With the second, q is (Tq, H, d). After a bad offset nothing is appended. */
  fae_tensor cu_seqlens_k_new, cu_seqlens_q;
} fae_append_args;

/* Writes packed tokens to the slots of a KV cache that the caller has chosen. Slot s is row
 * s % page_size of page s / page_size. Head sizes have no upper limit here. */
typedef struct fae_write_args {
  size_t struct_size;
  fae_tensor k, v; /* 16-bit or e4m3, (T, Hk, d) and (T, Hk, dv) */
  /* (pages, page_size, Hk, d or dv), or (slots, Hk, d or dv). Their dtype, or e4m3: 16-bit values
   * are then divided by the descale, and saturated. The two may overlap if v and v_cache are the
   * same channels of k and k_cache, and any descale that is used is the same view for both. */
  fae_tensor k_cache, v_cache;
  /* int32 or int64 (T), with no slot twice. -1 skips a token. So does any other value outside the
   * cache, which gives FAE_BAD_SLOTS. */
  fae_tensor slots;
  /* Optional, float32: one element, (Hk) or (1, Hk). Ignored if k has the dtype of k_cache. */
  fae_tensor k_descale, v_descale;
  int32_t* error_word; /* as in fae_forward_args */
} fae_write_args;

/* Merges the results of attention over disjoint sets of keys. The head size has no upper limit. */
typedef struct fae_merge_args {
  size_t struct_size;
  size_t count; /* of parts, from 1 to FAE_MAX_MERGE_PARTS */
  /* `count` tensors in host memory, each shaped as out; all 16-bit or all float32. */
  const fae_tensor* outs;
  /* Likewise, shaped as lse. Where one is -inf, that row of its part is ignored. */
  const fae_tensor* lses;
  fae_tensor out; /* 16-bit or float32, dense or packed; may be one of `outs` */
  fae_tensor lse; /* optional, float32; may be one of `lses` */
} fae_merge_args;

/* Quantises q, k and v to e4m3, with a descale for each head and block of FAE_FP8_BLOCK tokens from
 * a sequence's start: the block's largest finite size over 448, and at least 2^-48. NaN and
 * infinity are stored as NaN. Tokens that do not count are not read, and are stored as 0.
 *
 * First the channels of q and k are multiplied by one orthogonal matrix, which keeps the scores and
 * spreads outliers: signs drawn from `seed`, then a normalised Hadamard transform. That is
 * block-diagonal, by powers of two, longest first: 96 channels are 64 and 32. */
typedef struct fae_quantize_args {
  size_t struct_size;
  fae_tensor q, k, v; /* 16-bit, dense or packed, as in fae_forward_args; head sizes up to 256 */
  /* e4m3, overwritten. They have those shapes, with each head size rounded
   * up to a multiple of 16; the added channels are 0. */
  fae_tensor q_out, k_out, v_out;
  /* float32 (B, the tensor's heads, blocks), overwritten. Dense, blocks is ceil(N / FAE_FP8_BLOCK).
   * Packed, it is any number that covers the longest sequence; tokens past it are stored as NaN,
   * with FAE_DESCALE_IS_SHORT. */
  fae_tensor q_descale, k_descale, v_descale;
  fae_tensor cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k; /* as in fae_forward_args */
  uint64_t seed;
  int32_t hadamard_channels; /* rotates only the first n, a multiple of 8; 0: none; -1: all */
  int32_t reserved;          /* 0 */
  int32_t* error_word;       /* as in fae_forward_args */
  /* Optional, float32, shaped as lse, overwritten. If given, k_out is rounded after a large mean is
   * taken off each sequence's keys, and these are q.mean. Pass them on to fae_forward. */
  fae_tensor score_offsets;
} fae_quantize_args;

/* A GPU to plan for, which need not be present. */
typedef struct fae_device {
  size_t struct_size;
  int32_t compute_capability; /* major * 10 + minor */
  int32_t sm_count;
  const char* name; /* optional, for messages */
} fae_device;

/* What a call would run. */
typedef struct fae_plan {
  size_t struct_size;
  const char* kernel; /* the name of a row of the kernel table; lives as long as the library */
  int32_t kernels;    /* fae_kernels, never AUTO */
  int32_t tile_q;     /* query rows per tile */
  int32_t tile_kv;    /* keys per tile */
  int32_t splits;     /* thread blocks that share one tile's work */
  size_t workspace_bytes;
  const char* dbias_kernel; /* the row that writes dbias, or NULL if the call has none */
} fae_plan;

/* clang-format off */
#define FAE_TENSOR_INIT {NULL, FAE_ABSENT, 0, {0, 0, 0, 0}, {0, 0, 0, 0}}
#define FAE_FORWARD_ARGS_INIT                                                            \
  {sizeof(fae_forward_args), NAN, -1, -1, 0,                                             \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, 0.0f, 0.0f, 0, FAE_KERNELS_AUTO, NULL, 0, 0,        \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, 0, 0, FAE_TENSOR_INIT, FAE_TENSOR_INIT,             \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_MASK_BLOCK, FAE_MASK_BLOCK,    \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   0, 0}
#define FAE_APPEND_ARGS_INIT                                                             \
  {sizeof(fae_append_args), FAE_TENSOR_INIT,                                             \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   1, 1, NULL, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT}
#define FAE_WRITE_ARGS_INIT                                                              \
  {sizeof(fae_write_args), FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,            \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, NULL}
#define FAE_MERGE_ARGS_INIT                                                              \
  {sizeof(fae_merge_args), 0, NULL, NULL, FAE_TENSOR_INIT, FAE_TENSOR_INIT}
#define FAE_QUANTIZE_ARGS_INIT                                                           \
  {sizeof(fae_quantize_args), FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,         \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,  \
   0, -1, 0, NULL, FAE_TENSOR_INIT}
#define FAE_BACKWARD_ARGS_INIT                                                           \
  {sizeof(fae_backward_args), NULL, FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT,   \
   FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT, 0, 0, FAE_TENSOR_INIT}
#define FAE_PACK_MASK_ARGS_INIT                                                          \
  {sizeof(fae_pack_mask_args), FAE_TENSOR_INIT, FAE_TENSOR_INIT, FAE_TENSOR_INIT}
#define FAE_DEVICE_INIT {sizeof(fae_device), 0, 0, NULL}
#define FAE_PLAN_INIT {sizeof(fae_plan), NULL, 0, 0, 0, 0, 0, NULL}
/* clang-format on */

/* The workspace is device memory at any address, and may be NULL if 0 bytes are needed. */
FAE_API fae_status fae_forward(const fae_forward_args* args, void* workspace, size_t bytes,
                               fae_stream stream);
FAE_API fae_status fae_backward(const fae_backward_args* args, void* workspace, size_t bytes,
                                fae_stream stream);
FAE_API fae_status fae_append_kv(const fae_append_args* args, void* workspace, size_t bytes,
                                 fae_stream stream);
FAE_API fae_status fae_merge(const fae_merge_args* args, void* workspace, size_t bytes,
                             fae_stream stream);
FAE_API fae_status fae_quantize_fp8(const fae_quantize_args* args, void* workspace, size_t bytes,
                                    fae_stream stream);
FAE_API fae_status fae_write_kv(const fae_write_args* args, fae_stream stream);
FAE_API fae_status fae_pack_mask(const fae_pack_mask_args* args, fae_stream stream);

/* Bytes that suffice for this call, and for every call with the same options and smaller sizes.
 * These check the arguments but read no `data` pointer. */
FAE_API fae_status fae_forward_workspace(const fae_forward_args* args, size_t* bytes);
FAE_API fae_status fae_backward_workspace(const fae_backward_args* args, size_t* bytes);
FAE_API fae_status fae_append_kv_workspace(const fae_append_args* args, size_t* bytes);
FAE_API fae_status fae_merge_workspace(const fae_merge_args* args, size_t* bytes);
FAE_API fae_status fae_quantize_fp8_workspace(const fae_quantize_args* args, size_t* bytes);

/* What exactly this call would run on `device` (NULL: the current one). Its `workspace_bytes` may
 * be less than the bound above. These read no `data` pointer, and need no GPU if given a device. */
FAE_API fae_status fae_forward_plan(const fae_forward_args* args, const fae_device* device,
                                    fae_plan* plan);
FAE_API fae_status fae_backward_plan(const fae_backward_args* args, const fae_device* device,
                                     fae_plan* plan);

/* The name of compiled kernel `index`, from 0 up; NULL after the last. */
FAE_API const char* fae_kernel_name(int index);

/* Why this thread's last failed call failed. */
FAE_API const char* fae_last_error(void);

/* The message for a value found in `error_word`. */
FAE_API const char* fae_index_error_message(int32_t error);

/* FAE_VERSION of the library that is loaded. */
FAE_API int fae_version(void);

#ifdef __cplusplus
}
#endif

#endif /* FLASHATTN_EXT_H */
