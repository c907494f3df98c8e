// What a forward kernel receives: a call that has been checked and planned. The parameters of the
// other passes extend this struct.
#pragma once

#include "common/problem/block_mask.h"
#include "common/problem/geometry.h"
#include "common/problem/mask.h"
#include "common/problem/score.h"
#include "common/schedule/tile_list.h"
#include "common/schedule/tile_scheduler.h"
#include "common/util/dtype.h"

namespace fae {

// The last three are forward passes too. `decode` has few queries against many keys,
// `forward_cache` any number against a KV cache, and `fp8` has e4m3 queries.
enum class Pass { forward, backward, decode, forward_cache, fp8 };

struct ForwardParams {
  DType dtype;
  BatchLayout layout;
  Window window;
  ScoreParams score;
  DropoutParams dropout;
  Schedule schedule;
  TensorView q, k, v, out;
  StridedView<float> lse;  // (batch, head, start + row); optional in the forward pass
  StridedView<float const> sinks;
  int* error_word;
  bool use_pdl;  // sm90: each kernel may start while the one before it ends
  BlockMask block_mask;
  Bias bias;
  TileLists tile_lists;
};

}  // namespace fae
