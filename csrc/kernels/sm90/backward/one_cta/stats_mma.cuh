// The lse and delta of a step's queries, in a form that lets the tensor cores subtract them.
//
// The scores are transposed, so a lane holds values of many queries. It would have to load lse and
// delta for all of them, and those loads queue behind the MMAs for shared memory. Instead S' and
// dP' each get one more MMA, of a matrix of ones and a tile that holds the negated statistics, each
// split into bf16 terms. That makes the backward pass 4% faster at head size 128 (H200).
#pragma once

#include "common/attention/backward_stats.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

enum class Stat { lse, delta };

// Takes the place of RowStats (backward_stats.cuh), and has the same methods.
template <int kRows>
struct alignas(16) StatsTile {
  // Four bf16 terms for each statistic. The MMA that subtracts one statistic multiplies the other's
  // terms by zero, and 0 x infinity is NaN, so the terms must be finite unless P is NaN anyway.
  struct alignas(16) Terms {
    uint2 lse;
    uint2 delta;
  };

  static_assert(kRows % 32 == 0);
  Terms rows[kRows];
  int has_large_lse;

  FAE_DEVICE void store(FetchedStats<kRows> const& fetched) {
    // The division by postscale and the MMA's sum together err by four times as much as an FMA, so
    // the bound is a quarter of the usual one.
    bool const is_large = fetched.has_lse_over(kLargeLse / 4);
#pragma unroll
    for (int i = 0; i < fetched.kPerLane; ++i) {
      float const lse = fetched.lse[i];
      bool const fully_masked = lse == -kInfinity;
      rows[32 * i + lane_index()] = {is_large
                                         ? as_bytes(fully_masked ? kInfinity : lse)
                                         : as_terms(fully_masked ? kFar : -lse / fetched.postscale),
                                     as_finite_terms(fully_masked ? 0.f : -fetched.delta[i])};
    }
    if (lane_index() == 0) has_large_lse = is_large;
    fence_async_proxy();
  }

  // Issues `products -= lse / postscale` or `products -= delta`, as one group of MMAs. It must
  // follow the MMAs of the products, so that those are summed just as in the forward pass.
  FAE_DEVICE void issue_subtraction(Stat stat, Fragment<kRows>& products, int lane) const {
    uint32_t const ones = lane % 4 / 2 == int(stat) ? kPairOfOnes : 0;
    PackedFragment<16> selector = {{ones, ones, 0, 0}};
    wgmma_issue<DType::bf16>(Accumulate::yes, products, selector,
                             Operand{cute::cast_smem_ptr_to_uint(rows)});
  }

  // What those MMAs leave for the softmax to subtract: zero, unless the tile has a large lse.
  struct Remainder {
    bool is_large_lse = false;
    Terms const* first = nullptr;  // of the lane's queries

    FAE_DEVICE float of(int i) const {
      return is_large_lse ? from_bytes(first[col_of(i)].lse) : 0.f;
    }
  };
  FAE_DEVICE Remainder lse_of(int col, int lane) const {
    return {bool(has_large_lse), rows + col + 2 * (lane % 4)};
  }
  FAE_DEVICE Remainder delta_of(int, int) const { return {}; }

 private:
  static constexpr uint32_t kPairOfOnes = 0x3f803f80;
  static constexpr uint32_t kPairOfLargest = 0x7f7f7f7f;
  static constexpr float kFar = -1e38f;  // makes P zero

  // `rows` as the unswizzled B operand. An MMA sums 16 terms and a row has 8, so both halves read
  // the same row, and `selector` is zero for the second.
  struct Operand {
    static constexpr gmma::Major kMajor = gmma::Major::K;
    static constexpr int kDepth = 16;

    uint32_t address;

    FAE_DEVICE uint64_t descriptor(int) const {
      cute::GmmaDescriptor rows;
      rows.bitfield.start_address_ = address / 16;
      rows.bitfield.stride_byte_offset_ = 8 * sizeof(Terms) / 16;
      return rows.desc_;
    }
  };

  // Splits a float into three bf16 terms, which together hold all 24 bits of its significand.
  static FAE_DEVICE uint2 as_terms(float value) {
    auto const take = [&] {
      uint32_t const high = __float_as_uint(value) & 0xffff0000;
      value -= __uint_as_float(high);
      return high;
    };
    uint32_t const first = take(), second = take();
    return {first | second >> 16, take()};
  }

  // NaN and infinity become finite terms whose sum overflows.
  static FAE_DEVICE uint2 as_finite_terms(float value) {
    return fabsf(value) < kInfinity ? as_terms(value) : uint2{kPairOfLargest, kPairOfLargest};
  }

  // A large lse is not subtracted by the MMA. It is stored with one byte in the low half of each
  // term, which makes the terms too small to change a sum, and `from_bytes` reads it back.
  static FAE_DEVICE uint2 as_bytes(float value) {
    uint32_t const bits = __float_as_uint(value);
    return {__byte_perm(bits, 0, 0x4140), __byte_perm(bits, 0, 0x4342)};
  }
  static FAE_DEVICE float from_bytes(uint2 bytes) {
    return __uint_as_float(__byte_perm(bytes.x, bytes.y, 0x6420));
  }
};

}  // namespace fae::sm90
