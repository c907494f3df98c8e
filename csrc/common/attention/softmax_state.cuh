// The result of attention over some of a row's keys, and how such partial results combine. Split-KV
// and the merge kernel are built on this. Batch invariance needs the same bits from every kernel
// that inlines these functions, so they leave the compiler no choice of where to use an FMA.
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
    return sum == 0.f ? -kInfinity : fmaf(log2f(sum), kLn2, __fmul_rn(row_max, exp_scale));
  }
};

// Four columns of a row's output, normalised over the keys that `state` stands for. If there are no
// such keys, `out` is ignored and may be NaN.
struct Partial {
  SoftmaxState state;
  float4 out = {};

  // The sum as it would be relative to a higher row max.
  FAE_DEVICE float sum_at(float row_max, float c) const {
    return __fmul_rn(state.sum, exp2f((state.row_max - row_max) * c));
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

// Combines the results of the lanes whose indices differ only from bit `low_bits` up.
FAE_DEVICE Partial combined_across_lanes(Partial const& mine, int low_bits, float c) {
  auto const reduce = [&](float value, auto combine) {
#pragma unroll
    for (int bit = 1; bit < 5; ++bit) {
      float const other = __shfl_xor_sync(kWholeWarp, value, 1 << bit);
      if (bit >= low_bits) value = combine(value, other);
    }
    return value;
  };
  auto const sum = [&](float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  };
  float const row_max = reduce(mine.state.row_max, [](float a, float b) { return fmaxf(a, b); });
  float const own_sum = mine.sum_at(row_max, c);
  Partial added = {{row_max, sum(own_sum)}};
  mine.add_to(added, own_sum);
  auto const [x, y, z, w] = added.out;
  return {added.state, {sum(x), sum(y), sum(z), sum(w)}};
}

// Adds an attention sink, a score that has no value vector, to a row's lse and to the factor of its
// output. `sink` is -inf for none.
FAE_DEVICE void add_sink(float sink, float& lse, float& factor) {
  if (sink != -kInfinity) {
    float const lead = lse - sink;
    factor /= 1.f + expf(-lead);
    lse = fmaf(log2f(1.f + expf(-fabsf(lead))), kLn2, fmaxf(lse, sink));
  }
}

// Stores four columns of out, and the lse unless `to_lse` is null. `total` covers all of the row's
// keys.
template <DType kDType>
FAE_DEVICE void store_result(Partial const& total, float sink, float exp_scale, uint2* to_out,
                             float* to_lse) {
  float lse = total.state.lse(exp_scale);
  float factor = 1.f;
  add_sink(sink, lse, factor);
  *to_out = {pack_pair<kDType>(total.out.x * factor, total.out.y * factor),
             pack_pair<kDType>(total.out.z * factor, total.out.w * factor)};
  if (to_lse) *to_lse = lse;
}

}  // namespace fae
