// Attention over some of a row's keys, and how two such results join.
#pragma once

#include <cfloat>

#include "common/util/fragment.cuh"

namespace fae {

// The keys' share of the softmax denominator: sum * exp2(reference * c), where c is the score's
// `exp_scale_log2`. One lse would do, but a huge one has no bits left for the sum.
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

// Four columns of a row's output, over the keys that `weight` stands for. The mean of a part
// without keys is ignored, and may be NaN.
struct Partial {
  SoftmaxState weight;
  float4 mean = {};

  // The sum as it would be with a higher reference.
  FAE_DEVICE float sum_at(float row_max, float c) const {
    return weight.sum * exp2f((weight.row_max - row_max) * c);
  }

  // Adds this part to the mean of a whole. `sum` is its own at the whole's reference.
  FAE_DEVICE void add_to(Partial& whole, float sum) const {
    float const quotient = sum * (1.f / whole.weight.sum);
    float const share = sum == whole.weight.sum ? 1.f : quotient;  // the division is not exact
    auto const add = [&](float& total, float own) {
      total = weight.sum == 0.f ? total : fmaf(own, share, total);
    };
    add(whole.mean.x, mean.x);
    add(whole.mean.y, mean.y);
    add(whole.mean.z, mean.z);
    add(whole.mean.w, mean.w);
  }
};

// Decode waits for this twice, so it has no branch, and the parts do not wait for each other.
template <int kParts>
FAE_DEVICE Partial combined(Partial const (&parts)[kParts], float c) {
  Partial total;
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    total.weight.row_max = fmaxf(total.weight.row_max, parts[i].weight.row_max);
  }
  float sums[kParts];
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    sums[i] = parts[i].sum_at(total.weight.row_max, c);
    total.weight.sum += sums[i];
  }
#pragma unroll
  for (int i = 0; i < kParts; ++i) parts[i].add_to(total, sums[i]);
  return total;
}

// Puts a sink, or -inf for none, into a row's lse and into the factor of its output.
FAE_DEVICE void add_sink(float sink, float& lse, float& factor) {
  if (sink != -kInfinity) {
    float const lead = lse - sink;
    factor /= 1.f + expf(-lead);
    lse = fmaxf(lse, sink) + logf(1.f + expf(-fabsf(lead)));
  }
}

}  // namespace fae
