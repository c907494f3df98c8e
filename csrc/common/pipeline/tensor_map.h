// The TMA descriptor of a tensor of rows.
//
// TMA fills with zeros what lies outside a tensor, but we need that for what lies outside a
// *sequence*: the next rows may hold NaN, and 0 * NaN would spread it. So the map's row axis is
// only one box long. A load of n rows starts n before its end, and two more axes, with strides of
// 16 bytes and of 2^34, add any 64-bit offset to bring those rows to the right place. The same two
// axes take care of batch and head, whatever their strides.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common/problem/geometry.h"

namespace fae {

inline constexpr int kOffsetAxisBits = 30;  // each of the two axes takes this much of offset / 16

// `box_cols` is 16, 32 or 64, and sets the swizzle.
cudaError_t encode_tensor_map(CUtensorMap& map, TensorView const& rows, int box_rows, int box_cols);

}  // namespace fae
