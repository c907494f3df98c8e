// The forward kernel's copying warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "async/cache_stream.cuh"
#include "sm90/forward_block.cuh"

namespace fae::sm90 {

// Where two blocks walk the same keys, `sender` is the one that loads a tensor for both.
struct Pairing {
  Schedule const& schedule;
  Barrier* peer_has_room;  // for each stage, in the sender
  unsigned sender;
};

// Starts to load a tile of keys or values by TMA, once the ring's stage is empty.
template <class Tile, class Item, int kStages>
FAE_DEVICE void fill_stage(TileMap<Tile> const& map, Item const& item, int tile, Tile* stages,
                           Cursor<kStages> const& ring, Pairing pair) {
  int const stage = ring.wait_empty();
  Barrier& peer_has_room = pair.peer_has_room[stage];
  if (!pair.schedule.paired) {
    map.load(stages[stage], ring.full(), item.keys(tile));
  } else if (cute::block_rank_in_cluster() == pair.sender) {
    spin_until([&] { return peer_has_room.try_wait(ring.lap()); });
    map.load_for_pair(stages[stage], ring.full(), item.keys(tile));
  } else if (is_elected_lane()) {
    ring.full().arrive_and_expect_tx(Tile::kBytes);
    peer_has_room.arrive(pair.sender);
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
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    Cursor ring(shared.k_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      Range const all = item.kv_tiles;
      int const middle = lesser(all.begin + kTilesPerClaim, all.end);
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        Range const tiles = part == 0 ? Range{middle, all.end} : Range{all.begin, middle};
        if constexpr (Block::kReadsCache) {
          if (!tiles.empty()) {
            stream_cache(item.cached(params, params.k, params.k_pages), maps.k, maps.box_rows,
                         tiles, shared.k, ring);
          }
        } else {
          stream(maps.k, shared.k, ring, item, tiles, 0);
        }
        if (part == 0) arrive_as_warp(shared.item_nearly_loaded);
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
  }

  FAE_DEVICE void load_values() const {
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    Cursor ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      if constexpr (Block::kReadsCache) {
        Item const& item = items.current();
        stream_cache(item.cached(params, params.v, params.v_pages), maps.v, maps.box_rows,
                     item.kv_tiles, shared.v, ring);
      } else {
        stream(maps.v, shared.v, ring, items.current(), items.current().kv_tiles, 1);
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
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
  template <class Tile, int kStages>
  FAE_DEVICE void stream(TileMap<Tile> const& map, Tile* stages, Cursor<kStages>& ring,
                         Item const& item, Range tiles, unsigned sender) const {
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ring.advance()) {
      fill_stage(map, item, tile, stages, ring, {params.schedule, shared.peer_has_room, sender});
    }
  }
};

}  // namespace fae::sm90
