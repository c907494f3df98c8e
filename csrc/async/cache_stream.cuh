// One warp fills a ring with tiles from a KV cache.
#pragma once

#include "async/pipeline.cuh"
#include "common/cache_rows.cuh"

namespace fae {

// From the last of `tiles` to the first. The ring has 32 writers, and a reader needs
// fence_async_proxy() before the tensor cores may read a stage.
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

// Before that warp exits.
FAE_DEVICE void finish_cache_streams() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fae
