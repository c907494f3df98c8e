// The result of attention over some of a row's keys, and how such partial results combine. Split-KV
// decode and the merge kernel are built on this.
#pragma once

#include <cfloat>

#include "common/util/fragment.cuh"

namespace fae {

// The pair (m, l) of online softmax. These keys add sum * exp2(row_max * c) to the softmax
// denominator, where c is ScoreParams::exp_scale_log2. A single lse would say the same, but a huge
// one has no bits left for the sum.
struct alignas(8) SoftmaxState {
  float row_max = -FLT_MAX;  // finite, so that the difference of two is never NaN
  float sum = 0.f;

  // For c = log2(e).
  static FAE_DEVICE SoftmaxState of_lse(float lse) {
    return lse == -kInfinity ? SoftmaxState{} : SoftmaxState{lse, 1.f};
  }

  // The product is rounded on its own, as the backward pass rounds a large score.
  FAE_DEVICE float lse(float exp_scale) const {
    return sum == 0.f ? -kInfinity : __fmul_rn(row_max, exp_scale) + log2f(sum) * kLn2;
  }
};

// Four columns of a row's output, normalised over the keys that `state` stands for. If there are no
// such keys, `out` is ignored and may be NaN.
struct Partial {
  SoftmaxState state;
  float4 out = {};

  // The sum as it would be relative to a higher row max.
  FAE_DEVICE float sum_at(float row_max, float c) const {
    return state.sum * exp2f((state.row_max - row_max) * c);
  }

  // Adds this part's output to `whole`, whose state is complete. `sum` is this part's `sum_at` the
  // row max of `whole`.
  FAE_DEVICE void add_to(Partial& whole, float sum) const {
    float const quotient = sum * (1.f / whole.state.sum);
    float const fraction = sum == whole.state.sum ? 1.f : quotient;  // the division is not exact
    auto const add = [&](float& total, float own) {
      total = state.sum == 0.f ? total : fmaf(own, fraction, total);
    };
    add(whole.out.x, out.x);
    add(whole.out.y, out.y);
    add(whole.out.z, out.z);
    add(whole.out.w, out.w);
  }
};

// Combines partial results. This lies on decode's critical path twice, so it has no branch, and the
// parts do not depend on each other.
template <int kParts>
FAE_DEVICE Partial combined(Partial const (&parts)[kParts], float c) {
  Partial total;
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    total.state.row_max = fmaxf(total.state.row_max, parts[i].state.row_max);
  }
  float sums[kParts];
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    sums[i] = parts[i].sum_at(total.state.row_max, c);
    total.state.sum += sums[i];
  }
#pragma unroll
  for (int i = 0; i < kParts; ++i) parts[i].add_to(total, sums[i]);
  return total;
}

// Adds an attention sink, a score that has no value vector, to a row's lse and to the factor of its
// output. `sink` is -inf for none.
FAE_DEVICE void add_sink(float sink, float& lse, float& factor) {
  if (sink != -kInfinity) {
    float const lead = lse - sink;
    factor /= 1.f + expf(-lead);
    lse = fmaxf(lse, sink) + logf(1.f + expf(-fabsf(lead)));
  }
}

}  // namespace fae
