// A tile of 16-bit words in shared memory, in the layout that TMA writes and the tensor cores read.
#pragma once

#include <cute/swizzle.hpp>

#include "common/ptx/memory.cuh"
#include "common/util/fragment.cuh"

namespace fae {

// The widest swizzle that fits a whole number of times into `cols`.
constexpr int panel_cols(int cols) { return cols % 64 == 0 ? 64 : cols % 32 == 0 ? 32 : 16; }

// The columns are divided into panels, each one swizzle wide (128, 64 or 32 bytes). Each panel is
// stored whole after the one before.
template <int kRows_, int kCols_, int kPanelCols_ = panel_cols(kCols_)>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kRows_;
  static constexpr int kCols = kCols_;
  static constexpr int kPanelCols = kPanelCols_;
  static constexpr int kBytes = 2 * kRows * kCols;

  using ByteSwizzle = cute::Swizzle<kPanelCols == 64 ? 3 : kPanelCols == 32 ? 2 : 1, 4, 3>;

  uint16_t values[kRows * kCols];

  // An element's index before the swizzle, which the hardware applies to the addresses.
  static FAE_DEVICE constexpr int offset(int row, int col) {
    return (floor_div(col, kPanelCols) * kRows + row) * kPanelCols + unsigned(col) % kPanelCols;
  }
};

}  // namespace fae
