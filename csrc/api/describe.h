// Turns checked arguments into the kernels' terms: views of tensors, params and features.
#pragma once

#include "api/argument.h"
#include "common/params/forward.h"
#include "plan/problem.h"

namespace fae {

Problem<InferenceParams> describe(fae_forward_args const& args);
Problem<BackwardParams> describe(fae_forward_args const& forward, fae_backward_args const& args);

// The size and stride of the nth axis from the end. An axis that is missing, or of size 1, gets
// stride 0.
inline int size_from_end(fae_tensor const& tensor, int nth) {
  return tensor.sizes[tensor.ndim - nth];
}

inline int64_t stride_from_end(fae_tensor const& tensor, int nth) {
  return nth <= tensor.ndim && size_from_end(tensor, nth) > 1 ? tensor.strides[tensor.ndim - nth]
                                                              : 0;
}

// A TensorView counts 16-bit words, each of which holds two e4m3 values.
inline TensorView view_of(fae_tensor const& tensor) {
  if (!given(tensor)) return {};
  int const per_word = tensor.dtype == FAE_FLOAT8_E4M3 ? 2 : 1;
  int const cols = size_from_end(tensor, 1) / per_word;
  if (Shape(tensor).empty()) return {.cols = cols};
  return {.data = static_cast<uint16_t*>(tensor.data),
          .batch_stride = stride_from_end(tensor, 4) / per_word,
          .row_stride = stride_from_end(tensor, 3) / per_word,
          .head_stride = stride_from_end(tensor, 2) / per_word,
          .cols = cols};
}

inline DType dtype_of(fae_tensor const& tensor) {
  return tensor.dtype == FAE_FLOAT16 ? DType::fp16 : DType::bf16;
}

// A view that takes `axes` indices. The tensor may lack leading axes, and is then broadcast along
// them.
template <class T, int kMaxAxes = 3>
StridedView<T, kMaxAxes> strided(fae_tensor const& tensor, int axes = 1) {
  StridedView<T, kMaxAxes> view = {};
  if (!given(tensor)) return view;
  view.data = static_cast<T*>(tensor.data);
  for (int axis = 0; axis < axes; ++axis) view.strides[axis] = stride_from_end(tensor, axes - axis);
  return view;
}

inline SeqlenInfo seqlen_info_of(fae_tensor const& tensor, fae_tensor const& cu_seqlens,
                                 fae_tensor const& seqused) {
  return {.rows = size_from_end(tensor, 3),
          .heads = size_from_end(tensor, 2),
          .cu_seqlens = strided<int const>(cu_seqlens),
          .seqused = strided<int const>(seqused)};
}

}  // namespace fae
