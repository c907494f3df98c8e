// One warp fills a ring with tiles from a KV cache, from the last of `tiles` to the first. Where
// pages allow it, TMA moves a tile as boxes. Other caches go row by row.
#pragma once

#include "async/cache_boxes.cuh"
#include "async/pairing.cuh"

namespace fae {

// Of such a ring: each lane's cp.async arrives for itself.
inline constexpr int kCacheWriters = 32;

// One lane arrives for all 32, which takes two operations on the barrier in place of 32.
FAE_DEVICE void expect_bytes(Barrier& full, int bytes) {
  if (is_elected_lane()) {
    asm volatile(
        "mbarrier.arrive.shared::cta.b64 _, [%0], 31;" ::"r"(cute::cast_smem_ptr_to_uint(&full))
        : "memory");
    full.arrive_and_expect_tx(bytes);
  }
}

template <class Tile, int kStages, class AfterTile>
FAE_DEVICE void stream_cache_boxes(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                                   Range tiles, Tile* stages, Cursor<kStages>& ring, Pairing pair,
                                   AfterTile after_tile) {
  BoxWalk<Tile> boxes(rows, map, box_rows, tiles);
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
    boxes.go_to(tile);
    Tile& to = stages[ring.wait_empty()];
    boxes.fill_bad_pages(to);
    expect_bytes(ring.full(), Tile::kBytes);
    pair.fill(ring, [&](Receivers receivers) { boxes.load(to, ring.full(), receivers); });
    after_tile(tile);
  }
}

// By cp.async, so a reader needs fence_async_proxy() before the tensor cores may read a stage.
template <class Tile, int kStages, class AfterTile>
FAE_DEVICE void stream_cache_rows(CacheRows const& rows, Range tiles, Tile* stages,
                                  Cursor<kStages>& ring, AfterTile after_tile) {
  // The pages of each run of rows are looked up while the run before it is copied.
  constexpr int kRunRows = Tile::kRows % 32 == 0 ? 32 : 16;
  int key = tiles.end * Tile::kRows - kRunRows + lane_index() % kRunRows;
  int page = rows.page_of(key);
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
    uint32_t const address = cute::cast_smem_ptr_to_uint(stages + ring.wait_empty());
#pragma unroll 1
    for (int row = Tile::kRows - kRunRows; row >= 0; row -= kRunRows) {
      uint16_t const* located = rows.locate(key, page);
      key -= kRunRows;
      page = rows.page_of(key);
      start_cache_copy<Tile, kRunRows>(located, rows.cols(), address, row);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                     cute::cast_smem_ptr_to_uint(&ring.full()))
                 : "memory");
    after_tile(tile);
  }
}

struct NothingAfterTile {
  FAE_DEVICE void operator()(int) const {}
};

// By whichever of the two `box_rows` allows. Only boxes are shared by a pair.
template <class Tile, int kStages, class AfterTile = NothingAfterTile>
FAE_DEVICE void stream_cache(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                             Range tiles, Tile* stages, Cursor<kStages>& ring, Pairing pair = {},
                             AfterTile after_tile = {}) {
  if (box_rows == 0) {
    stream_cache_rows(rows, tiles, stages, ring, after_tile);
  } else {
    stream_cache_boxes(rows, map, box_rows, tiles, stages, ring, pair, after_tile);
  }
}

// Before that warp exits.
FAE_DEVICE void finish_cache_streams() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fae
