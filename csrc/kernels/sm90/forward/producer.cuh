// The forward kernel's copying warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardCopy {
  using Block = ForwardBlock<Row>;
  using Item = typename Block::Item;
  // The next item is claimed when this many tiles of K are left to load.
  static constexpr int kTilesPerClaim = 3;

  ParamsOf<Row> const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  FAE_DEVICE void load_keys() const {
    stream(Kv::keys, maps.k, shared.k, Cursor(shared.k_ring), [&](Range tiles, int tile) {
      if (tile == lesser(tiles.begin + kTilesPerClaim, tiles.end - 1))
        arrive_as_warp(shared.item_nearly_loaded);
    });
  }

  FAE_DEVICE void load_values() const {
    stream(Kv::values, maps.v, shared.v, Cursor(shared.v_ring), [](Range, int) {});
  }

  // This warp also loads the items' queries.
  FAE_DEVICE void claim_items() const {
    maps.q.prefetch_descriptor();
    ItemLeader items(shared.feed);
    ItemDraws draws(params.schedule, shared.draws);
    auto const draw = [&](int count, bool is_early) {
      // For the sake of the balance, an item waits until the one before is nearly loaded.
      uint32_t const lap = items.before_current() % 2;
      if (!is_early) spin_until([&] { return shared.item_nearly_loaded.try_wait(lap); });
      return draws.draw(count);
    };
    while (items.next(params, draw)) {
      if constexpr (Row::kQStages == 1 && !Row::kQInRegisters)
        prefetch_queries(maps.q, items.current());
      load_queries(maps.q, items, shared);
      if (items.before_current() == 0) first_queries_started().arrive();
    }
  }

  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    uint32_t lap = 0;
    for (ItemFollower items(shared.feed); items.next(); items.release_current(), lap ^= 1) {
#pragma unroll 1
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor(shared.out_ring[group], lap).wait_full();
        fence_async_proxy();
        maps.out.store(shared.out[group % Block::kOutTiles], items.current().queries(group));
        wait_bulk_reads();
        // To the group that writes this tile next.
        Cursor(shared.out_ring[(group + Block::kOutTiles) % Block::kMathGroups]).release();
      }
    }
    wait_bulk_writes();
  }

 private:
  // V's warp starts after this, or the first Q would queue behind a whole ring of V. That gains 2%
  // in a call of 20 us (H200). The barriers before it are the math groups' turns.
  static FAE_DEVICE NamedBarrier first_queries_started() {
    return {.id = 1 + Block::kMathGroups, .threads = 2 * 32};
  }

  // All of K or V, for every item.
  template <class Tile, int kStages, class AfterTile>
  FAE_DEVICE void stream(Kv which, TileMap<Tile> const& map, Tile* stages, Cursor<kStages> ring,
                         AfterTile after_tile) const {
    if (!maps.go_by_rows()) map.prefetch_descriptor();
    Pairing const pair(params.schedule, shared.peer_has_room, which);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      Range const tiles = item.kv_tiles;
      if (which == Kv::values && items.before_current() == 0) first_queries_started().sync();
      if constexpr (Block::kReadsCache) {
        stream_cache(item.cached(params, which), map, maps.box_rows, tiles, stages, ring, pair,
                     [&](int tile) { after_tile(item.kv_tiles, tile); });
      } else {
        TileRows rows = item.keys(0);  // to read the item for each tile would cost 1% (H200)
        for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
          rows.first_row = tile * Tile::kRows;
          fill_stage(map, rows, stages, ring, pair);
          after_tile(tiles, tile);
        }
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
  }
};

}  // namespace fae::sm90
