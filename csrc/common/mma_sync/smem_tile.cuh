// A swizzled matrix of 16-bit elements in shared memory, which cp.async writes and ldmatrix reads
// without bank conflicts.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/swizzle.hpp>

#include "common/ptx/workarounds.cuh"
#include "common/util/fragment.cuh"

namespace fae::mma_sync {

FAE_DEVICE int warp_index() { return uniform_by_reduction(threadIdx.x / 32); }

// Shared memory is addressed in 32 bits here. The compiler cancels the conversions.
template <class T>
FAE_DEVICE T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

FAE_DEVICE uint32_t dynamic_shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return uint32_t(__cvta_generic_to_shared(bytes));
}

inline constexpr int kElementBytes = 2;
inline constexpr int kChunkCols = 8;  // the 16 bytes that cp.async and ldmatrix move as one

// The columns are divided into panels, which are stored one after the other. Within a panel, each
// row's chunks are permuted by an XOR with the row's index (a swizzle), so that the same chunk of
// eight rows covers all banks.
template <int kRowCount, int kColCount>
struct SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kCols = kColCount;
  static constexpr int kBytes = kRows * kCols * kElementBytes;
  static constexpr int kPanelCols = kCols % 64 == 0 ? 64 : 32;
  static_assert(kRows % 16 == 0 && kCols % kPanelCols == 0);

  static constexpr int kRowBytes = kPanelCols * kElementBytes;

  uint32_t address;  // a multiple of 128

  // A thread's address in the first panel. An address further on costs one XOR and a constant.
  struct Cursor {
    uint32_t address;

    // `rows` is a multiple of 8, the swizzle's period. `cols` has no set bit in common with the
    // cursor's own column, so that the XOR adds the two.
    template <class T>
    FAE_DEVICE T& ahead(unsigned rows, unsigned cols) const {
      return shared_at<T>((address ^ (cols % kPanelCols * kElementBytes)) +
                          (cols / kPanelCols * kRows + rows) * kRowBytes);
    }
  };

  FAE_DEVICE Cursor cursor(int row, int col) const {
    using Swizzle = cute::Swizzle<kPanelCols == 64 ? 3 : 2, 4, 3>;
    uint32_t offset = Swizzle::apply(uint32_t(row * kRowBytes + col * kElementBytes));
    return {address + offset};
  }

  template <int kFragmentCols>
  FAE_DEVICE void store(PackedFragment<kFragmentCols> const& packed, TileCoord coord) const {
    Cursor const lane = cursor(coord.lane_row(0), TileCoord{}.lane_col());
#pragma unroll
    for (int i = 0; i < packed.kSize; ++i) {
      lane.template ahead<uint32_t>(8 * half_of(2 * i), coord.col + col_of(2 * i)) = packed.v[i];
    }
  }
};

}  // namespace fae::mma_sync
