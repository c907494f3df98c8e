// One warp fills a ring with tiles from a KV cache, from the last of `tiles` to the first. The ring
// has 32 writers. Where pages allow it, TMA moves a tile as a few boxes that each lie inside one
// page. Other caches go row by row.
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

// Each lane takes one box, and looks up its page a tile ahead.
template <class Tile, int kStages>
FAE_DEVICE void stream_cache_boxes(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                                   Range tiles, Tile* stages, Cursor<kStages>& ring) {
  int const row = lane_index() * box_rows;
  bool const has_box = row < Tile::kRows;
  auto const keys_of = [&](int tile) {
    return Range{0, has_box ? box_rows : 0}.shifted(tile * Tile::kRows + row);
  };
  int page = rows.page_of(keys_of(tiles.end - 1));
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
    CacheRows::Run const run = rows.locate(keys_of(tile), page);
    page = rows.page_of(keys_of(tile - 1));
    // See tensor_map.h.
    int const missing = box_rows - run.rows;
    int64_t const chunks = (run.offset - missing * map.rows.row_stride) >> 3;
    constexpr int kMask = (1 << kOffsetAxisBits) - 1;

    Tile& to = stages[ring.wait_empty()];
    bool const loads = has_box && !run.is_nan;
    if (run.is_nan) fill_with_nan(to, {row, row + box_rows});
    ring.full().arrive_and_expect_tx(loads ? box_rows * (Tile::kBytes / Tile::kRows) : 0);
    if (loads) {
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
        cute::SM90_TMA_LOAD_4D::copy(&map.map, reinterpret_cast<uint64_t*>(&ring.full()),
                                     uint64_t(Reuse::EVICT_NORMAL),
                                     to.values + Tile::offset(row, col), col, missing,
                                     int(chunks) & kMask, int(chunks >> kOffsetAxisBits) & kMask);
      }
    }
    __syncwarp();
  }
}

// By cp.async, so a reader needs fence_async_proxy() before the tensor cores may read a stage.
template <class Tile, int kStages>
FAE_DEVICE void stream_cache_tiles(CacheRows const& rows, Range tiles, Tile* stages,
                                   Cursor<kStages>& ring) {
  // The pages of each run of rows are looked up while the run before it is copied.
  constexpr int kRunRows = Tile::kRows % 32 == 0 ? 32 : 16;
  int key = tiles.end * Tile::kRows - kRunRows + lane_index() % kRunRows;
  int page = rows.page_of(key);
  for (int left = tiles.size(); left > 0; --left, ring.advance()) {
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
  }
}

// By whichever of the two `box_rows` allows.
template <class Tile, int kStages>
FAE_DEVICE void stream_cache(CacheRows const& rows, TileMap<Tile> const& map, int box_rows,
                             Range tiles, Tile* stages, Cursor<kStages>& ring) {
  if (box_rows == 0) {
    stream_cache_tiles(rows, tiles, stages, ring);
  } else {
    stream_cache_boxes(rows, map, box_rows, tiles, stages, ring);
  }
}

// Before that warp exits.
FAE_DEVICE void finish_cache_streams() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fae
