// A tile of a KV cache as a few TMA boxes, each of which lies inside one page.
#pragma once

#include <numeric>

#include "async/tma.cuh"
#include "common/cache_rows.cuh"

namespace fae {

// The rows of a box, or 0 for a cache that must go row by row. A box starts where the swizzle does.
inline int cache_box_rows(Rows const& tensor, PageTable const& table, int tile_rows) {
  int const rows = table.is_paged() ? std::gcd(table.page_slots.value, tile_rows) : tile_rows;
  return tensor.data && rows % 8 == 0 ? rows : 0;
}

template <class Tile>
cudaError_t init_for_boxes(TileMap<Tile>& map, Rows const& tensor, int box_rows) {
  map.rows = tensor;
  return box_rows ? encode_tensor_map(map.map, tensor, box_rows, Tile::kPanelCols) : cudaSuccess;
}

// By one lane, for a page that the cache lacks.
template <class Tile>
FAE_DEVICE void fill_with_nan(Tile& tile, Range rows) {
#pragma unroll 1
  for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
#pragma unroll 1
    for (int at = Tile::offset(rows.begin, col); at < Tile::offset(rows.end, col); at += 8) {
      *reinterpret_cast<uint4*>(tile.values + at) = {~0u, ~0u, ~0u, ~0u};
    }
  }
  fence_async_proxy();
}

// Where a box lies, as tensor_map.h wants it.
struct Box {
  static constexpr int kBadPage = -1;  // as `missing`

  int missing;  // rows at its end, which are zeros
  int low, high;

  static FAE_DEVICE Box of(CacheRows::Run run, int box_rows, int64_t row_stride) {
    constexpr int kMask = (1 << kOffsetAxisBits) - 1;
    int const missing = box_rows - run.rows;
    int64_t const chunks = (run.offset - missing * row_stride) >> 3;
    return {run.is_nan ? kBadPage : missing, int(chunks) & kMask,
            int(chunks >> kOffsetAxisBits) & kMask};
  }

  FAE_DEVICE Box in_lane(int lane) const {
    return {__shfl_sync(kWholeWarp, missing, lane), __shfl_sync(kWholeWarp, low, lane),
            __shfl_sync(kWholeWarp, high, lane)};
  }

  // By one lane.
  template <bool kForPair, class Tile>
  FAE_DEVICE void load(TileMap<Tile> const& map, Tile& tile, int row, Barrier& full) const {
    constexpr auto kReuse = uint64_t(Reuse::EVICT_NORMAL);
    auto* const barrier = reinterpret_cast<uint64_t*>(&full);
#pragma unroll
    for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
      uint16_t* const to = tile.values + Tile::offset(row, col);
      if constexpr (kForPair) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map.map, barrier, 0b11, kReuse, to, col, missing,
                                               low, high);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&map.map, barrier, kReuse, to, col, missing, low, high);
      }
    }
  }
};

// Each lane looks up one box, so that the warp has those of several tiles at a time.
template <class Tile>
class BoxWalk {
  static_assert(256 % Tile::kRows == 0, "32 boxes make whole tiles");

 public:
  FAE_DEVICE BoxWalk(CacheRows const& rows, TileMap<Tile> const& map, int box_rows, Range tiles)
      : rows_(rows),
        map_(map),
        box_rows_(box_rows),
        first_key_(tiles.begin * Tile::kRows),
        page_(rows.page_of(keys_below(tiles.end * Tile::kRows))),
        holder_(-tile_boxes()) {}

  // For each of the tiles, from the last to the first.
  FAE_DEVICE void go_to(int tile) {
    holder_ = (holder_ + tile_boxes()) % 32u;
    if (holder_ != 0) return;
    int const end = (tile + 1) * Tile::kRows;
    mine_ = Box::of(rows_.locate(keys_below(end), page_), box_rows_, map_.rows.row_stride);
    page_ = rows_.page_of(keys_below(end - 32 * box_rows_));
    all_exist_ = __all_sync(kWholeWarp, mine_.missing != Box::kBadPage);
  }

  FAE_DEVICE void fill_bad_pages(Tile& tile) const {
    if (__builtin_expect(all_exist_, true)) return;
    if (is_in_tile() && mine_.missing == Box::kBadPage)
      fill_with_nan(tile, {row(), row() + box_rows_});
    __syncwarp();
  }

  // Brings `full` all of the tile's bytes, in both blocks if kForPair. Those of bad pages count
  // too, or the other block could run laps ahead of this one.
  template <bool kForPair>
  FAE_DEVICE void load(Tile& tile, Barrier& full) const {
    if (all_exist_ && box_rows_ < Tile::kRows) return load_in_twos<kForPair>(tile, full);
    if (!is_in_tile()) return;
    if (mine_.missing != Box::kBadPage) return mine_.load<kForPair>(map_, tile, row(), full);
    int const bytes = box_rows_ * (Tile::kBytes / Tile::kRows);
    full.complete_transaction(bytes);
    if (kForPair) full.complete_transaction(cute::block_rank_in_cluster() ^ 1, bytes, /*pred=*/1);
  }

 private:
  FAE_DEVICE int tile_boxes() const { return Tile::kRows >> (31 - __clz(box_rows_)); }

  FAE_DEVICE Range keys_below(int end) const {
    int const first = end - (lane_index() + 1) * box_rows_;
    return {greater(first, first_key_), first + box_rows_};
  }

  // Of this lane's box.
  FAE_DEVICE int row() const { return Tile::kRows - (lane_index() - holder_ + 1) * box_rows_; }
  FAE_DEVICE bool is_in_tile() const { return unsigned(row()) < Tile::kRows; }

  // A tile waits for this chain of copies. With pages of 16, prefill takes 5% more clocks if each
  // lane starts its own box, and 15% more if one lane fetches them singly (H200).
  template <bool kForPair>
  FAE_DEVICE void load_in_twos(Tile& tile, Barrier& full) const {
#pragma unroll 1
    for (int end = Tile::kRows, lane = holder_; end > 0; end -= 2 * box_rows_, lane += 2) {
      Box const later = mine_.in_lane(lane), earlier = mine_.in_lane(lane + 1);
      if (is_elected_lane()) {
        later.load<kForPair>(map_, tile, end - box_rows_, full);
        earlier.load<kForPair>(map_, tile, end - 2 * box_rows_, full);
      }
    }
  }

  CacheRows const& rows_;
  TileMap<Tile> const& map_;
  int box_rows_;
  int first_key_;
  int page_;  // of this lane's next box
  Box mine_;
  bool all_exist_;
  int holder_;  // the lane that has the tile's last box
};

}  // namespace fae
