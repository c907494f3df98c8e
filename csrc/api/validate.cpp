#include "api/validate.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <initializer_list>
#include <string>

#include "api/failure.h"
#include "common/portable.h"

namespace fae {
namespace {

constexpr fae_status kInvalid = FAE_INVALID_ARGUMENT;
constexpr int kMaxHeadDim = 256;
constexpr float kMaxFactor = 1e30f;  // of softmax_scale and softcap, which kernels multiply further

struct Shape {
  int ndim = 0;
  int64_t sizes[4] = {};

  Shape(std::initializer_list<int64_t> list) : ndim(list.size()) {
    std::copy(list.begin(), list.end(), sizes);
  }
  Shape(fae_tensor const& tensor) : ndim(std::clamp(tensor.ndim, 0, 4)) {
    std::copy_n(tensor.sizes, ndim, sizes);
  }
  bool operator==(Shape const&) const = default;

  // Axes counted from the end, so that dense and packed tensors read alike.
  int64_t cols() const { return sizes[ndim - 1]; }
  int64_t heads() const { return sizes[ndim - 2]; }
  int64_t rows() const { return sizes[ndim - 3]; }

  Shape with_cols(int64_t cols) const {
    Shape shape = *this;
    shape.sizes[ndim - 1] = cols;
    return shape;
  }

  bool empty() const { return std::count(sizes, sizes + ndim, 0) > 0; }

  std::string text() const {
    std::string text = "(";
    for (int i = 0; i < ndim; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
    return text + (ndim == 1 ? ",)" : ")");
  }
};

char const* dtype_name(int dtype) {
  constexpr char const* kNames[] = {"absent", "float16", "bfloat16", "float32", "int32", "int64"};
  return 0 <= dtype && dtype < int(std::size(kNames)) ? kNames[dtype] : "unknown";
}

// One tensor argument. The checks chain, and pass an optional tensor that is absent.
class Argument {
 public:
  Argument(char const* name, fae_tensor const& tensor, Pointers pointers)
      : name_(name), tensor_(tensor), pointers_(pointers) {}

  Argument const& required() const {
    if (!given(tensor_)) fail(kInvalid, "%s is absent. Give its dtype, sizes and strides.", name_);
    return *this;
  }

  Argument const& is(int dtype, Shape const& shape, char const* meaning) const {
    if (!given(tensor_)) return *this;
    if (tensor_.dtype != dtype) {
      fail(kInvalid, "%s has dtype %s. Convert it to %s.", name_, dtype_name(tensor_.dtype),
           dtype_name(dtype));
    }
    if (tensor_.ndim != shape.ndim || Shape(tensor_) != shape) {
      fail(kInvalid, "%s has shape %s. Give it shape %s: %s.", name_, Shape(tensor_).text().c_str(),
           shape.text().c_str(), meaning);
    }
    if (pointers_ == Pointers::check && !shape.empty() && !tensor_.data) {
      fail(kInvalid, "%s has shape %s, but its data is NULL. Point it at device memory.", name_,
           shape.text().c_str());
    }
    return aligned_to(dtype == FAE_INT64 ? 8 : dtype >= FAE_FLOAT32 ? 4 : 16);
  }

  // Kernels move these tensors in 16-byte pieces.
  Argument const& has_aligned_rows() const {
    if (Shape(tensor_).empty()) return *this;
    int const last = tensor_.ndim - 1;
    if (tensor_.strides[last] != 1) {
      fail(kInvalid, "%s has last stride %" PRId64 ". Copy it so that its last stride is 1.", name_,
           tensor_.strides[last]);
    }
    for (int axis = 0; axis < last; ++axis) {
      int64_t const stride = tensor_.strides[axis];
      if (tensor_.sizes[axis] > 1 && (stride < 0 || stride % 8 != 0)) {
        fail(kInvalid,
             "%s has stride %" PRId64
             " on axis %d. Copy it so that its strides are multiples of 8, none negative.",
             name_, stride, axis);
      }
    }
    return *this;
  }

  Argument const& is_writable() const {
    if (!given(tensor_) || Shape(tensor_).empty()) return *this;
    for (int axis = 0; axis < tensor_.ndim; ++axis) {
      if (tensor_.sizes[axis] > 1 && tensor_.strides[axis] == 0) {
        fail(kInvalid,
             "%s has stride 0 on axis %d, so results would overwrite each other. Give every "
             "element its own memory.",
             name_, axis);
      }
    }
    return *this;
  }

 private:
  Argument const& aligned_to(int bytes) const {
    if (pointers_ == Pointers::check && !Shape(tensor_).empty() &&
        reinterpret_cast<uintptr_t>(tensor_.data) % bytes != 0) {
      fail(kInvalid, "%s starts at address %p. Copy it to one that is a multiple of %d.", name_,
           tensor_.data, bytes);
    }
    return *this;
  }

  char const* name_;
  fae_tensor const& tensor_;
  Pointers pointers_;
};

void check_layout(char const* name, fae_tensor const& tensor, bool packed) {
  Shape const shape(tensor);
  if (tensor.ndim != (packed ? 3 : 4)) {
    fail(kInvalid, "%s has %d dimensions, %s. Give it the layout %s.", name, tensor.ndim,
         shape.text().c_str(),
         packed ? "(tokens, heads, head_dim), as cu_seqlens_q is given"
                : "(batch, seqlen, heads, head_dim), or give cu_seqlens_q for packed sequences");
  }
  for (int axis = 0; axis < shape.ndim; ++axis) {
    if (shape.sizes[axis] < 0 || shape.sizes[axis] > kMaxRows) {
      fail(kInvalid, "%s has shape %s. Keep each size between 0 and %d.", name,
           shape.text().c_str(), kMaxRows);
    }
  }
  if (shape.cols() > kMaxHeadDim) {
    fail(kInvalid, "%s has head size %" PRId64 ". Use at most %d, in more heads if need be.", name,
         shape.cols(), kMaxHeadDim);
  }
  if (shape.cols() == 0 || shape.cols() % 8 != 0) {
    fail(kInvalid,
         "%s has head size %" PRId64
         ". Pad it with zeros to a multiple of 8, and give the softmax_scale of the true size.",
         name, shape.cols());
  }
}

void check_heads(int64_t heads_q, int64_t heads_kv) {
  if (heads_kv > 0 ? heads_q % heads_kv == 0 : heads_q == 0) return;
  fail(kInvalid,
       "k has %" PRId64 " heads, which does not divide the %" PRId64
       " heads of q. Give k and v a head count that divides it, and check that the layout is "
       "(batch, seqlen, heads, head_dim).",
       heads_kv, heads_q);
}

Shape lse_shape(Shape const& q) {
  return q.ndim == 3 ? Shape{q.heads(), q.rows()} : Shape{q.sizes[0], q.heads(), q.rows()};
}

void check_attention_tensors(fae_forward_args const& args, Pointers pointers) {
  auto const argument = [&](char const* name, fae_tensor const& tensor) {
    return Argument(name, tensor, pointers);
  };
  bool const packed = given(args.cu_seqlens_q);
  argument("q", args.q).required();
  argument("k", args.k).required();
  argument("v", args.v).required();
  int const dtype = args.q.dtype;
  if (dtype != FAE_FLOAT16 && dtype != FAE_BFLOAT16) {
    fail(kInvalid, "q has dtype %s. Convert q, k and v to float16 or bfloat16.", dtype_name(dtype));
  }
  check_layout("q", args.q, packed);
  check_layout("k", args.k, packed);
  check_layout("v", args.v, packed);

  Shape const q(args.q);
  Shape k = Shape(args.k).with_cols(q.cols());
  if (!packed) k.sizes[0] = q.sizes[0];
  int64_t const head_dim_v = Shape(args.v).cols();
  argument("q", args.q).is(dtype, q, "").has_aligned_rows();
  argument("k", args.k).is(dtype, k, "q's batch and head size").has_aligned_rows();
  argument("v", args.v)
      .is(dtype, k.with_cols(head_dim_v), "k's batch, length and heads")
      .has_aligned_rows();
  check_heads(q.heads(), k.heads());
  argument("out", args.out)
      .required()
      .is(dtype, q.with_cols(head_dim_v), "q's, with the head size of v")
      .has_aligned_rows();
  argument("lse", args.lse).is(FAE_FLOAT32, lse_shape(q), "one value per head and query");
}

// Returns the number of sequences.
int64_t check_index_tensors(fae_forward_args const& args, Pointers pointers) {
  int64_t batch = args.q.sizes[0];
  if (given(args.cu_seqlens_q)) {
    Shape const offsets(args.cu_seqlens_q);
    if (args.cu_seqlens_q.ndim != 1 || offsets.sizes[0] < 1 || offsets.sizes[0] > kMaxRows) {
      fail(kInvalid, "cu_seqlens_q has shape %s. Give the batch + 1 offsets of the sequences.",
           offsets.text().c_str());
    }
    batch = offsets.sizes[0] - 1;
    Argument("cu_seqlens_q", args.cu_seqlens_q, pointers).is(FAE_INT32, offsets, "");
    Argument("cu_seqlens_k", args.cu_seqlens_k, pointers)
        .required()
        .is(FAE_INT32, offsets, "that of cu_seqlens_q");
  } else if (given(args.cu_seqlens_k)) {
    fail(kInvalid, "cu_seqlens_k is given without cu_seqlens_q. Give both or neither.");
  }
  Argument("seqused_q", args.seqused_q, pointers).is(FAE_INT32, {batch}, "one per sequence");
  Argument("seqused_k", args.seqused_k, pointers).is(FAE_INT32, {batch}, "one per sequence");
  return batch;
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
  if (args.kernels < FAE_KERNELS_AUTO || args.kernels > FAE_KERNELS_SM90) {
    fail(kInvalid, "kernels is %d. Give a fae_kernels value, such as FAE_KERNELS_AUTO.",
         args.kernels);
  }
}

void check_inputs(fae_forward_args const& args, Pointers pointers) {
  check_options(args);
  check_attention_tensors(args, pointers);
  int64_t const batch = check_index_tensors(args, pointers);
  int64_t const heads = Shape(args.q).heads();
  Argument("alibi_slopes", args.alibi_slopes, pointers)
      .is(FAE_FLOAT32, args.alibi_slopes.ndim == 2 ? Shape{batch, heads} : Shape{heads},
          "(heads,) or (batch, heads)");
  Argument("sinks", args.sinks, pointers).is(FAE_FLOAT32, {heads}, "one per query head");
  Argument const rng_state("rng_state", args.rng_state, pointers);
  if (args.dropout_p > 0.f && pointers == Pointers::check) rng_state.required();
  rng_state.is(FAE_INT64, {2}, "128 random bits");
}

}  // namespace

void validate(fae_forward_args const& args, Pointers pointers) {
  check_inputs(args, pointers);
  Argument("out", args.out, pointers).is_writable();
  Argument("lse", args.lse, pointers).is_writable();
}

void validate(fae_forward_args const& forward, fae_backward_args const& args, Pointers pointers) {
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
  if (args.reserved != 0) fail(kInvalid, "reserved is %d. Set it to 0.", args.reserved);
}

}  // namespace fae
