// The parameters of what is done to a score besides masking: the scale, softcap, ALiBi and dropout.
// attention/score_mod.cuh and attention/dropout.cuh apply them.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// A plain kernel has nothing optional in its main loop. A general one reads softcap, ALiBi and
// dropout from its parameters at run time.
enum class Path { plain, general };

// From a raw product x = q.k, the score is
//     exp_scale * (cap(prescale * x) - slope / exp_scale * distance),
// where cap is tanh if `capped`. Softmax folds `exp_scale` into its exponent, so a plain call,
// whose prescale is 1, spends nothing here. `exp_scale` is positive, which keeps the order of the
// scores.
struct ScoreParams {
  float scale;  // the caller's softmax_scale
  float prescale;
  float exp_scale;
  float exp_scale_log2;  // exp_scale * log2(e)
  bool capped;
  StridedView<float const> slopes;  // (batch, head)
};

struct DropoutParams {
  uint32_t threshold;  // a 16-bit random number below this drops its entry; 0 for no dropout
  float keep_scale;    // 1 / (1 - p)
  StridedView<int64_t const> rng_state;
};

}  // namespace fae
