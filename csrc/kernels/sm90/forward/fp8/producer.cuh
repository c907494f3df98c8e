// The e4m3 kernel's copying warps, except those that deal with slots. kernel.cuh says who does
// what.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Row>
struct Fp8Copy {
  using Block = Fp8Block<Row>;
  using Item = typename Block::Item;
  static constexpr bool kPrefetchesQueries = Row::kQStages == 1;

  InferenceParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  FAE_DEVICE void load_keys() const {
    // With slots, V's warp waits too long between items to load Q in time.
    bool const has_queries = params.value_slots.are_used();
    maps.q.prefetch_descriptor();
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    uint32_t steps = 0;
    ItemDraws draws(params.schedule, shared.draws);
    auto const draw = [&](int count, bool) { return draws.draw(count); };
    for (ItemLeader items(shared.feed); items.next(params, draw);) {
      Item const& item = items.current();
      if (has_queries && kPrefetchesQueries) prefetch_queries(maps.q, item);
      DescaleWalk descales(params, item);
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile) {
        Cursor ring = nth_use(shared.k_ring, steps++);
        descales.go_to(tile);
        load(Kv::keys, maps.k, item, tile, shared.k, ring);
        descales.write(shared.descales[ring.stage()]);
        ring.publish();
        if (has_queries && tile == item.kv_tiles.end - 1) load_queries(maps.q, items, shared);
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void load_values_and_queries() const {
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    Cursor ring(shared.raw_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      if (kPrefetchesQueries) prefetch_queries(maps.q, item);
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile, ring.advance()) {
        load(Kv::values, maps.v, item, tile, shared.raw, ring);
        // Q may have to wait for the item before. One tile of V is transposed meanwhile.
        if (tile == item.kv_tiles.end - 1) load_queries(maps.q, items, shared);
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
#pragma unroll 1
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor own(shared.out_ring[group], items.before_current() % 2);
        Cursor next(shared.out_ring[(group + 1) % Block::kMathGroups]);
#pragma unroll 1
        for (int strip = 0; strip < Block::kStrips; ++strip, own.advance()) {
          own.wait_full();
          fence_async_proxy();
          maps.out.store(shared.strips.out[strip], items.current().queries(group),
                         strip * Row::kStripCols);
          wait_bulk_reads();
          next.release();
        }
      }
    }
    wait_bulk_writes();
  }

  // `warp` counts the transposing warps, which divide each tile's keys.
  FAE_DEVICE void transpose_values(int warp) const {
    constexpr int kKeys = Row::kTileKv / Block::kTransposingWarps;
    Transposer<typename Block::RawTile, typename Block::VTile, kKeys> const transposer(warp);
    Cursor raw_ring(shared.raw_ring);
    Cursor v_ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      for (int left = uniform(items.current().kv_tiles.size()); left > 0; --left) {
        auto const& raw = shared.raw[raw_ring.wait_full()];
        transposer.run(raw, shared.v[v_ring.wait_empty()]);
        fence_async_proxy();
        v_ring.publish();
        raw_ring.release();
      }
    }
  }

 private:
  // Leaves the cursor at the stage that is being filled.
  template <class Tile, int kStages>
  FAE_DEVICE void load(Kv which, TileMap<Tile> const& map, Item const& item, int tile, Tile* stages,
                       Cursor<kStages> ring) const {
    if (params.is_cache) {
      stream_cache(item.cached(params, which), map, maps.box_rows, {tile, tile + 1}, stages, ring);
    } else {
      fill_stage(map, item.keys(tile), stages, ring,
                 {params.schedule, shared.peer_has_room, which});
    }
  }
};

}  // namespace fae::sm90
