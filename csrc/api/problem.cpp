#include "api/problem.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "api/validate.h"

namespace fae {
namespace {

// The size and stride of an axis counted from the end. A missing axis or one of size 1 has stride
// 0.
int size_from_end(fae_tensor const& tensor, int nth) { return tensor.sizes[tensor.ndim - nth]; }

int64_t stride_from_end(fae_tensor const& tensor, int nth) {
  return nth <= tensor.ndim && size_from_end(tensor, nth) > 1 ? tensor.strides[tensor.ndim - nth]
                                                              : 0;
}

Rows rows_of(fae_tensor const& tensor) {
  bool const empty = std::count(tensor.sizes, tensor.sizes + tensor.ndim, 0) > 0;
  if (empty) return {.cols = size_from_end(tensor, 1)};
  return {.data = static_cast<uint16_t*>(tensor.data),
          .batch_stride = stride_from_end(tensor, 4),
          .row_stride = stride_from_end(tensor, 3),
          .head_stride = stride_from_end(tensor, 2),
          .cols = size_from_end(tensor, 1)};
}

// With `axes` indices; the tensor may lack leading ones, and is then the same along them.
template <class T>
Strided<T> strided(fae_tensor const& tensor, int axes = 1) {
  Strided<T> view = {};
  if (!given(tensor)) return view;
  view.data = static_cast<T*>(tensor.data);
  for (int axis = 0; axis < axes; ++axis) view.strides[axis] = stride_from_end(tensor, axes - axis);
  return view;
}

Side side_of(fae_tensor const& tensor, fae_tensor const& offsets, fae_tensor const& used) {
  return {.rows = size_from_end(tensor, 3),
          .heads = size_from_end(tensor, 2),
          .offsets = strided<int const>(offsets),
          .used = strided<int const>(used)};
}

Geometry geometry_of(fae_forward_args const& args) {
  Side const q = side_of(args.q, args.cu_seqlens_q, args.seqused_q);
  Side const k = side_of(args.k, args.cu_seqlens_k, args.seqused_k);
  int const batch = given(args.cu_seqlens_q) ? args.cu_seqlens_q.sizes[0] - 1 : args.q.sizes[0];
  return {.batch = batch, .group = k.heads > 0 ? q.heads / k.heads : 0, .q = q, .k = k};
}

Window window_of(fae_forward_args const& args) {
  auto const bound = [](int side) {
    return side < 0 ? Window::kUnbounded : std::min(side, Window::kUnbounded);
  };
  return {.left = bound(args.window_left),
          .right = args.causal ? 0 : bound(args.window_right),
          .chunk = std::min(args.attention_chunk, Window::kUnbounded)};
}

ScoreParams score_of(fae_forward_args const& args) {
  // Softmax and ALiBi divide by the unit, so a scale near or below 0 is applied to the scores.
  constexpr float kSmallestUnit = 0x1p-40f;
  float const scale = std::isnan(args.softmax_scale)
                          ? 1 / std::sqrt(double(size_from_end(args.q, 1)))
                          : args.softmax_scale;
  bool const capped = args.softcap > 0.f;
  float const unit = capped ? args.softcap : scale >= kSmallestUnit ? scale : 1.f;
  return {.scale = scale,
          .prescale = scale / unit,
          .unit = unit,
          .unit_log2 = float(unit * std::numbers::log2e),
          .capped = capped,
          .slopes = strided<float const>(args.alibi_slopes, 2)};
}

DropoutParams dropout_of(fae_forward_args const& args) {
  return {.threshold = uint32_t(std::min(65535l, std::lround(args.dropout_p * 65536.0))),
          .keep_scale = 1.f / (1.f - args.dropout_p),
          .rng_state = strided<int64_t const>(args.rng_state)};
}

}  // namespace

Problem<ForwardParams> describe(fae_forward_args const& args) {
  ForwardParams const params = {.dtype = args.q.dtype == FAE_FLOAT16 ? DType::fp16 : DType::bf16,
                                .geometry = geometry_of(args),
                                .window = window_of(args),
                                .score = score_of(args),
                                .dropout = dropout_of(args),
                                .q = rows_of(args.q),
                                .k = rows_of(args.k),
                                .v = rows_of(args.v),
                                .out = rows_of(args.out),
                                .lse = strided<float>(args.lse, 3),
                                .sinks = strided<float const>(args.sinks),
                                .error_word = args.error_word};
  bool const general = params.score.capped || params.score.prescale != 1.f ||
                       given(args.alibi_slopes) || args.dropout_p > 0.f;
  bool const packed = given(args.cu_seqlens_q);
  return {.params = params,
          .kernels = fae_kernels(args.kernels),
          .path = general ? Path::general : Path::plain,
          .packed = packed,
          .ragged = packed || given(args.seqused_q) || given(args.seqused_k),
          .deterministic = false};
}

Problem<BackwardParams> describe(fae_forward_args const& forward, fae_backward_args const& args) {
  Problem<ForwardParams> const call = describe(forward);
  BackwardParams params = {call.params};
  params.dout = rows_of(args.dout);
  params.dq = rows_of(args.dq);
  params.dk = rows_of(args.dk);
  params.dv = rows_of(args.dv);
  params.dlse = strided<float const>(args.dlse, 3);
  params.dsinks = strided<float>(args.dsinks);
  return {params, call.kernels, call.path, call.packed, call.ragged, args.deterministic != 0};
}

}  // namespace fae
