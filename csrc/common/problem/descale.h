// The scales of an e4m3 tensor.
#pragma once

#include <cmath>

#include "common/problem/geometry.h"

namespace fae {

// The factors from the stored values of an e4m3 tensor to the true ones.
struct Descale {
  StridedView<float const> values;  // (batch, head / heads_per_value, block); absent: all 1
  int heads_per_value = 1;
  int blocks = kMaxRows;  // that many if one value serves every token

  // `token` counts from the sequence's start. Only the GPU knows whether the blocks suffice for
  // packed sequences.
  FAE_PORTABLE float at(int batch, int head, int token, int* error_word) const {
    int const block = floor_div(token, FAE_FP8_BLOCK);
    if (block < blocks)
      return values ? values(batch, floor_div(head, heads_per_value), block) : 1.f;
    if (error_word) *error_word = FAE_DESCALE_IS_SHORT;
    return NAN;
  }
};

}  // namespace fae
