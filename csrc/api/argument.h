// Checking one tensor argument. Every failure names the argument, its value and the remedy.
#pragma once

#include <algorithm>
#include <cinttypes>
#include <initializer_list>
#include <string>

#include "common/problem/geometry.h"
#include "plan/error.h"

namespace fae {

inline constexpr fae_status kInvalid = FAE_INVALID_ARGUMENT;

// Planning and workspace queries come before the caller has memory to point to.
enum class Pointers { ignore, check };

inline bool given(fae_tensor const& tensor) { return tensor.dtype != FAE_ABSENT; }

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

  // Axes counted from the end, so that dense and varlen tensors read alike.
  int64_t cols() const { return sizes[ndim - 1]; }
  int64_t heads() const { return sizes[ndim - 2]; }
  int64_t rows() const { return sizes[ndim - 3]; }

  Shape with_cols(int64_t cols) const {
    Shape shape = *this;
    shape.sizes[ndim - 1] = cols;
    return shape;
  }

  Shape with_heads(int64_t heads) const {
    Shape shape = *this;
    shape.sizes[ndim - 2] = heads;
    return shape;
  }

  bool empty() const { return std::count(sizes, sizes + ndim, 0) > 0; }

  std::string text() const {
    std::string text = "(";
    for (int i = 0; i < ndim; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
    return text + (ndim == 1 ? ",)" : ")");
  }
};

inline char const* dtype_name(int dtype) {
  constexpr char const* kNames[] = {"absent", "float16", "bfloat16",      "float32",
                                    "int32",  "int64",   "float8_e4m3fn", "bool"};
  return 0 <= dtype && dtype < int(std::size(kNames)) ? kNames[dtype] : "unknown";
}

inline bool is_16_bit(int dtype) { return dtype == FAE_FLOAT16 || dtype == FAE_BFLOAT16; }

inline int element_bytes(int dtype) {
  if (dtype == FAE_FLOAT8_E4M3 || dtype == FAE_BOOL) return 1;
  return dtype == FAE_INT64 ? 8 : is_16_bit(dtype) ? 2 : 4;
}

// How many elements of q, k, v or a result fill the 16 bytes that the kernels move at a time.
inline int vector_elements(int dtype) {
  return dtype == FAE_FLOAT8_E4M3 ? 16 : dtype == FAE_FLOAT32 ? 4 : 8;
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
    return aligned_to(element_bytes(dtype));
  }

  // Kernels move these tensors 16 bytes at a time.
  Argument const& has_aligned_rows() const {
    if (!given(tensor_) || Shape(tensor_).empty()) return *this;
    int const last = tensor_.ndim - 1;
    if (tensor_.strides[last] != 1) {
      fail(kInvalid, "%s has last stride %" PRId64 ". Copy it so that its last stride is 1.", name_,
           tensor_.strides[last]);
    }
    int const multiple = vector_elements(tensor_.dtype);
    for (int axis = 0; axis < last; ++axis) {
      int64_t const stride = tensor_.strides[axis];
      if (tensor_.sizes[axis] > 1 && (stride < 0 || stride % multiple != 0)) {
        fail(kInvalid,
             "%s has stride %" PRId64
             " on axis %d. Copy it so that its strides are multiples of %d, none negative.",
             name_, stride, axis, multiple);
      }
    }
    return aligned_to(16);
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

  Argument const& is_contiguous(int first_axis = 0) const {
    if (!given(tensor_) || Shape(tensor_).empty()) return *this;
    int64_t wanted = 1;
    for (int axis = tensor_.ndim - 1; axis >= first_axis; wanted *= tensor_.sizes[axis--]) {
      if (tensor_.sizes[axis] > 1 && tensor_.strides[axis] != wanted) {
        fail(kInvalid,
             "%s has stride %" PRId64 " on axis %d. Make it contiguous, with stride %" PRId64
             " there.",
             name_, tensor_.strides[axis], axis, wanted);
      }
    }
    return *this;
  }

  Argument const& aligned_to(int bytes) const {
    if (pointers_ == Pointers::check && !Shape(tensor_).empty() &&
        reinterpret_cast<uintptr_t>(tensor_.data) % bytes != 0) {
      fail(kInvalid, "%s starts at address %p. Copy it to one that is a multiple of %d.", name_,
           tensor_.data, bytes);
    }
    return *this;
  }

 private:
  char const* name_;
  fae_tensor const& tensor_;
  Pointers pointers_;
};

enum class Layout { dense, varlen, cache, sparse };

inline void check_axes(char const* name, fae_tensor const& tensor, Layout layout) {
  Shape const shape(tensor);
  if (tensor.ndim != (layout == Layout::varlen || layout == Layout::sparse ? 3 : 4)) {
    fail(kInvalid, "%s has %d dimensions, %s. Give it the layout %s.", name, tensor.ndim,
         shape.text().c_str(),
         layout == Layout::varlen   ? "(tokens, heads, head_dim), as cu_seqlens_q is given"
         : layout == Layout::sparse ? "(tokens or slots, heads, head_dim), as indices is given"
         : layout == Layout::cache
             ? "of a cache, (rows or pages, slots, heads, head_dim)"
             : "(batch, seqlen, heads, head_dim), or give cu_seqlens_q for packed sequences");
  }
  for (int axis = 0; axis < shape.ndim; ++axis) {
    if (shape.sizes[axis] < 0 || shape.sizes[axis] > kMaxRows) {
      fail(kInvalid, "%s has shape %s. Keep each size between 0 and %d.", name,
           shape.text().c_str(), kMaxRows);
    }
  }
}

inline void check_head_dim(char const* name, fae_tensor const& tensor, int max_head_dim) {
  Shape const shape(tensor);
  if (shape.cols() > max_head_dim) {
    fail(kInvalid, "%s has head size %" PRId64 ". Use at most %d, in more heads if need be.", name,
         shape.cols(), max_head_dim);
  }
  int const multiple = vector_elements(tensor.dtype);
  if (shape.cols() == 0 || shape.cols() % multiple != 0) {
    fail(kInvalid,
         "%s has head size %" PRId64
         ". Pad it with zeros to a multiple of %d, and give the softmax_scale of the true size.",
         name, shape.cols(), multiple);
  }
}

inline void check_layout(char const* name, fae_tensor const& tensor, Layout layout,
                         int max_head_dim = kMaxHeadDim) {
  check_axes(name, tensor, layout);
  check_head_dim(name, tensor, max_head_dim);
}

// Checks the offsets of packed sequences, and returns the number of sequences.
inline int64_t check_offsets(char const* name, fae_tensor const& offsets, Pointers pointers) {
  Shape const shape(offsets);
  if (offsets.ndim != 1 || shape.sizes[0] < 1 || shape.sizes[0] > kMaxRows) {
    fail(kInvalid, "%s has shape %s. Give the batch + 1 offsets of the sequences.", name,
         shape.text().c_str());
  }
  Argument(name, offsets, pointers).is(FAE_INT32, shape, "");
  return shape.sizes[0] - 1;
}

inline void check_heads(int64_t heads_q, int64_t heads_kv) {
  if (heads_kv > 0 ? heads_q % heads_kv == 0 : heads_q == 0) return;
  fail(kInvalid,
       "k has %" PRId64 " heads, which does not divide the %" PRId64
       " heads of q. Give k and v a head count that divides it, and check that the layout is "
       "(batch, seqlen, heads, head_dim).",
       heads_kv, heads_q);
}

inline Shape lse_shape(Shape const& q) {
  return q.ndim == 3 ? Shape{q.heads(), q.rows()} : Shape{q.sizes[0], q.heads(), q.rows()};
}

}  // namespace fae
