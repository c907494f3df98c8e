#include "api/mla_arguments.h"

#include "api/cache_arguments.h"
#include "api/mask_arguments.h"

namespace fae {
namespace {

// Narrower heads have kernels that are quick enough with K and V apart.
constexpr int kMaxNarrowHeadDim = 256;

// The channels from `begin` up to `end`. A query for a plan may have no address to move.
fae_tensor channels_of(fae_tensor tensor, int64_t begin, int64_t end) {
  if (tensor.ndim < 1 || tensor.ndim > 4) return tensor;
  tensor.sizes[tensor.ndim - 1] = end - begin;
  if (tensor.data)
    tensor.data = static_cast<char*>(tensor.data) + begin * element_bytes(tensor.dtype);
  return tensor;
}

// The axes of `tensor` in the given order, with an axis of size 1 for each kNewAxis.
constexpr int kNewAxis = -1;

fae_tensor with_axes(fae_tensor const& tensor, std::initializer_list<int> axes) {
  if (!given(tensor)) return tensor;
  fae_tensor result = {.data = tensor.data, .dtype = tensor.dtype};
  for (int const axis : axes) {
    result.sizes[result.ndim] = axis == kNewAxis ? 1 : tensor.sizes[axis];
    result.strides[result.ndim++] = axis == kNewAxis ? 0 : tensor.strides[axis];
  }
  return result;
}

void refuse_with_indices(char const* name, bool is_given) {
  if (!is_given) return;
  fail(kInvalid,
       "%s is given with indices, whose lists alone say what each query sees. Leave it out.", name);
}

}  // namespace

fae_forward_args with_rotary_parts(fae_forward_args args) {
  if (given(args.qv) && !given(args.q) && !given(args.k)) {
    args.q = channels_of(args.qv, 0, 0);
    args.k = channels_of(args.v, 0, 0);
  }
  return args;
}

int max_head_dim_qk(fae_tensor const& k, fae_tensor const& v) {
  bool const is_mla =
      k.ndim > 0 && Shape(k).cols() == kMlaHeadDim && v.ndim > 0 && Shape(v).cols() == kMaxHeadDim;
  return is_mla ? kMlaHeadDim : kMaxHeadDim;
}

void check_qk_layout(char const* name, fae_tensor const& tensor, Layout layout,
                     fae_forward_args const& args) {
  if (!given(args.qv)) return check_layout(name, tensor, layout, max_head_dim_qk(tensor, args.v));
  check_axes(name, tensor, layout);
  int64_t const cols = Shape(tensor).cols();
  if (cols > kMaxRopeDim) {
    fail(kInvalid,
         "%s has head size %" PRId64
         ", but beside qv it holds only the rotary channels. Use at most %d.",
         name, cols, kMaxRopeDim);
  }
  if (cols > 0) check_head_dim(name, tensor, kMaxRopeDim);
}

void check_qv(fae_forward_args const& args, Pointers pointers) {
  if (!given(args.qv)) return;
  if (!is_16_bit(args.q.dtype)) {
    fail(kInvalid, "qv is given with q of dtype %s. Give 16-bit q and qv; k and v may stay e4m3.",
         dtype_name(args.q.dtype));
  }
  Argument("qv", args.qv, pointers)
      .is(args.q.dtype, args.out, "q's, with the head size of v")
      .has_aligned_rows();
}

bool v_is_latent_of_k(fae_forward_args const& args) {
  int64_t const head_dim = Shape(args.k).cols();
  int64_t const rotary = head_dim - Shape(args.v).cols();
  if (head_dim <= kMaxNarrowHeadDim || rotary < 0 || rotary > kMaxRopeDim) return false;
  if (!is_16_bit(args.q.dtype) || given(args.block_table_v)) return false;
  // A query for a plan may have no addresses. The strides still tell a v that is narrower than k.
  return (args.k.data || rotary > 0) &&
         is_same_view(args.v, channels_of(args.k, 0, head_dim - rotary));
}

fae_forward_args with_latent_as_qv(fae_forward_args args) {
  int64_t const latent = Shape(args.v).cols();
  int64_t const head_dim = Shape(args.k).cols();
  args.qv = channels_of(args.q, 0, latent);
  args.q = channels_of(args.q, latent, head_dim);
  args.k = channels_of(args.k, latent, head_dim);
  return args;
}

void check_sparse(fae_forward_args const& args, Pointers pointers) {
  MaskArguments const masks(args);
  refuse_with_indices("cu_seqlens_q", given(args.cu_seqlens_q));
  refuse_with_indices("cu_seqlens_k", given(args.cu_seqlens_k));
  refuse_with_indices("seqused_q", given(args.seqused_q));
  refuse_with_indices("seqused_k", given(args.seqused_k));
  refuse_with_indices("kv_cache, or a table of a cache,", is_cache(args));
  refuse_with_indices("causal", args.causal);
  refuse_with_indices("window_size", args.window_left >= 0 || args.window_right >= 0);
  refuse_with_indices("attention_chunk", args.attention_chunk > 0);
  refuse_with_indices("alibi_slopes", given(args.alibi_slopes));
  refuse_with_indices("attn_mask", masks.has_mask());
  refuse_with_indices("attn_bias", masks.has_bias());
  refuse_with_indices("tree_mask", given(args.tree_mask));
  refuse_with_indices("key_ranges", given(args.key_ranges));
  if (args.batch_invariant) {
    fail(kInvalid, "batch_invariant is set with indices, which has no such mode. Leave it 0.");
  }
  if (!is_16_bit(args.q.dtype)) {
    fail(kInvalid, "indices is given with q of dtype %s. Give 16-bit q; k and v may stay e4m3.",
         dtype_name(args.q.dtype));
  }
  int64_t const keys = std::clamp<int64_t>(Shape(args.indices).sizes[2], 0, kMaxRows);
  Argument("indices", args.indices, pointers)
      .is(FAE_INT32, {Shape(args.q).rows(), Shape(args.k).heads(), keys},
          "a list of slots for each token and KV head");
}

fae_forward_args sparse_as_paged(fae_forward_args args) {
  for (fae_tensor* tensor : {&args.q, &args.k, &args.v, &args.qv, &args.out}) {
    *tensor = with_axes(*tensor, {0, kNewAxis, 1, 2});
  }
  args.lse = with_axes(args.lse, {1, 0, kNewAxis});
  args.block_table = with_axes(args.indices, {0, 2});
  return args;
}

}  // namespace fae
