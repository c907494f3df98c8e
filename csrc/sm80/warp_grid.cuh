// How warps share a product whose operands are both in shared memory.
#pragma once

#include "sm80/mma.cuh"

namespace fae::sm80 {

struct GridShape {
  int down;
  int across;
};

// The even split of a matrix of blocks that gives one warp the least to do. A share of m by n
// blocks costs 2mn MMAs and m + n reads per step, and the two take about equally long.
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

  // A small matrix may have no even split among all warps.
  static FAE_DEVICE bool employs(int warp) {
    return kDown * kAcross == kWarps || warp < kDown * kAcross;
  }

  static FAE_DEVICE Corner corner(unsigned warp) {
    return {int(warp % kDown * kRows), int(warp / kDown * kCols)};
  }
};

}  // namespace fae::sm80
