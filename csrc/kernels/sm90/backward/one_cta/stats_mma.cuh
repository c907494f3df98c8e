// The lse and delta of a step's queries, in a form that lets the tensor cores subtract them.
//
// Each lane would otherwise load both for all its queries, and those loads queue behind the MMAs.
// So S' and dP' get one more MMA each, of a matrix of ones and a tile that holds the negated
// statistics. The pass is 4% faster for it at head size 128 (H200).
#pragma once

#include "common/attention/backward_stats.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

enum class Stat { lse, delta };

// Stands in for RowStats.
template <int kRows>
struct alignas(16) StatsTile {
  // Four bf16 each. The other's zeros multiply them too, so they are finite unless P is NaN anyway.
  struct alignas(16) Terms {
    uint2 lse;
    uint2 delta;
  };

  static_assert(kRows % 32 == 0);
  Terms rows[kRows];
  int has_large_lse;

  FAE_DEVICE void store(FetchedStats<kRows> const& fetched) {
    // The division and the sum together err by four times as much as an FMA.
    bool const is_large = fetched.has_lse_over(kLargeLse / 4);
#pragma unroll
    for (int i = 0; i < fetched.kPerLane; ++i) {
      float const lse = fetched.lse[i];
      bool const fully_masked = lse == -kInfinity;
      rows[32 * i + lane_index()] = {is_large
                                         ? as_bytes(fully_masked ? kInfinity : lse)
                                         : as_terms(fully_masked ? kFar : -lse / fetched.exp_scale),
                                     as_finite_terms(fully_masked ? 0.f : -fetched.delta[i])};
    }
    if (lane_index() == 0) has_large_lse = is_large;
    fence_async_proxy();
  }

  // Starts `products -= lse / unit` or `products -= delta`, as one group of MMAs. It comes last, so
  // that the products are summed as in the forward pass.
  FAE_DEVICE void issue_subtraction(Stat stat, Fragment<kRows>& products, int lane) const {
    uint32_t const ones = lane % 4 / 2 == int(stat) ? kPairOfOnes : 0;
    PackedFragment<16> selector = {{ones, ones, 0, 0}};
    wgmma_issue<DType::bf16>(Accumulate::yes, products, selector,
                             Operand{cute::cast_smem_ptr_to_uint(rows)});
  }

  // What those MMAs leave for SoftmaxGradient to subtract: nothing but a large lse.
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

  // The rows, unswizzled, for both halves of an MMA's 16 terms.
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

  // Three terms hold all 24 bits.
  static FAE_DEVICE uint2 as_terms(float value) {
    auto const take = [&] {
      uint32_t const high = __float_as_uint(value) & 0xffff0000;
      value -= __uint_as_float(high);
      return high;
    };
    uint32_t const first = take(), second = take();
    return {first | second >> 16, take()};
  }

  // For NaN and infinity, terms whose sum overflows.
  static FAE_DEVICE uint2 as_finite_terms(float value) {
    return fabsf(value) < kInfinity ? as_terms(value) : uint2{kPairOfLargest, kPairOfLargest};
  }

  // A byte in each term, which makes it too small to change a sum.
  static FAE_DEVICE uint2 as_bytes(float value) {
    uint32_t const bits = __float_as_uint(value);
    return {__byte_perm(bits, 0, 0x4140), __byte_perm(bits, 0, 0x4342)};
  }
  static FAE_DEVICE float from_bytes(uint2 bytes) {
    return __uint_as_float(__byte_perm(bytes.x, bytes.y, 0x6420));
  }
};

}  // namespace fae::sm90
