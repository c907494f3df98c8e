// The forward kernel's copying warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ForwardProducer {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  // The next item is claimed when this many tiles of K are left to load.
  static constexpr int kTilesPerClaim = 3;

  ParamsOf<Cfg> const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  FAE_DEVICE void load_keys() const {
    stream(Kv::keys, maps.k, shared.k, PipelineState(shared.k_pipeline),
           [&](BandTiles tiles, int tile) {
             if (tile == tiles.before_last(kTilesPerClaim))
               arrive_as_warp(shared.item_nearly_loaded);
           });
  }

  FAE_DEVICE void load_values() const {
    stream(Kv::values, maps.v, shared.v, PipelineState(shared.v_pipeline), [](BandTiles, int) {});
  }

  // This warp also loads the items' queries.
  FAE_DEVICE void claim_items() const {
    maps.q.prefetch_descriptor();
    WorkProducer items(shared.work_pipeline);
    WorkFetcher draws(params.schedule, shared.draws);
    auto const draw = [&](int count, bool is_early) {
      // For the sake of the balance, an item waits until the one before is nearly loaded.
      uint32_t const phase = items.current_index() % 2;
      if (!is_early) spin_until([&] { return shared.item_nearly_loaded.try_wait(phase); });
      return draws.fetch(count);
    };
    while (items.next(params, draw)) {
      if constexpr (Cfg::kQStages == 1 && !Cfg::kQInRegisters)
        prefetch_queries(maps.q, items.current());
      load_queries(maps.q, items, shared);
      if (items.current_index() == 0) first_queries_started().arrive();
    }
  }

  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    uint32_t phase = 0;
    for (WorkConsumer items(shared.work_pipeline); items.next();
         items.release_current(), phase ^= 1) {
#pragma unroll 1
      for (int group = 0; group < Config::kConsumers; ++group) {
        PipelineState(shared.out_pipeline[group], phase).wait_full();
        fence_async_proxy();
        maps.out.store(shared.out[group % Config::kOutTiles], items.current().queries(group));
        wait_bulk_reads();
        // To the group that writes this tile next.
        PipelineState(shared.out_pipeline[(group + Config::kOutTiles) % Config::kConsumers])
            .release();
      }
    }
    wait_bulk_writes();
  }

 private:
  // V's warp starts after this, or the first Q would queue behind a whole ring of V. That gains 2%
  // in a call of 20 us (H200). The barriers before it are the math groups' turns.
  static FAE_DEVICE NamedBarrier first_queries_started() {
    return {.id = 1 + Config::kConsumers, .threads = 2 * 32};
  }

  // All of K or V, for every item.
  template <class Tile, int kStages, class AfterTile>
  FAE_DEVICE void stream(Kv which, TileMap<Tile> const& map, Tile* stages,
                         PipelineState<kStages> pipeline, AfterTile after_tile) const {
    if (!maps.go_by_rows()) map.prefetch_descriptor();
    KvMulticast const pair(params.schedule, shared.peer_empty, which);
    for (WorkConsumer items(shared.work_pipeline); items.next(); items.release_current()) {
      WorkInfo const& item = items.current();
      BandTiles const tiles = item.kv_tiles;
      if (which == Kv::values && items.current_index() == 0) first_queries_started().sync();
      if constexpr (Config::kReadsCache) {
        stream_cache(item.cached(params, which), map, maps.box_rows, tiles.range(), stages,
                     pipeline, pair, [&](int tile) { after_tile(item.kv_tiles, tile); });
      } else {
        TileRows rows = item.keys(0);  // to read the item for each tile would cost 1% (H200)
        for (int const tile : tiles) {
          rows.first_row = tile * Tile::kRows;
          fill_stage(map, rows, stages, pipeline, pair);
          after_tile(tiles, tile);
          pipeline.advance();
        }
      }
    }
    if constexpr (Config::kReadsCache) finish_cache_streams();
  }
};

}  // namespace fae::sm90
