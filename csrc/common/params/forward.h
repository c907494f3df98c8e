// A checked and planned call, as the kernels receive it.
#pragma once

#include "common/problem/geometry.h"
#include "common/problem/mask.h"
#include "common/problem/score.h"
#include "common/schedule/tile_scheduler.h"
#include "common/util/dtype.h"

namespace fae {

// The last three are forward passes: few queries against a cache, any number against a cache, and
// e4m3 queries.
enum class Pass { forward, backward, decode, prefill, fp8 };

struct ForwardParams {
  DType dtype;
  Geometry geometry;
  Window window;
  ScoreParams score;
  DropoutParams dropout;
  Schedule schedule;
  Rows q, k, v, out;
  Strided<float> lse;  // (batch, head, start + row); optional in the forward pass
  Strided<float const> sinks;
  int* error_word;
  bool overlap_launches;  // sm90: each kernel may start while the one before it ends
};

}  // namespace fae
