// The parameters of what is done to a score besides masking: the scale, softcap, ALiBi, the bias
// and dropout. attention/score_mod.cuh and attention/dropout.cuh apply them.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// A plain kernel has nothing optional in its main loop. A general one reads softcap, ALiBi and
// dropout from its parameters at run time.
enum class Path { plain, general };

// From a raw product x = q.k, the score is
//     postscale * (cap(prescale * x) - slope / postscale * distance) + bias,
// where cap is tanh if `capped`. `postscale` is positive, which keeps the order of the scores.
//
// Softmax multiplies what it gets by `exp_scale`, at no cost. Without a bias that is the postscale,
// so a plain call, whose prescale is 1, spends nothing here. With a bias it is 1, because the FMA
// that adds the bias applies the postscale: a finite bias over a small postscale could overflow.
struct ScoreParams {
  float scale;  // the caller's softmax_scale
  float prescale;
  float postscale;
  float exp_scale;
  float exp_scale_log2;  // exp_scale * log2(e)
  bool capped;
  StridedView<float const> slopes;  // (batch, head)
};

// attn_bias.
struct Bias {
  StridedView<char const, 4> bytes;  // (batch, head, query, key): the first byte of each value
  bool is_fp32;                      // or else it has the dtype of q

  // A 16-bit bias whose rows are contiguous, as a tensor with so many columns.
  FAE_PORTABLE TensorView rows(int keys) const {
    return {.data = reinterpret_cast<uint16_t*>(const_cast<char*>(bytes.data)),
            .batch_stride = bytes.strides[0] >> 1,
            .row_stride = bytes.strides[2] >> 1,
            .head_stride = bytes.strides[1] >> 1,
            .cols = keys};
  }
};

struct DropoutParams {
  uint32_t threshold;  // a 16-bit random number below this drops its entry; 0 for no dropout
  float keep_scale;    // 1 / (1 - p)
  StridedView<int64_t const> rng_state;
};

}  // namespace fae
