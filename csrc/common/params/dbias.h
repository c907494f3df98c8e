// The gradient of attn_bias, which a kernel of its own computes.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

struct BiasGradient {
  StridedView<char, 4> bytes;  // as Bias::bytes, and in the bias's dtype
  int sizes[4];                // an axis of size 1 is summed over
};

}  // namespace fae
