// A swizzled tile in shared memory, with the ways in which Hopper kernels use one: as an operand of
// wgmma, through a matrix descriptor, and as the source or destination of a warp's registers,
// through ldmatrix and stmatrix.
#pragma once

#include <cute/tensor_impl.hpp>
// After tensor_impl.hpp, which they assume.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "common/pipeline/swizzled_tile.cuh"

namespace fae::sm90 {

namespace gmma = cute::SM90::GMMA;

inline constexpr int kWarpgroupRows = 64;  // the M of a wgmma; each of the four warps gets 16

// An MMA sums over the columns of a K-major operand, and over the rows of an MN-major one.
using gmma::Major;

// Part of a tile as an operand of wgmma, from some row and column on.
template <class Tile, Major kMajor_>
struct Operand {
  static constexpr Major kMajor = kMajor_;
  static constexpr int kDepth = kMajor == Major::K ? Tile::kCols : Tile::kRows;

  cute::GmmaDescriptor first;

  // The descriptor of the k-th MMA, which sums over the 16 terms from 16 * k on. The address lies
  // in the descriptor's low word, in units of 16 bytes.
  FAE_DEVICE uint64_t descriptor(int k) const {
    cute::GmmaDescriptor moved = first;
    moved.reg32_[0] += (kMajor == Major::K ? Tile::offset(0, 16 * k) : Tile::offset(16 * k, 0)) / 8;
    return moved.desc_;
  }
};

// A tile can be divided between MMAs only at the edge of a panel (see SwizzledTile), or at a
// multiple of 8 rows.
template <int kRows, int kCols, int kPanelCols = panel_cols(kCols)>
struct Tile : SwizzledTile<kRows, kCols, kPanelCols> {
  using Base = SwizzledTile<kRows, kCols, kPanelCols>;
  using Base::offset;
  using Base::values;
  using ByteSwizzle = typename Base::ByteSwizzle;

  // kExtent is the operand's extent along M or N, the axis that the MMA does not sum over.
  template <Major kMajor, int kExtent>
  FAE_DEVICE Operand<Tile, kMajor> operand(int row = 0, int col = 0) const {
    using namespace cute;
    using Panels = Shape<Int<kPanelCols>, Int<ceil_div(kExtent, kPanelCols)>>;
    using PanelStrides = Stride<_1, Int<kRows * kPanelCols>>;
    using Slice = conditional_t<kMajor == Major::K,
                                Layout<Shape<Int<kExtent>, _16>, Stride<Int<kPanelCols>, _1>>,
                                Layout<Shape<Panels, _16>, Stride<PanelStrides, Int<kPanelCols>>>>;
    auto const slice =
        make_tensor(make_smem_ptr(values + offset(row, col), ByteSwizzle{}), Slice{});
    return {gmma::make_gmma_desc<kMajor>(slice)};
  }

  // Loads a warp's 16 rows from `row` on, in the register layout of an MMA's A operand.
  FAE_DEVICE PackedFragment<kCols> read(int row, unsigned lane = lane_index()) {
    return read_columns<kCols>(row, 0, lane);
  }

  // The same for some of the columns. `col` must lie on the edge of a panel.
  template <int kWidth>
  FAE_DEVICE PackedFragment<kWidth> read_columns(int row, int col, unsigned lane) {
    PackedFragment<kWidth> packed;
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      uint32_t* words = packed.v + 4 * k;
      cute::SM75_U32x4_LDSM_N::copy(lane_chunk(row, col, k, lane), words[0], words[1], words[2],
                                    words[3]);
    }
    return packed;
  }

  // As `read`, for the transpose: the tile's 16 columns from `col` on become the warp's rows.
  FAE_DEVICE PackedFragment<kRows> read_transposed(int col, unsigned lane) {
    char* const first = reinterpret_cast<char*>(values) +
                        ByteSwizzle{}(2 * offset(lane / 16 * 8 + lane % 8, col + (lane & 8)));
    PackedFragment<kRows> packed;
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      uint32_t* words = packed.v + 4 * k;
      cute::SM75_U16x8_LDSM_T::copy(
          *reinterpret_cast<cute::uint128_t*>(first + 2 * offset(16 * k, 0)), words[0], words[1],
          words[2], words[3]);
    }
    return packed;
  }

  // The reverse of `read`. `col` must lie on the edge of a panel. MMAs see the values only after
  // fence_async_proxy().
  template <int kWidth>
  FAE_DEVICE void write(PackedFragment<kWidth> const& packed, int row, int col,
                        unsigned lane = lane_index()) {
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      uint32_t const* words = packed.v + 4 * k;
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    lane_chunk(row, col, k, lane));
    }
  }

 private:
  // The 8 values that this lane addresses in an ldmatrix or stmatrix of the k-th 16 columns. Only
  // the last XOR depends on both the lane and k, so a loop over k needs few registers.
  FAE_DEVICE cute::uint128_t& lane_chunk(int row, int col, int k, unsigned lane) {
    int const lane_bytes = ByteSwizzle{}(2 * offset(lane % 16, lane / 16 * 8));
    int const within_panel = 16 * k % kPanelCols;
    char* first =
        reinterpret_cast<char*>(values + offset(row, col) + offset(0, 16 * k - within_panel));
    return *reinterpret_cast<cute::uint128_t*>(first + (lane_bytes ^ 2 * within_panel));
  }
};

}  // namespace fae::sm90
