// An epilogue without TMA: a warp writes its 16 rows of an accumulator to global memory.
//
// In the accumulator layout a lane holds only 4 contiguous bytes of a row. A trip through a small
// staging buffer in shared memory makes that 16. The buffer is the warp's own, so it needs no
// barrier, and the large buffers stay free for the next tile's loads.
#pragma once

#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// The staging buffer, for kBlocks blocks of 8 x 8 values. A lane stores 16 bytes at a time with
// four blocks, and 8 with two.
template <int kBlocks>
struct alignas(16) StoreStage {
  static_assert(kBlocks == 2 || kBlocks == 4);
  using Vector = std::conditional_t<kBlocks == 4, uint4, uint2>;

  cute::uint128_t rows[8 * kBlocks];

  // Takes the lane's word of each block, and returns contiguous values of one row. The four lanes
  // of a quad get consecutive parts of that row.
  FAE_DEVICE Vector regroup(uint32_t const (&words)[kBlocks]) {
    int const lane = lane_index();
    __syncwarp();
    cute::uint128_t& mine = row(lane / 8 % kBlocks, lane % 8);
    if constexpr (kBlocks == 4) {
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], mine);
    } else {
      cute::SM90_U32x2_STSM_N::copy(words[0], words[1], mine);
    }
    __syncwarp();
    constexpr int kLanesPerBlock = 4 / kBlocks;
    return reinterpret_cast<Vector*>(
        &row(lane % 4 / kLanesPerBlock, lane / 4))[lane % kLanesPerBlock];
  }

 private:
  // Each block's rows are rotated, so that reads across blocks have no bank conflict.
  FAE_DEVICE cute::uint128_t& row(int block, int index) {
    return rows[8 * block + (index + 8 / kBlocks * block) % 8];
  }
};

struct RowInMemory {
  uint16_t* address;
  int cols;  // 0 for a row that is not stored
};

// Stores `values` times each row's `factor`, as the columns from `first_col` on. `row_of(half)` is
// the RowInMemory of one of the lane's two rows.
template <DType kDType, int kCols, int kBlocks, class RowOf>
FAE_DEVICE void store_rows_at(Fragment<kCols> const& values, RowPair factor,
                              StoreStage<kBlocks>& stage, int first_col, RowOf row_of) {
  using Vector = typename StoreStage<kBlocks>::Vector;
  constexpr int kSliceCols = 8 * kBlocks;
  constexpr int kSlices = kCols / kSliceCols;
  int const col = first_col + lane_index() % 4 * (kSliceCols / 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector vectors[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      uint32_t words[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        int const i = 4 * (slice * kBlocks + block) + 2 * half;
        words[block] = pack_pair<kDType>(values[i] * factor[half], values[i + 1] * factor[half]);
      }
      vectors[slice] = stage.regroup(words);
    }
    RowInMemory const row = row_of(half);
    uint16_t* const first = row.address + col;
    int const extent = row.cols - col;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice * kSliceCols < extent) {
        *reinterpret_cast<Vector*>(first + slice * kSliceCols) = vectors[slice];
      }
    }
  }
}

// The same for consecutive rows of one head. `coord` is counted from the start of `span`. Nothing
// is written past the span or the head size.
template <DType kDType, int kCols, int kBlocks>
FAE_DEVICE void store_rows(Fragment<kCols> const& values, RowPair factor,
                           StoreStage<kBlocks>& stage, TensorView const& to, int batch, Span span,
                           int head, TileCoord coord) {
  store_rows_at<kDType>(values, factor, stage, coord.col, [&](int half) {
    int const row = coord.lane_row(half);
    return RowInMemory{to.at(batch, span.start + row, head), row < span.len ? to.cols : 0};
  });
}

}  // namespace fae::sm90
