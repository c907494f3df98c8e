// The forward kernel's copying warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "async/cache_stream.cuh"
#include "sm90/forward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardCopy {
  using Block = ForwardBlock<Row>;
  using Item = typename Block::Item;

  ParamsOf<Row> const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  // K runs furthest ahead, so its warp claims the items.
  FAE_DEVICE void load_keys() const {
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    Cursor ring(shared.k_ring);
    for (ItemLeader items(shared.feed); items.next(params);) {
      if constexpr (Block::kReadsCache) {
        stream_cache(maps.k, params.k, params.k_pages, shared.k, ring, items.current());
      } else {
        stream(maps.k, shared.k, ring, items.current(), 0);
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
  }

  FAE_DEVICE void load_values() const {
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    Cursor ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      if constexpr (Block::kReadsCache) {
        stream_cache(maps.v, params.v, params.v_pages, shared.v, ring, items.current());
      } else {
        stream(maps.v, shared.v, ring, items.current(), 1);
      }
    }
    if constexpr (Block::kReadsCache) finish_cache_streams();
  }

  FAE_DEVICE void load_queries() const {
    maps.q.prefetch_descriptor();
    uint32_t lap = 0;
    for (ItemFollower items(shared.feed); items.next(); items.release_current(), lap ^= 1) {
      Item const& item = items.current();
      if constexpr (!Row::kQInRegisters) {
        // The buffers come free only half a step before they are needed.
        for (int group = 0; group < Block::kMathGroups; ++group)
          maps.q.prefetch(queries(item, group));
      }
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor const ring(shared.q_ring[group], lap);
        ring.wait_empty();
        maps.q.load(shared.q[group], ring.full(), queries(item, group), Reuse::EVICT_FIRST);
      }
    }
  }

  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    uint32_t lap = 0;
    for (ItemFollower items(shared.feed); items.next(); items.release_current(), lap ^= 1) {
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor ring(shared.out_ring[group], lap);
        ring.wait_full();
        fence_async_proxy();
        maps.out.store(shared.out[group], queries(items.current(), group));
        wait_bulk_reads();
        ring.release();
      }
    }
    wait_bulk_writes();
  }

 private:
  static FAE_DEVICE TileRows queries(Item const& item, int group) {
    Work const& work = item.work;
    return {work.sequence.batch, work.sequence.q, work.head,
            work.tile * Row::kTileQ + group * kGroupRows};
  }

  static FAE_DEVICE TileRows keys(Item const& item, int tile) {
    return {item.work.sequence.batch, item.work.sequence.k, item.kv_head, tile * Row::kTileKv};
  }

  template <class Tile, int kStages>
  FAE_DEVICE void stream_cache(TileMap<Tile> const& map, Rows const& tensor, PageTable const& table,
                               Tile* stages, Cursor<kStages>& ring, Item const& item) const {
    Sequence const sequence = item.work.sequence;
    Range const seen =
        Mask(params.window, sequence).keys_of_any(item.work.tile * Row::kTileQ, Row::kTileQ);
    CacheRows const rows(tensor, table, params.error_word, sequence, item.kv_head, seen);
    if (maps.go_by_rows()) {
      stream_cache_tiles(rows, item.kv_tiles, stages, ring);
    } else {
      stream_cache_boxes(rows, map, maps.box_rows, item.kv_tiles, stages, ring);
    }
  }

  // `sender` is the block of a pair that loads this tensor.
  template <class Tile, int kStages>
  FAE_DEVICE void stream(TileMap<Tile> const& map, Tile* stages, Cursor<kStages>& ring,
                         Item const& item, unsigned sender) const {
    for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile, ring.advance()) {
      int const stage = ring.wait_empty();
      Barrier& peer_has_room = shared.peer_has_room[stage];
      if (!params.schedule.paired) {
        map.load(stages[stage], ring.full(), keys(item, tile));
      } else if (cute::block_rank_in_cluster() == sender) {
        spin_until([&] { return peer_has_room.try_wait(ring.lap()); });
        map.load_for_pair(stages[stage], ring.full(), keys(item, tile));
      } else if (is_elected_lane()) {
        ring.full().arrive_and_expect_tx(Tile::kBytes);
        peer_has_room.arrive(sender);
      }
      __syncwarp();
    }
  }
};

}  // namespace fae::sm90
