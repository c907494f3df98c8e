// A warp's matrix products, on mma.sync and ldmatrix. The sm80 kernels and decode are built on
// these.
//
// A product is C += A B, where A has C's rows and B has C's columns. The dimension that is summed
// over (K in a GEMM) is called the depth here, since K means the keys. A slab is 16 rows of C. Each
// 16x16 block of an operand that is read from shared memory serves a whole row or column of the
// warp's blocks of C. So the squarer a warp's part of C, the fewer reads it needs per MMA.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/mma_sync/smem_tile.cuh"

namespace fae::mma_sync {

inline constexpr int kBlock = 16;  // rows, columns and depth of one step of a product

// A lane's part of a 16x16 block of an operand. In B, the first two words are the first 8 columns.
struct OperandBlock {
  uint32_t v[4];
};

enum class Operand { a, b };
// Which dimension of a tile in shared memory is summed over: `cols` is K-major, and `rows` is
// MN-major, which ldmatrix transposes.
enum class DepthAlong { cols, rows };

// An operand in shared memory, from C's row or column `first` on.
template <Operand kOperand, DepthAlong kDepthAlong, class Tile>
struct SharedOperand {
  Tile tile;
  int first;

  FAE_DEVICE OperandBlock block(int index, int depth) const {
    // Each group of eight lanes gives ldmatrix the rows of one 8x8 quarter of the block. A's
    // quarters run along C first, and B's along the depth first.
    constexpr bool kTransposed = kDepthAlong == DepthAlong::rows;
    constexpr bool kDownFirst = (kOperand == Operand::a) != kTransposed;
    int const quarter = lane_index() / 8;
    int const down = kDownFirst ? quarter % 2 : quarter / 2;
    int const across = kDownFirst ? quarter / 2 : quarter % 2;
    int const row = 8 * down + lane_index() % 8;
    auto const lane = tile.cursor(kTransposed ? row : first + row, 8 * across);

    using Load = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    OperandBlock loaded;
    Load::copy(kTransposed ? lane.template ahead<cute::uint128_t>(depth, first + index * kBlock)
                           : lane.template ahead<cute::uint128_t>(index * kBlock, depth),
               loaded.v[0], loaded.v[1], loaded.v[2], loaded.v[3]);
    return loaded;
  }
};

// The rows of `tile` from `first` on, as rows or columns of C.
template <Operand kOperand, class Tile>
FAE_DEVICE auto rows_as(Tile tile, int first = 0) {
  return SharedOperand<kOperand, DepthAlong::cols, Tile>{tile, first};
}

// The same for its columns.
template <Operand kOperand, class Tile>
FAE_DEVICE auto cols_as(Tile tile, int first = 0) {
  return SharedOperand<kOperand, DepthAlong::rows, Tile>{tile, first};
}

// A's slabs in registers.
template <int kSlabs, int kDepth>
struct PackedSlabs {
  PackedFragment<kDepth> slabs[kSlabs];

  FAE_DEVICE OperandBlock block(int slab, int depth) const {
    uint32_t const* words = slabs[slab].v + depth / 4;
    return {words[0], words[1], words[2], words[3]};
  }

  template <class Source>
  FAE_DEVICE void load(Source const& source) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int depth = 0; depth < kDepth; depth += kBlock) {
        OperandBlock const loaded = source.block(slab, depth);
#pragma unroll
        for (int i = 0; i < 4; ++i) slabs[slab].v[depth / 4 + i] = loaded.v[i];
      }
    }
  }

  template <class Tile>
  FAE_DEVICE void store(Tile tile, TileCoord coord) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tile.store(slabs[slab], {coord.row + slab * kBlock, coord.col});
    }
  }
};

// A warp's part of C, in fp32 accumulators that start at zero.
template <DType kDType, int kSlabs, int kCols>
struct Product {
  Fragment<kCols> slabs[kSlabs] = {};

  FAE_DEVICE Fragment<kCols>& operator[](int slab) { return slabs[slab]; }
  FAE_DEVICE Fragment<kCols> const& operator[](int slab) const { return slabs[slab]; }

  template <int kDepth, int kUsedCols = kCols, class A, class B>
  FAE_DEVICE void add(A const& a, B const& b) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += kBlock) {
      OperandBlock a_blocks[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) a_blocks[slab] = a.block(slab, depth);
#pragma unroll
      for (int index = 0; index < kUsedCols / kBlock; ++index) {
        OperandBlock const b_block = b.block(index, depth);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma(slabs[slab].v + 8 * index, a_blocks[slab].v, b_block.v);
          mma(slabs[slab].v + 8 * index + 4, a_blocks[slab].v, b_block.v + 2);
        }
      }
    }
  }

 private:
  static FAE_DEVICE void mma(float* c, uint32_t const* a, uint32_t const* b) {
    using Atom = std::conditional_t<kDType == DType::fp16, cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
  }
};

// How the warps of a CTA divide C, for a product whose operands are both in shared memory.
struct GridShape {
  int down;
  int across;
};

// The even division of a matrix of 16x16 blocks that gives one warp the least to do. A part of m by
// n blocks costs 2mn MMAs and m + n ldmatrix reads per step, and an MMA and a read take about
// equally long.
constexpr GridShape cheapest_grid(int row_blocks, int col_blocks, int warps) {
  auto const cost = [&](GridShape grid) {
    int const m = row_blocks / grid.down;
    int const n = col_blocks / grid.across;
    return 2 * m * n + m + n;
  };
  GridShape best = {1, 1};
  for (int down = warps; down >= 1; --down) {
    for (int across = 1; down * across <= warps; ++across) {
      bool const even = row_blocks % down == 0 && col_blocks % across == 0;
      if (even && cost({down, across}) < cost(best)) best = {down, across};
    }
  }
  return best;
}

template <int kMatrixRows, int kMatrixCols, int kWarps>
struct WarpGrid {
  static constexpr GridShape kShape =
      cheapest_grid(kMatrixRows / kBlock, kMatrixCols / kBlock, kWarps);
  static constexpr int kDown = kShape.down;
  static constexpr int kAcross = kShape.across;
  static constexpr int kRows = kMatrixRows / kDown;
  static constexpr int kCols = kMatrixCols / kAcross;
  static constexpr int kSlabs = kRows / kBlock;

  // Whether a warp has a part. A small matrix may have no even division among all warps.
  static FAE_DEVICE bool employs(int warp) {
    return kDown * kAcross == kWarps || warp < kDown * kAcross;
  }

  static FAE_DEVICE TileCoord coord(unsigned warp) {
    return {int(warp % kDown * kRows), int(warp / kDown * kCols)};
  }
};

}  // namespace fae::mma_sync
