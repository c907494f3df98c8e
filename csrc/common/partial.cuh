// Attention over some of a row's keys, and how two such results join.
#pragma once

#include <cfloat>

#include "common/fragment.cuh"

namespace fae {

// The keys' share of the softmax denominator: sum * exp2(reference * c), where c is the score's
// `unit_log2`. One lse would do, but a huge one has no bits left for the sum.
struct alignas(8) Weight {
  float reference = -FLT_MAX;  // finite, so that the difference of two is never NaN
  float sum = 0.f;

  // For c = log2(e).
  static FAE_DEVICE Weight of_lse(float lse) {
    return lse == -kInfinity ? Weight{} : Weight{lse, 1.f};
  }

  // The product is rounded on its own, as the backward pass rounds a large score.
  FAE_DEVICE float lse(float unit) const {
    return sum == 0.f ? -kInfinity : __fmul_rn(reference, unit) + log2f(sum) * kLn2;
  }
};

// Four columns of a row's output, over the keys that `weight` stands for.
struct Partial {
  Weight weight;
  float4 mean = {};

  // The mean of a part without keys is ignored, and may be NaN.
  FAE_DEVICE void join(Partial const& other, float c) {
    if (other.weight.sum == 0.f) return;
    if (weight.sum == 0.f) {
      *this = other;
      return;
    }
    float const reference = fmaxf(weight.reference, other.weight.reference);
    float mine = weight.sum * exp2f((weight.reference - reference) * c);
    float theirs = other.weight.sum * exp2f((other.weight.reference - reference) * c);
    weight = {reference, mine + theirs};
    mine /= weight.sum;
    theirs /= weight.sum;
    mean = {mean.x * mine + other.mean.x * theirs, mean.y * mine + other.mean.y * theirs,
            mean.z * mine + other.mean.z * theirs, mean.w * mine + other.mean.w * theirs};
  }
};

// Puts a sink, or -inf for none, into a row's lse and into the factor of its output.
FAE_DEVICE void add_sink(float sink, float& lse, float& factor) {
  if (sink != -kInfinity) {
    float const lead = lse - sink;
    factor /= 1.f + expf(-lead);
    lse = fmaxf(lse, sink) + logf(1.f + expf(-fabsf(lead)));
  }
}

}  // namespace fae
