// The producer side of a pipeline of K or V tiles that come from a KV cache, paged or not. One warp
// loads the tiles, from the last to the first.
//
// A tile may span several pages. Where the page size allows it, TMA moves the tile as a few boxes,
// each of which lies inside one page. Other caches go row by row, with cp.async.
#pragma once

#include <numeric>

#include "common/attention/paged_rows.cuh"
#include "common/pipeline/multicast.cuh"
#include "common/pipeline/tma.cuh"

namespace fae {

// The rows of a box, or 0 for a cache that must go row by row. A box must start where the swizzle
// pattern does, at a multiple of 8 rows. Left padding would make boxes straddle pages.
inline int cache_box_rows(TensorView const& tensor, PageTable const& table, bool has_leftpad,
                          int tile_rows) {
  if (table.is_paged() && has_leftpad) return 0;
  int const rows = table.is_paged() ? std::gcd(table.page_slots.value, tile_rows) : tile_rows;
  return tensor.data && rows % 8 == 0 ? rows : 0;
}

template <class Tile>
cudaError_t init_for_boxes(TileMap<Tile>& map, TensorView const& tensor, int box_rows,
                           bool is_read_once = false) {
  map.rows = tensor;
  map.cache_hint = is_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  return box_rows ? encode_tensor_map(map.map, tensor, box_rows, Tile::kPanelCols) : cudaSuccess;
}

// Called by one lane, for a page id that lies outside the cache.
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

// Finds the boxes of successive tiles. Each lane looks up the page of one box, so the warp reads
// the page table only once for 32 boxes, which is one or more tiles.
template <class Tile>
class BoxIterator {
  static_assert(256 % Tile::kRows == 0, "32 boxes make whole tiles");

 public:
  // The tiles have the tensor's columns from `first_col` on.
  FAE_DEVICE BoxIterator(CacheRows const& rows, TileMap<Tile> const& map, int box_rows, Range tiles,
                         int first_col = 0)
      : rows_(rows),
        map_(map),
        box_rows_(box_rows),
        first_col_(first_col),
        first_key_(tiles.begin * Tile::kRows),
        page_(rows.page_of(keys_below(tiles.end * Tile::kRows))),
        last_box_lane_(-tile_boxes()) {}

  // Call this for each of the tiles, from the last to the first.
  FAE_DEVICE void go_to(int tile) {
    last_box_lane_ = (last_box_lane_ + tile_boxes()) % 32u;
    if (last_box_lane_ != 0) return;
    int const end = (tile + 1) * Tile::kRows;
    mine_ = box_of(rows_.locate(keys_below(end), page_));
    page_ = rows_.page_of(keys_below(end - 32 * box_rows_));
    all_exist_ = __all_sync(kWholeWarp, mine_.missing != kBadPage);
  }

  FAE_DEVICE void fill_bad_pages(Tile& tile) const {
    if (__builtin_expect(all_exist_, true)) return;
    if (is_in_tile() && mine_.missing == kBadPage) fill_with_nan(tile, {row(), row() + box_rows_});
    __syncwarp();
  }

  // Counts all of the tile's bytes on `full`. Those of bad pages are counted too, or the other CTA
  // of a cluster could run whole phases ahead of this one.
  FAE_DEVICE void load(Tile& tile, Barrier& full, MulticastMask receivers) const {
    if (all_exist_ && box_rows_ < Tile::kRows) return load_in_twos(tile, full, receivers);
    if (!is_in_tile()) return;
    if (mine_.missing != kBadPage) return load_box(tile, row(), full, mine_, receivers);
    int const bytes = box_rows_ * (Tile::kBytes / Tile::kRows);
    full.complete_transaction(bytes);
    if (receivers == MulticastMask::cluster)
      full.complete_transaction(cute::block_rank_in_cluster() ^ 1, bytes, /*pred=*/1);
  }

  // Prefetches the next tile into L2, if its boxes have been looked up already.
  FAE_DEVICE void prefetch_next() const {
    int const first = last_box_lane_ + tile_boxes();
    if (first == 32 || !all_exist_) return;
#pragma unroll 1
    for (int lane = first; lane < first + tile_boxes(); ++lane) {
      map_.prefetch_box(box_in(lane), first_col_);
    }
  }

 private:
  static constexpr int kBadPage = -1;  // as Box::missing

  FAE_DEVICE void load_box(Tile& tile, int row, Barrier& full, Box box,
                           MulticastMask receivers) const {
    map_.load_box(tile, row, full, box, receivers, map_.cache_hint, first_col_);
  }

  FAE_DEVICE Box box_of(CacheRows::Run run) const {
    int const missing = box_rows_ - run.rows;
    return Box::at(run.offset - missing * map_.rows.row_stride, run.is_nan ? kBadPage : missing);
  }

  FAE_DEVICE Box box_in(int lane) const {
    auto const fetch = [&](int word) { return __shfl_sync(kWholeWarp, word, lane); };
    return {fetch(mine_.missing), fetch(mine_.low), fetch(mine_.high)};
  }

  FAE_DEVICE int tile_boxes() const { return Tile::kRows >> (31 - __clz(box_rows_)); }

  FAE_DEVICE Range keys_below(int end) const {
    int const first = end - (lane_index() + 1) * box_rows_;
    return {max(first, first_key_), first + box_rows_};
  }

  // The row of the current tile at which this lane's box starts.
  FAE_DEVICE int row() const {
    return Tile::kRows - (lane_index() - last_box_lane_ + 1) * box_rows_;
  }
  FAE_DEVICE bool is_in_tile() const { return unsigned(row()) < Tile::kRows; }

  // One lane issues the tile's boxes, and gets their coordinates two at a time. The consumers wait
  // for this chain of copies. With pages of 16, prefill takes 5% more clocks if each lane issues
  // its own box, and 15% more if one lane gets them one at a time (H200).
  FAE_DEVICE void load_in_twos(Tile& tile, Barrier& full, MulticastMask receivers) const {
#pragma unroll 1
    for (int end = Tile::kRows, lane = last_box_lane_; end > 0; end -= 2 * box_rows_, lane += 2) {
      Box const later = box_in(lane), earlier = box_in(lane + 1);
      if (is_elected_lane()) {
        load_box(tile, end - box_rows_, full, later, receivers);
        load_box(tile, end - 2 * box_rows_, full, earlier, receivers);
      }
    }
  }

  CacheRows const& rows_;
  TileMap<Tile> const& map_;
  int box_rows_;
  int first_col_;
  int first_key_;
  int page_;  // of this lane's next box
  Box mine_;
  bool all_exist_;
  int last_box_lane_;  // the lane that has the tile's last box
};

// The arrivals that such a pipeline's `full` barrier counts. With cp.async, each lane arrives for
// its own copies.
inline constexpr int kCacheWriters = 32;

// With TMA, one lane arrives for all 32, which takes two operations on the barrier in place of 32.
FAE_DEVICE void expect_bytes(Barrier& full, int bytes) {
  if (is_elected_lane()) {
    arrive_many<kCacheWriters - 1>(full);
    full.arrive_and_expect_tx(bytes);
  }
}

template <class Tile, int kStages, class AfterTile>
FAE_DEVICE void stream_cache_boxes(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                                   Range tiles, Tile* stages, PipelineState<kStages>& pipeline,
                                   KvMulticast multicast, AfterTile after_tile) {
  BoxIterator<Tile> boxes(rows, map, box_rows, tiles);
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, pipeline.advance()) {
    boxes.go_to(tile);
    Tile& to = stages[pipeline.wait_empty()];
    boxes.fill_bad_pages(to);
    expect_bytes(pipeline.full(), Tile::kBytes);
    multicast.fill(pipeline,
                   [&](MulticastMask receivers) { boxes.load(to, pipeline.full(), receivers); });
    after_tile(tile);
  }
}

// This uses cp.async, so a consumer needs fence_async_proxy() before the tensor cores may read a
// stage.
template <class Tile, int kStages, class AfterTile>
FAE_DEVICE void stream_cache_rows(CacheRows const& rows, Range tiles, Tile* stages,
                                  PipelineState<kStages>& pipeline, AfterTile after_tile) {
  // The pages of each run of rows are looked up while the run before it is copied.
  constexpr int kRunRows = Tile::kRows % 32 == 0 ? 32 : 16;
  int key = tiles.end * Tile::kRows - kRunRows + lane_index() % kRunRows;
  int page = rows.page_of(key);
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, pipeline.advance()) {
    uint32_t const address = cute::cast_smem_ptr_to_uint(stages + pipeline.wait_empty());
#pragma unroll 1
    for (int row = Tile::kRows - kRunRows; row >= 0; row -= kRunRows) {
      uint16_t const* located = rows.locate(key, page);
      key -= kRunRows;
      page = rows.page_of(key);
      start_cache_copy<Tile, kRunRows>(located, rows.cols(), address, row);
    }
    arrive_after_cp_async(pipeline.full());
    after_tile(tile);
  }
}

struct NothingAfterTile {
  FAE_DEVICE void operator()(int) const {}
};

// Loads `tiles` as boxes or by rows, as `box_rows` says. Only boxes can be multicast.
template <class Tile, int kStages, class AfterTile = NothingAfterTile>
FAE_DEVICE void stream_cache(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                             Range tiles, Tile* stages, PipelineState<kStages>& pipeline,
                             KvMulticast multicast = {}, AfterTile after_tile = {}) {
  if (box_rows == 0) {
    stream_cache_rows(rows, tiles, stages, pipeline, after_tile);
  } else {
    stream_cache_boxes(rows, map, box_rows, tiles, stages, pipeline, multicast, after_tile);
  }
}

// The producer warp calls this before it exits.
FAE_DEVICE void finish_cache_streams() { cp_async_wait_all(); }

}  // namespace fae
