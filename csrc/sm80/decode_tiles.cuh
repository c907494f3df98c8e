// How decode moves its tiles. It reads each only once, and has few instructions to spare for that.
#pragma once

#include "sm80/cache_tiles.cuh"

namespace fae::sm80 {

template <class Tile, int kWarps>
class DecodeTiles : CacheTiles<Tile, kWarps, 1> {
  using Base = CacheTiles<Tile, kWarps, 1>;
  using Base::kWarpRows;
  using Base::rows_;

  // Where pages allow it, the lanes that share a row take a run of rows, from one address.
  static constexpr int kLanesPerRow = Tile::kPanelCols / kChunkCols;
  static constexpr int kRunRows = kWarpRows * kLanesPerRow / 32;

 public:
  using Base::Base;

  struct Located {
    uint16_t const* row;
    bool in_run;
  };

  // Also asks for the next tile's pages. Their answer would queue behind any copy started before.
  FAE_DEVICE Located locate(int tile_index) {
    bool const in_run =
        rows_.continues(lane_index() % kRunRows, Base::lane_key(tile_index), Base::page_);
    return {Base::locate(tile_index), in_run};
  }

  FAE_DEVICE void start_copy(Located located, Tile tile) const {
    if (__builtin_expect(__all_sync(kWholeWarp, located.in_run), true)) {
      copy_runs(located.row, tile);
    } else {
      for_each_cache_chunk<Tile, kWarpRows>(located.row, rows_.cols(), tile.address,
                                            Base::first_row(), copy_chunk);
    }
  }

 private:
  FAE_DEVICE void copy_runs(uint16_t const* located, Tile tile) const {
    int const run_row = lane_index() / kLanesPerRow * kRunRows;
    int const lane_col = lane_index() % kLanesPerRow * kChunkCols;
    auto const* from = reinterpret_cast<uint16_t const*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(located), run_row));
    from += lane_col;
    uint32_t const first = tile.cursor(Base::first_row() + run_row, lane_col).address;
#pragma unroll
    for (int row = 0; row < kRunRows; ++row, from += rows_.row_stride()) {
      uint32_t const offset = row * Tile::kRowBytes;
      uint32_t const to = (first ^ (Tile{0}.cursor(row, 0).address - offset)) + offset;
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
        copy_chunk(to + kElementBytes * col * Tile::kRows, from, col,
                   col + lane_col < rows_.cols());
      }
    }
  }

  // These lines leave L2 first, which spares q and the page table: 2% at 268 MB (H200).
  static FAE_DEVICE void copy_chunk(uint32_t to, uint16_t const* row, int col, uint32_t exists) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; "
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3; }" ::"r"(to),
        "l"(row + col), "r"(exists), "l"(policy));
  }
};

}  // namespace fae::sm80
