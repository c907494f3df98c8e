// The attn_bias of a warp's fragment of scores, for ScoreMod (score_mod.cuh). Each class here has:
//
//   is_given()  whether the call has a bias
//   [i]         the bias of value i
//
// The lowest finite value of the bias's dtype hides its key, as -inf does.
#pragma once

#include <cfloat>

#include "common/problem/block_mask.h"
#include "common/problem/score.h"
#include "common/ptx/memory.cuh"
#include "common/util/fragment.cuh"

namespace fae {

template <DType kDType>
inline constexpr float kLowest = kDType == DType::fp16 ? -65504.f : -0x1.fep127f;

struct NoBias {
  NoBias() = default;
  FAE_DEVICE NoBias(Bias const&, Sequence const&, int, TileCoord) {}

  static FAE_DEVICE constexpr bool is_given() { return false; }
  FAE_DEVICE float operator[](int) const { return 0.f; }
};

// Reads each value from global memory as it is needed, so it takes any strides, and float32.
template <DType kDType, RowsAre kRowsAre>
class GlobalBias {
 public:
  GlobalBias() = default;

  // Positions past the sequence's end read its last row or column.
  FAE_DEVICE GlobalBias(Bias const& bias, Sequence const& sequence, int head, TileCoord coord)
      : bias_(&bias) {
    int const rows = kRowsAre == RowsAre::queries ? sequence.q.len : sequence.k.len;
    int const cols = kRowsAre == RowsAre::queries ? sequence.k.len : sequence.q.len;
    int const col = clamp(cols - 1, 0, coord.lane_col());
    cols_left_ = max(cols - 1 - col, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = clamp(rows - 1, 0, coord.lane_row(half));
      first_[half] = kRowsAre == RowsAre::queries ? &bias.bytes(sequence.batch, head, row, col)
                                                  : &bias.bytes(sequence.batch, head, col, row);
    }
  }

  FAE_DEVICE bool is_given() const { return bool(bias_->bytes); }

  FAE_DEVICE float operator[](int i) const {
    uint64_t const stride = bias_->bytes.strides[kRowsAre == RowsAre::queries ? 3 : 2];
    char const* const at = first_[half_of(i)] + unsigned(min(col_of(i), cols_left_)) * stride;
    uint32_t const bits = load_16_or_32_bits(at, bias_->is_fp32);
    float const value = bias_->is_fp32 ? __uint_as_float(bits) : unpack_pair<kDType>(bits).x;
    return value == (bias_->is_fp32 ? -FLT_MAX : kLowest<kDType>) ? -kInfinity : value;
  }

 private:
  Bias const* bias_;
  char const* first_[2];  // of each of the lane's rows
  int cols_left_;
};

// A 16-bit bias that the kernel has loaded into registers.
template <DType kDType, int kCols>
struct PackedBias {
  PackedFragment<kCols> pairs;

  static FAE_DEVICE constexpr bool is_given() { return true; }

  FAE_DEVICE float operator[](int i) const {
    uint32_t pair = pairs.v[i / 2];
    if constexpr (kDType == DType::fp16) {
      // Adding the lowest value to itself gives -inf.
      __half2& values = reinterpret_cast<__half2&>(pair);
      __half2 const lowest = __float2half2_rn(kLowest<kDType>);
      values = __hfma2(__heq2(values, lowest), lowest, values);
    }
    float2 const both = unpack_pair<kDType>(pair);
    return i % 2 ? both.y : both.x;
  }

  // bf16's lowest value absorbs any score, and lies so far below the next one that its P is 0
  // beside any other key. So it needs no test, which saves a sixth of a step's instructions. The
  // forward pass must only call this before Softmax::finalize, for rows that have no other key.
  template <class Softmax>
  static FAE_DEVICE void clear_hidden_rows(Softmax& softmax) {
    if constexpr (kDType == DType::bf16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (softmax.row_max()[half] <= kLowest<kDType>) softmax.lane_sums()[half] = 0.f;
      }
    }
  }
};

// What the kernel for a row of the kernel table uses.
template <class Cfg, int kCols, RowsAre kRowsAre>
using BiasOf =
    std::conditional_t<(Cfg::kBiasStages > 0), PackedBias<Cfg::kDType, kCols>,
                       std::conditional_t<Cfg::kListsTiles && Cfg::kPath == Path::general,
                                          GlobalBias<Cfg::kDType, kRowsAre>, NoBias>>;

}  // namespace fae
