// The descales of an FP8 (e4m3) tensor: one for each block of FAE_FP8_BLOCK tokens of a head, or
// fewer.
#pragma once

#include <cmath>

#include "common/problem/geometry.h"

namespace fae {

// A stored value times its descale is the true value.
struct Descale {
  StridedView<float const> values;  // (batch, head / heads_per_value, block); absent: all 1
  int heads_per_value = 1;
  int blocks = kMaxRows;  // kMaxRows if one value serves every token

  // `token` counts from the sequence's start. In a varlen batch only the GPU knows the lengths, so
  // this is where too few blocks are reported.
  FAE_PORTABLE float at(int batch, int head, int token, int* error_word) const {
    int const block = floor_div(token, FAE_FP8_BLOCK);
    if (block < blocks)
      return values ? values(batch, floor_div(head, heads_per_value), block) : 1.f;
    if (error_word) *error_word = FAE_DESCALE_IS_SHORT;
    return NAN;
  }
};

}  // namespace fae
