#include "api/validate.h"

#include <cmath>

#include "api/cache_arguments.h"
#include "api/call.h"
#include "api/mask_arguments.h"
#include "api/mla_arguments.h"
#include "api/overlap.h"

namespace fae {
namespace {

// The limit on softmax_scale and softcap, which the kernels multiply further.
constexpr float kMaxFactor = 1e30f;

void check_attention_tensors(fae_forward_args const& args, Pointers pointers) {
  auto const argument = [&](char const* name, fae_tensor const& tensor) {
    return Argument(name, tensor, pointers);
  };
  Layout const layout = given(args.indices)        ? Layout::sparse
                        : given(args.cu_seqlens_q) ? Layout::varlen
                                                   : Layout::dense;
  argument("q", args.q).required();
  argument("v", args.v).required();
  argument("k", args.k).required();
  int const dtype = args.q.dtype;
  if (!is_16_bit(dtype) && dtype != FAE_FLOAT8_E4M3) {
    fail(kInvalid, "q has dtype %s. Convert q, k and v to float16 or bfloat16.", dtype_name(dtype));
  }
  int const kv_dtype = args.k.dtype == FAE_FLOAT8_E4M3 ? FAE_FLOAT8_E4M3 : dtype;
  int const out_dtype = is_16_bit(dtype)                ? dtype
                        : args.out.dtype == FAE_FLOAT16 ? FAE_FLOAT16
                                                        : FAE_BFLOAT16;
  Layout const kv_layout = is_cache(args) && layout != Layout::sparse ? Layout::cache : layout;
  check_qk_layout("q", args.q, layout, args);
  check_qk_layout("k", args.k, kv_layout, args);
  check_layout("v", args.v, kv_layout);

  Shape const q(args.q);
  Shape k = Shape(args.k).with_cols(q.cols());
  if (kv_layout == Layout::dense) k.sizes[0] = q.sizes[0];
  int64_t const head_dim_v = Shape(args.v).cols();
  argument("q", args.q).is(dtype, q, "").has_aligned_rows();
  argument("k", args.k).is(kv_dtype, k, "q's batch and head size").has_aligned_rows();
  argument("v", args.v)
      .is(kv_dtype, k.with_cols(head_dim_v), "k's batch, length and heads")
      .has_aligned_rows();
  check_heads(q.heads(), k.heads());
  argument("out", args.out)
      .required()
      .is(out_dtype, q.with_cols(head_dim_v), "q's, with the head size of v")
      .has_aligned_rows();
  argument("lse", args.lse).is(FAE_FLOAT32, lse_shape(q), "one value per head and query");
  check_qv(args, pointers);
}

// Returns the number of sequences.
int64_t check_index_tensors(fae_forward_args const& args, Pointers pointers) {
  int64_t batch = args.q.sizes[0];
  if (given(args.indices)) check_sparse(args, pointers);
  if (is_cache(args) && given(args.cu_seqlens_k)) {
    fail(kInvalid, "cu_seqlens_k is given with a KV cache. Give the lengths as seqused_k instead.");
  }
  if (given(args.cu_seqlens_q)) {
    Shape const offsets(args.cu_seqlens_q);
    batch = check_offsets("cu_seqlens_q", args.cu_seqlens_q, pointers);
    Argument const key_offsets("cu_seqlens_k", args.cu_seqlens_k, pointers);
    if (!is_cache(args)) key_offsets.required().is(FAE_INT32, offsets, "that of cu_seqlens_q");
  } else if (given(args.cu_seqlens_k)) {
    fail(kInvalid, "cu_seqlens_k is given without cu_seqlens_q. Give both or neither.");
  }
  Argument("seqused_q", args.seqused_q, pointers).is(FAE_INT32, {batch}, "one per sequence");
  Argument("seqused_k", args.seqused_k, pointers).is(FAE_INT32, {batch}, "one per sequence");
  if (is_cache(args)) CacheArguments(args, args.k, args.v).check(batch, pointers);
  return batch;
}

void check_descales(fae_forward_args const& args, int64_t batch, Pointers pointers) {
  using Blocks = DescaleArgument::Blocks;
  Blocks const of_q = given(args.cu_seqlens_q) ? Blocks::as_needed : Blocks::exactly;
  Blocks const of_kv = given(args.block_table) || given(args.indices) ? Blocks::none
                       : is_cache(args)                               ? Blocks::as_needed
                                                                      : of_q;
  int64_t const kv_heads = Shape(args.k).heads();
  DescaleArgument{"q_descale", args.q_descale, args.q}.check(batch, kv_heads, of_q, pointers);
  DescaleArgument{"k_descale", args.k_descale, args.k}.check(batch, kv_heads, of_kv, pointers);
  DescaleArgument{"v_descale", args.v_descale, args.v}.check(batch, kv_heads, of_kv, pointers);
}

void check_cache_masks(fae_forward_args const& args, int64_t batch, Pointers pointers) {
  if (!given(args.tree_mask) && !given(args.key_ranges)) return;
  if (!is_cache(args)) {
    fail(kInvalid, "%s is given without a KV cache. Give a block_table, or set kv_cache.",
         given(args.tree_mask) ? "tree_mask" : "key_ranges");
  }
  bool const is_packed = given(args.cu_seqlens_q);
  int64_t const rows = Shape(args.q).rows();
  Argument("key_ranges", args.key_ranges, pointers)
      .is(FAE_INT32, is_packed ? Shape{rows, 2} : Shape{batch, rows, 2},
          "a begin and an end for each query");
  if (!given(args.tree_mask)) return;
  int64_t const queries = is_packed ? Shape(args.tree_mask).sizes[1] : rows;
  Argument("tree_mask", args.tree_mask, pointers)
      .is(FAE_BOOL, {batch, queries, queries}, "a square for each sequence's queries");
  if (queries < 0 || queries > FAE_MAX_TREE_QUERIES) {
    fail(kInvalid, "tree_mask has shape %s. Give trees of at most %d queries.",
         Shape(args.tree_mask).text().c_str(), FAE_MAX_TREE_QUERIES);
  }
}

// What makes this call one of inference, which has neither dropout nor a backward pass; or null.
char const* inference_feature(fae_forward_args const& args) {
  if (given(args.indices)) return "indices";
  if (given(args.qv)) return "qv";
  if (args.q.ndim > 0 && Shape(args.q).cols() == kMlaHeadDim) return "head size 576";
  return is_cache(args) ? "a KV cache" : args.k.dtype == FAE_FLOAT8_E4M3 ? "e4m3" : nullptr;
}

void check_options(fae_forward_args const& args) {
  if (std::abs(args.softmax_scale) > kMaxFactor) {
    fail(kInvalid, "softmax_scale is %g. Give a finite number, at most %g in size.",
         args.softmax_scale, kMaxFactor);
  }
  if (args.window_left < -1 || args.window_right < -1) {
    fail(kInvalid, "window_size is (%d, %d). Give each side as 0 or more, or -1 for no bound.",
         args.window_left, args.window_right);
  }
  if (args.attention_chunk < 0) {
    fail(kInvalid, "attention_chunk is %d. Give a chunk length, or 0 for none.",
         args.attention_chunk);
  }
  if (!(0.f <= args.softcap && args.softcap <= kMaxFactor)) {
    fail(kInvalid, "softcap is %g. Give a positive cap of at most %g, or 0 for none.", args.softcap,
         kMaxFactor);
  }
  if (!(0.f <= args.dropout_p && args.dropout_p < 1.f)) {
    fail(kInvalid, "dropout_p is %g. Give a probability that is at least 0 and less than 1.",
         args.dropout_p);
  }
  if (char const* feature = inference_feature(args); feature && args.dropout_p > 0.f) {
    fail(kInvalid, "dropout_p is %g, but a call with %s has no dropout. Give 0.", args.dropout_p,
         feature);
  }
  if (args.num_splits < 0) {
    fail(kInvalid, "num_splits is %d. Give a positive bound, or 0 for none.", args.num_splits);
  }
  if (args.max_seqlen_q < 0) {
    fail(kInvalid, "max_seqlen_q is %d. Give a positive bound, or 0 for none.", args.max_seqlen_q);
  }
  if (args.max_seqlen_k < 0) {
    fail(kInvalid, "max_seqlen_k is %d. Give a positive bound, or 0 for none.", args.max_seqlen_k);
  }
  if (args.reserved != 0) fail(kInvalid, "reserved is %d. Set it to 0.", args.reserved);
  if (args.kernels < FAE_KERNELS_AUTO || args.kernels > FAE_KERNELS_SHORT) {
    fail(kInvalid, "kernels is %d. Give a fae_kernels value, such as FAE_KERNELS_AUTO.",
         args.kernels);
  }
}

void check_inputs(fae_forward_args const& args, Pointers pointers) {
  check_options(args);
  check_attention_tensors(args, pointers);
  int64_t const batch = check_index_tensors(args, pointers);
  check_descales(args, batch, pointers);
  check_cache_masks(args, batch, pointers);
  check_score_offsets(args.score_offsets, args.q, pointers);
  if (given(args.score_offsets) && (args.q.dtype != FAE_FLOAT8_E4M3 || is_cache(args))) {
    fail(kInvalid, "score_offsets is given with %s. Pass it only with what fae_quantize_fp8 gave.",
         is_cache(args) ? "a KV cache" : "16-bit q");
  }
  int64_t const heads = Shape(args.q).heads();
  Argument("alibi_slopes", args.alibi_slopes, pointers)
      .is(FAE_FLOAT32, args.alibi_slopes.ndim == 2 ? Shape{batch, heads} : Shape{heads},
          "(heads,) or (batch, heads)");
  Argument("sinks", args.sinks, pointers).is(FAE_FLOAT32, {heads}, "one per query head");
  Argument const rng_state("rng_state", args.rng_state, pointers);
  if (args.dropout_p > 0.f && pointers == Pointers::check) rng_state.required();
  rng_state.is(FAE_INT64, {2}, "128 random bits");
  MaskArguments(args).check(pointers);
}

void check_apart_from_inputs(std::initializer_list<Buffer> results, fae_forward_args const& args) {
  check_overlap(results, {{"q", args.q},
                          {"k", args.k},
                          {"v", args.v},
                          {"cu_seqlens_q", args.cu_seqlens_q},
                          {"cu_seqlens_k", args.cu_seqlens_k},
                          {"seqused_q", args.seqused_q},
                          {"seqused_k", args.seqused_k},
                          {"alibi_slopes", args.alibi_slopes},
                          {"sinks", args.sinks},
                          {"rng_state", args.rng_state},
                          {"score_offsets", args.score_offsets},
                          {"block_table", args.block_table},
                          {"block_table_v", args.block_table_v},
                          {"cache_batch_idx", args.cache_batch_idx},
                          {"cache_leftpad", args.cache_leftpad},
                          {"attn_mask", args.attn_mask},
                          {"mask_blocks", args.mask_blocks},
                          {"mask_patterns", args.mask_patterns},
                          {"mask_ranges", args.mask_ranges},
                          {"attn_bias", args.attn_bias},
                          {"tree_mask", args.tree_mask},
                          {"key_ranges", args.key_ranges},
                          {"qv", args.qv},
                          {"indices", args.indices},
                          DescaleArgument{"q_descale", args.q_descale, args.q}.buffer(),
                          DescaleArgument{"k_descale", args.k_descale, args.k}.buffer(),
                          DescaleArgument{"v_descale", args.v_descale, args.v}.buffer()});
}

}  // namespace

Argument check_score_offsets(fae_tensor const& offsets, fae_tensor const& q, Pointers pointers) {
  return Argument("score_offsets", offsets, pointers)
      .is(FAE_FLOAT32, lse_shape(Shape(q)), "one value per head and query");
}

void validate(fae_forward_args const& args, Pointers pointers) {
  check_inputs(args, pointers);
  Argument("out", args.out, pointers).is_writable();
  Argument("lse", args.lse, pointers).is_writable();
}

void validate(fae_forward_args const& forward, fae_backward_args const& args, Pointers pointers) {
  if (char const* feature = inference_feature(forward)) {
    fail(kInvalid,
         "forward is a call with %s, which has no backward pass. Give plain 16-bit k and v, "
         "with head sizes of at most %d.",
         feature, kMaxHeadDim);
  }
  check_inputs(forward, pointers);
  auto const like = [&](char const* name, fae_tensor const& tensor, fae_tensor const& model) {
    return Argument(name, tensor, pointers)
        .required()
        .is(model.dtype, model, "that of the tensor whose gradient it is")
        .has_aligned_rows();
  };
  Argument("lse", forward.lse, pointers).required();
  like("dout", args.dout, forward.out);
  like("dq", args.dq, forward.q).is_writable();
  like("dk", args.dk, forward.k).is_writable();
  like("dv", args.dv, forward.v).is_writable();
  Argument("dlse", args.dlse, pointers).is(FAE_FLOAT32, forward.lse, "that of lse");
  if (given(args.dsinks) && !given(forward.sinks)) {
    fail(kInvalid, "dsinks is given, but the forward call has no sinks. Leave dsinks absent.");
  }
  Argument("dsinks", args.dsinks, pointers)
      .is(FAE_FLOAT32, forward.sinks, "that of sinks")
      .is_writable();
  MaskArguments(forward).check_dbias(args.dbias, pointers);
  if (args.reserved != 0) fail(kInvalid, "reserved is %d. Set it to 0.", args.reserved);
}

// out may replace q, because every kernel is done with a row of q before that row of out is
// written.
void check_memory(fae_forward_args const* given, void* workspace, size_t bytes) {
  auto const args = read_struct<fae_forward_args>(given, FAE_FORWARD_ARGS_INIT, "args");
  check_apart_from_inputs({{"out", args.out, {&args.q, 1}},
                           {"lse", args.lse},
                           {"workspace", as_bytes(workspace, bytes)},
                           {"error_word", as_bytes(args.error_word, sizeof(int32_t))}},
                          args);
}

void check_memory(fae_backward_args const* given, void* workspace, size_t bytes) {
  auto const args = read_struct<fae_backward_args>(given, FAE_BACKWARD_ARGS_INIT, "args");
  auto const forward =
      read_struct<fae_forward_args>(args.forward, FAE_FORWARD_ARGS_INIT, "args->forward");
  fae_tensor const scratch = as_bytes(workspace, bytes);
  fae_tensor const error_word = as_bytes(forward.error_word, sizeof(int32_t));
  std::initializer_list<Buffer> const results = {{"dq", args.dq},           {"dk", args.dk},
                                                 {"dv", args.dv},           {"dsinks", args.dsinks},
                                                 {"dbias", args.dbias},     {"workspace", scratch},
                                                 {"error_word", error_word}};
  check_apart_from_inputs(results, forward);
  check_overlap(
      results,
      {{"out", forward.out}, {"lse", forward.lse}, {"dout", args.dout}, {"dlse", args.dlse}});
}

}  // namespace fae
