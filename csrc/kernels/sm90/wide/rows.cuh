// The wide kernel's loads with cp.async: of Q, whose rows interleave heads, and of K and V where
// they are sparse or lie in pages that do not suit TMA. Each producer warp copies 16 rows of a
// tile.
#pragma once

#include "common/attention/paged_rows.cuh"
#include "kernels/sm90/wide/work_tile.cuh"

namespace fae::sm90::wide {

// A warp's 16 rows of a tensor. Eight lanes copy one row, so an instruction covers four rows. Each
// lane keeps the addresses of its rows for all slices, since shuffles compete with the MMAs for
// shared memory.
class RowCopier {
 public:
  // `located` is the address of row lane_index() % 16, or null if that row reads as zeros.
  FAE_DEVICE RowCopier(uint16_t const* located, int cols)
      : lane_(fresh_lane_index()), cols_(cols - lane_col()) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = reinterpret_cast<uint16_t const*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(located), lane_row(pass)));
    }
  }

  // Starts the copy of the nth slice of the rows. Columns past the head size become zeros.
  template <class Tile>
  FAE_DEVICE void copy(int nth, Tile& slice, int warp) const {
    uint32_t const address = cute::cast_smem_ptr_to_uint(&slice);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      int const offset = Tile::offset(warp * kWarpRows + lane_row(pass), lane_col());
      uint32_t const to = address + typename Tile::ByteSwizzle{}(2 * offset);
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
        int const from = nth * Tile::kCols + col;
        cp_async_or_zero(to + 2 * Tile::offset(0, col), rows_[pass] + lane_col() + from,
                         rows_[pass] && from < cols_);
      }
    }
  }

 private:
  static constexpr int kPasses = kWarpRows / 4;

  FAE_DEVICE int lane_row(int pass) const { return 4 * pass + lane_ / 8; }
  FAE_DEVICE int lane_col() const { return lane_ % 8 * 8; }

  unsigned lane_;
  uint16_t const* rows_[kPasses];
  int cols_;  // from this lane's first on
};

// Prefetches the rows of a RowCopier into L2.
FAE_DEVICE void prefetch_rows(uint16_t const* located, int cols) {
  if (located && lane_index() < kWarpRows) bulk_prefetch_l2(located, 2 * cols);
  __syncwarp();
}

// Finds a warp's rows in each KV tile, from the last to the first. A row's page, or in sparse
// attention its slot, is read a tile before it is needed.
class RowIterator {
 public:
  FAE_DEVICE RowIterator(InferenceParams const& params, WorkInfo const& info, CacheRows const& rows,
                         int warp)
      : slots_(params, info),
        rows_(rows),
        key_((info.kv_tiles.end - 1) * kKeys + warp * kWarpRows + lane_index() % kWarpRows),
        page_(look_up()) {
    advance();
  }

  // As RowCopier takes them. Past the work tile's KV tiles, all rows are null.
  FAE_DEVICE uint16_t const* located() const { return located_; }
  FAE_DEVICE int cols() const { return rows_.cols(); }

  FAE_DEVICE void advance() {
    CacheRows::Spot spot = rows_.spot_of(key_);
    spot.is_seen &= !slots_ || page_ != kNoSlot;
    located_ = rows_.locate(spot, page_);
    key_ -= kKeys;
    page_ = look_up();
  }

 private:
  FAE_DEVICE int look_up() const { return slots_ ? slots_[key_] : rows_.page_of(key_); }

  SlotList const slots_;
  CacheRows const& rows_;
  int key_;  // this lane's, in the next tile
  int page_;
  uint16_t const* located_;
};

}  // namespace fae::sm90::wide
