// The producer warps of the sm90 forward kernel. Each public method is the whole life of one warp;
// kernel.cuh assigns them. Every tensor has its own warp, so that a full pipeline holds up no
// other.
#pragma once

#include "common/attention/kv_prefetch.cuh"
#include "kernels/sm90/forward/config.cuh"
#include "kernels/sm90/forward/interleaved_rows.cuh"
#include "kernels/sm90/forward/widen_kv.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ForwardProducer {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  // The next work tile is fetched when this many tiles of K are left to load.
  static constexpr int kFetchAheadTiles = 3;

  ParamsOf<Cfg> const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  FAE_DEVICE void load_k() const {
    stream(Kv::keys, maps.k, shared.k, PipelineState(shared.k_pipeline),
           [&](BandTiles tiles, int tile) {
             if (tile == tiles.before_last(kFetchAheadTiles))
               arrive_as_warp(shared.k_nearly_loaded);
           });
  }

  FAE_DEVICE void load_v() const {
    stream(Kv::values, maps.v, shared.v, PipelineState(shared.v_pipeline), [](BandTiles, int) {});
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
      return kIsPrefill<Cfg> ? fetch_and_wait_for_prepare(fetcher, count) : fetcher.fetch(count);
    };
    while (work_tiles.next(params, fetch)) {
      load_q(work_tiles);
      if (work_tiles.current_index() == 0) first_queries_started().arrive();
    }
    if constexpr (kIsPrefill<Cfg>) finish_cache_streams();
  }

  // The epilogue warp.
  FAE_DEVICE void store_outputs() const {
    if constexpr (kIsPrefill<Cfg>) {
      KvPrefetcher(params).prefetch_last_keys<Cfg::kTileKv>();
      prefetch_queue();
    }
    maps.out.prefetch_descriptor();
    uint32_t phase = 0;
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current(), phase ^= 1) {
#pragma unroll 1
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        PipelineState(shared.out_pipeline[consumer], phase).wait_full();
        store_out(work_tiles.current(), consumer);
        // The buffer is released to the consumer that writes it next.
        PipelineState(shared.out_pipeline[(consumer + Config::kOutTiles) % Config::kConsumers])
            .release();
      }
    }
    wait_bulk_writes();
  }

 protected:
  // The V warp starts after this barrier, or the first Q would queue behind all stages of V. That
  // gains 2% in a call of 20 us (H200). The lower barrier ids belong to PingPong.
  static FAE_DEVICE NamedBarrier first_queries_started() {
    return {.id = 1 + Config::kConsumers, .threads = 2 * 32};
  }

 private:
  // Loads the start of the queue into L1. Each step of the Q warp's search would otherwise wait for
  // L2.
  FAE_DEVICE void prefetch_queue() const {
    constexpr int kSectorWords = 8;
    if (!params.schedule.varlen) return;
    int const sequences = min(params.layout.batch, 128);
    int const words = (sizeof(WorkQueue) + sequences * sizeof(QueuedSequence)) / sizeof(int);
    auto const* const queue = reinterpret_cast<uint32_t const*>(params.schedule.queue);
    uint32_t all = 0;
#pragma unroll
    for (int round = 0; round < 5; ++round) {
      // This misses the counter, which other CTAs are changing.
      int const word = (32 * round + lane_index()) * kSectorWords;
      if (word < words) all |= queue[word];
    }
    compute_now(all);
  }

  FAE_DEVICE void load_q(WorkProducer<WorkInfo> const& work_tiles) const {
    if constexpr (kIsPrefill<Cfg>) {
      if (params.schedule.interleaves()) return load_interleaved(params, work_tiles, shared);
    }
    if constexpr (Cfg::kQStages == 1 && !Cfg::kQInRegisters)
      prefetch_queries(maps.q, work_tiles.current());
    load_queries<kIsPrefill<Cfg> ? kCacheWriters : 1>(maps.q, work_tiles, shared);
  }

  // Returns once the consumer's buffer has been read.
  FAE_DEVICE void store_out(WorkInfo const& item, int consumer) const {
    auto const& tile = shared.out[consumer % Config::kOutTiles];
    if constexpr (kIsPrefill<Cfg>) {
      if (item.partial != SplitRows::kWhole) return;  // the consumer has stored that itself
      if (params.schedule.interleaves()) return store_interleaved(params, item, consumer, tile);
    }
    fence_async_proxy();
    maps.out.store(tile, item.queries(consumer));
    wait_bulk_reads();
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
      BandTiles const tiles = item.kv_tiles;
      if (which == Kv::values && work_tiles.current_index() == 0) first_queries_started().sync();
      if constexpr (kWidensKv<Cfg>) {
        CacheRows const rows = item.cached(params, which);
        for (int const tile : tiles) {
          spin_until([&] {
            return shared.widened[int(which)][pipeline.stage()].try_wait(pipeline.phase());
          });
          fence_async_proxy();
          pipeline.publish();
          after_tile(tiles, tile);
          prefetch_for_widening<Cfg::kTileKv>(rows, tile);
        }
      } else if constexpr (kIsPrefill<Cfg>) {
        stream_cache(item.cached(params, which), map, maps.box_rows, tiles.range(), stages,
                     pipeline, pair, [&](int tile) { after_tile(item.kv_tiles, tile); });
      } else {
        // Reading `item` from shared memory for each tile would cost 1% (H200).
        TileRows rows = item.keys(0);
        for (int const tile : tiles) {
          rows.first_row = tile * Tile::kRows;
          fill_stage(map, rows, stages, pipeline, pair);
          after_tile(tiles, tile);
          pipeline.advance();
        }
      }
    }
    if constexpr (kIsPrefill<Cfg>) finish_cache_streams();
  }
};

}  // namespace fae::sm90
