// Converts rows of Q from bf16 to fp16, for a kernel that widens an e4m3 cache to fp16. Each row is
// scaled by a power of two to the top of fp16's range, so only channels below 2^-31 of its largest
// lose any bits.
#pragma once

#include "common/util/fragment.cuh"

namespace fae {

// Call `measure` on all columns of the lane's two rows, and then `narrow`.
class QueryNarrowing {
 public:
  template <int kCols>
  FAE_DEVICE void measure(PackedFragment<kCols> const& q) {
#pragma unroll
    for (int i = 0; i < q.kSize; ++i) {
      float2 const pair = unpack_pair<DType::bf16>(q.v[i]);
      largest_[i % 2] = fmaxf(largest_[i % 2], fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
  }

  template <int kCols>
  FAE_DEVICE void narrow(PackedFragment<kCols>& q) const {
    RowPair const scales = powers(-1);
#pragma unroll
    for (int i = 0; i < q.kSize; ++i) {
      float2 const pair = unpack_pair<DType::bf16>(q.v[i]);
      q.v[i] = pack_pair<DType::fp16>(pair.x * scales[i % 2], pair.y * scales[i % 2]);
    }
  }

  FAE_DEVICE RowPair descales() const { return powers(1); }

 private:
  FAE_DEVICE RowPair powers(int sign) const {
    auto const power = [&](float largest) {
      int const exponent = max((__float_as_int(quad_max(largest)) >> 23) - 127 - 14, -126);
      return __int_as_float((127 + sign * exponent) << 23);
    };
    return {power(largest_[0]), power(largest_[1])};
  }

  RowPair largest_ = {0.f, 0.f};
};

}  // namespace fae
