// Writing a warp's 16 finished rows to global memory.
//
// A lane holds only 4 bytes of a row side by side. A trip through a little shared memory that is
// the warp's own makes that 16, with no barrier, and leaves the big buffers to the next tile's
// loads.
#pragma once

#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// Room for kBlocks blocks of 8 x 8 values. With 2, a lane stores 8 bytes at a time.
template <int kBlocks>
struct alignas(16) StoreStage {
  static_assert(kBlocks == 2 || kBlocks == 4);
  using Vector = std::conditional_t<kBlocks == 4, uint4, uint2>;

  cute::uint128_t rows[8 * kBlocks];

  // Takes a lane's word of each block. Returns its run of one row, the quad's runs being in order.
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
  // Each block's rows are rotated, so that reads across blocks meet no bank twice.
  FAE_DEVICE cute::uint128_t& row(int block, int index) {
    return rows[8 * block + (index + 8 / kBlocks * block) % 8];
  }
};

// `coord` is counted from the start of `span`. Nothing is written past the span or the head size.
template <DType kDType, int kCols, int kBlocks>
FAE_DEVICE void store_rows(Fragment<kCols> const& values, RowPair factor,
                           StoreStage<kBlocks>& stage, TensorView const& to, int batch, Span span,
                           int head, TileCoord coord) {
  using Vector = typename StoreStage<kBlocks>::Vector;
  constexpr int kPieceCols = 8 * kBlocks;
  constexpr int kPieces = kCols / kPieceCols;
  int const col = coord.col + lane_index() % 4 * (kPieceCols / 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector runs[kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      uint32_t words[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        int const i = 4 * (piece * kBlocks + block) + 2 * half;
        words[block] = pack_pair<kDType>(values[i] * factor[half], values[i + 1] * factor[half]);
      }
      runs[piece] = stage.regroup(words);
    }
    int const row = coord.lane_row(half);
    uint16_t* const first = to.at(batch, span.start + row, head) + col;
    int const extent = row < span.len ? to.cols - col : 0;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece * kPieceCols < extent) {
        *reinterpret_cast<Vector*>(first + piece * kPieceCols) = runs[piece];
      }
    }
  }
}

}  // namespace fae::sm90
