// The forward kernel's copying warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "async/cache_stream.cuh"
#include "sm90/forward_block.cuh"

namespace fae::sm90 {

// Starts to load a tile of keys or values by TMA, once the ring's stage is empty.
template <class Tile, class Item, int kStages>
FAE_DEVICE void fill_stage(TileMap<Tile> const& map, Item const& item, int tile, Tile* stages,
                           Cursor<kStages> const& ring, Pairing pair) {
  int const stage = ring.wait_empty();
  if (!pair.is_paired()) {
    map.load(stages[stage], ring.full(), item.keys(tile));
  } else if (pair.loads()) {
    pair.wait_for_room(ring);
    map.load_for_pair(stages[stage], ring.full(), item.keys(tile));
  } else {
    if (is_elected_lane()) ring.full().arrive_and_expect_tx(Tile::kBytes);
    pair.offer_room(ring);
  }
  __syncwarp();
}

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
    stream</*kValues=*/false>(maps.k, shared.k, Cursor(shared.k_ring), [&](Range tiles, int tile) {
      if (tile == lesser(tiles.begin + kTilesPerClaim, tiles.end - 1))
        arrive_as_warp(shared.item_nearly_loaded);
    });
  }

  FAE_DEVICE void load_values() const {
    stream</*kValues=*/true>(maps.v, shared.v, Cursor(shared.v_ring), [](Range, int) {});
  }

  // This warp has the most time, so it also claims the items.
  FAE_DEVICE void load_queries() const {
    maps.q.prefetch_descriptor();
    ItemLeader items(shared.feed);
    uint32_t draws = 0;
    auto const draw = [&](int count) {
      // A lone item waits until the one before is nearly loaded, for the sake of the balance.
      uint32_t const lap = items.before_current() % 2;
      if (count == 1) spin_until([&] { return shared.item_nearly_loaded.try_wait(lap); });
      if (params.schedule.paired) return shared.draws.draw(params.schedule, count, draws++ % 2);
      return draw_from(params.schedule, count);
    };
    while (items.next(params, draw)) {
      Item const& item = items.current();
      if constexpr (Row::kQStages == 1 && !Row::kQInRegisters) {
        // The buffers come free only half a step before they are needed.
#pragma unroll 1
        for (int group = 0; group < Block::kMathGroups; ++group)
          maps.q.prefetch(item.queries(group));
      }
#pragma unroll 1
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor const ring = nth_use(shared.q_ring[group], items.before_current());
        TileRows const rows = item.queries(group);
        maps.q.load(shared.q[ring.wait_empty()][group], ring.full(), rows, Reuse::EVICT_FIRST);
      }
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
  // All of K or V, for every item. In a pair, block 0 loads K and block 1 loads V.
  template <bool kValues, class Tile, int kStages, class AfterTile>
  FAE_DEVICE void stream(TileMap<Tile> const& map, Tile* stages, Cursor<kStages> ring,
                         AfterTile after_tile) const {
    if (!maps.go_by_rows()) map.prefetch_descriptor();
    Pairing const pair(params.schedule, shared.peer_has_room, /*sender=*/kValues);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      Range const tiles = item.kv_tiles;
      if constexpr (Block::kReadsCache) {
        CacheRows const rows = kValues ? item.cached(params, params.v, params.v_pages)
                                       : item.cached(params, params.k, params.k_pages);
        stream_cache(rows, map, maps.box_rows, tiles, stages, ring, pair,
                     [&](int tile) { after_tile(item.kv_tiles, tile); });
      } else {
        for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
          fill_stage(map, item, tile, stages, ring, pair);
          after_tile(tiles, tile);
        }
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
  }
};

}  // namespace fae::sm90
