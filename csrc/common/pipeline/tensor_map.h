// The TMA descriptor (tensor map) of q, k, v, out or a gradient.
//
// TMA loads zeros for what lies outside a tensor, but attention needs zeros for what lies outside a
// *sequence*: the next rows may hold NaN, and 0 * NaN would spread it. So the map does not describe
// the tensor's own shape. Its four axes are:
//
//   0  columns
//   1  rows, only one box long
//   2  the low bits of an offset, with a stride of 16 bytes
//   3  the high bits, with a stride of 2^34 bytes
//
// To load only n rows of a box, a copy starts n rows before the end of axis 1, so the rest is out
// of bounds. Axes 2 and 3 add any 64-bit offset, which brings those n rows to the right address.
// The same offset selects the batch and the head, whatever their strides.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common/problem/geometry.h"

namespace fae {

inline constexpr int kOffsetAxisBits = 30;  // each of the two axes takes this much of offset / 16

// `box_cols` is 16, 32 or 64, and sets the swizzle.
cudaError_t encode_tensor_map(CUtensorMap& map, TensorView const& rows, int box_rows, int box_cols);

}  // namespace fae
