// The producer warps of the sm90 forward kernel. Each public method is the whole life of one warp;
// kernel.cuh assigns them. Every tensor has its own warp, so that a full pipeline holds up no
// other.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ForwardProducer {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  // The next work tile is fetched when this many tiles of K are left to load. Finding its list
  // takes longer.
  static constexpr int kFetchAheadTiles = Cfg::kListsTiles ? 4 : 3;

  ParamsOf<Cfg> const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  FAE_DEVICE void load_k() const {
    PipelineState const pipeline(shared.k_pipeline);
    if constexpr (Cfg::kListsTiles) {
      uint32_t bias_tiles[Config::kConsumers] = {};  // loaded so far
      stream(Kv::keys, maps.k, shared.k, pipeline,
             [&](WorkInfo const& item, TileStep step, bool is_nearly_loaded) {
               if (is_nearly_loaded) arrive_as_warp(shared.k_nearly_loaded);
               if constexpr (Cfg::kBiasStages > 0) load_bias(item, step, bias_tiles);
               if (!step.is_partial) return;
               prefetch_mask<RowsAre::queries, Cfg::kTileQ, Cfg::kTileKv>(
                   params.block_mask, item.work.sequence.batch, item.work.head, item.first_rows[0],
                   step.tile * Cfg::kTileKv);
             });
    } else {
      stream(Kv::keys, maps.k, shared.k, pipeline, [&](BandTiles tiles, int tile) {
        if (tile == tiles.before_last(kFetchAheadTiles)) arrive_as_warp(shared.k_nearly_loaded);
      });
    }
  }

  FAE_DEVICE void load_v() const {
    stream(Kv::values, maps.v, shared.v, PipelineState(shared.v_pipeline), [](auto const&...) {});
  }

  // The Q warp.
  FAE_DEVICE void fetch_work_and_load_q() const {
    maps.q.prefetch_descriptor();
    WorkProducer work_tiles(shared.work_pipeline);
    WorkFetcher fetcher(params.schedule, shared.cluster_fetch);
    auto const fetch = [&](int count, bool is_early) {
      // Fetching early would spoil the load balance, so wait until this work tile's K is nearly
      // loaded.
      uint32_t const phase = work_tiles.current_index() % 2;
      if (!is_early) spin_until([&] { return shared.k_nearly_loaded.try_wait(phase); });
      return fetcher.fetch(count);
    };
    while (work_tiles.next(params, fetch)) {
      if constexpr (Cfg::kQStages == 1 && !Cfg::kQInRegisters)
        prefetch_queries(maps.q, work_tiles.current());
      load_queries(maps.q, work_tiles, shared);
      if (work_tiles.current_index() == 0) first_queries_started().arrive();
    }
  }

  // The epilogue warp.
  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    uint32_t phase = 0;
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current(), phase ^= 1) {
#pragma unroll 1
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        PipelineState(shared.out_pipeline[consumer], phase).wait_full();
        fence_async_proxy();
        maps.out.store(shared.out[consumer % Config::kOutTiles],
                       work_tiles.current().queries(consumer));
        wait_bulk_reads();
        // The buffer is released to the consumer that writes it next.
        PipelineState(shared.out_pipeline[(consumer + Config::kOutTiles) % Config::kConsumers])
            .release();
      }
    }
    wait_bulk_writes();
  }

 private:
  // The V warp starts after this barrier, or the first Q would queue behind all stages of V. That
  // gains 2% in a call of 20 us (H200). The lower barrier ids belong to PingPong.
  static FAE_DEVICE NamedBarrier first_queries_started() {
    return {.id = 1 + Config::kConsumers, .threads = 2 * 32};
  }

  // Loads the bias of a step for the consumers that compute it.
  FAE_DEVICE void load_bias(WorkInfo const& item, TileStep step,
                            uint32_t (&loaded)[Config::kConsumers]) const {
    int const first_key = step.tile * Cfg::kTileKv;
    auto const for_each_reader = [&](auto visit) {
#pragma unroll
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        if (step.is_seen[consumer]) visit(consumer, item.queries(consumer));
      }
    };
    // A single stage comes free less than a step before it is needed, which is too late for DRAM.
    if constexpr (Cfg::kBiasStages == 1) {
      for_each_reader([&](int, TileRows rows) { maps.bias.prefetch(rows, first_key); });
    }
    for_each_reader([&](int consumer, TileRows rows) {
      PipelineState const pipeline = nth_use(shared.bias_pipeline[consumer], loaded[consumer]++);
      auto& tile = shared.bias[consumer][pipeline.wait_empty()];
      fence_async_proxy();  // as in load_queries
      maps.bias.load(tile, pipeline.full(), rows, CacheHint::EVICT_NORMAL, first_key);
    });
  }

  // Loads all tiles of K, or of V, for every work tile.
  template <class Tile, int kStages, class AfterTile>
  FAE_DEVICE void stream(Kv which, TileMap<Tile> const& map, Tile* stages,
                         PipelineState<kStages> pipeline, AfterTile after_tile) const {
    if (!maps.go_by_rows()) map.prefetch_descriptor();
    KvMulticast const pair(params.schedule, shared.peer_empty, which);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      if (which == Kv::values && work_tiles.current_index() == 0) first_queries_started().sync();
      if constexpr (Config::kReadsCache) {
        stream_cache(item.cached(params, which), map, maps.box_rows, item.kv_tiles.range(), stages,
                     pipeline, pair, [&](int tile) { after_tile(item.kv_tiles, tile); });
      } else {
        // Reading `item` from shared memory for each tile would cost 1% (H200).
        TileRows rows = item.keys(0);
        for_each_tile(item, [&](int tile, auto const&... details) {
          rows.first_row = tile * Tile::kRows;
          fill_stage(map, rows, stages, pipeline, pair);
          after_tile(details...);
          pipeline.advance();
        });
      }
    }
    if constexpr (Config::kReadsCache) finish_cache_streams();
  }

  template <class Visit>
  static FAE_DEVICE void for_each_tile(WorkInfo const& item, Visit visit) {
    if constexpr (Cfg::kListsTiles) {
      TileCursor cursor = item.cursor;
      int const steps = uniform(item.steps);
      for (int left = steps - 1; left >= 0; --left) {
        TileStep const step = cursor.next();
        visit(step.tile, item, step, left == min(kFetchAheadTiles, steps - 1));
      }
    } else {
      BandTiles const tiles = item.kv_tiles;
      for (int const tile : tiles) visit(tile, tiles, tile);
    }
  }
};

}  // namespace fae::sm90
