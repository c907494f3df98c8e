// The producer warps of the FP8 forward kernel, except the two that use the transposed-V cache
// (vt_cache.cuh). Each public method is the whole life of one warp; kernel.cuh assigns them.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Cfg>
struct Fp8Producer {
  using Config = Fp8Config<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  static constexpr bool kPrefetchesQ = Cfg::kQStages == 1;
  // The next work tile is fetched when this many tiles of K are left to load.
  static constexpr int kFetchAheadTiles = 4;

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // The K warp without the transposed-V cache, when no other warp is free to fetch the work tiles.
  FAE_DEVICE void fetch_work_and_load_k() const {
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    uint32_t steps = 0;
    WorkFetcher fetcher(params.schedule, shared.cluster_fetch);
    auto const fetch = [&](int count, bool) { return fetcher.fetch(count); };
    for (WorkProducer work_tiles(shared.work_pipeline); work_tiles.next(params, fetch);)
      load_k_and_descales(work_tiles.current(), steps, [](int) {});
    finish_cache_streams();
  }

  // The K warp with that cache, whose V warp waits too long between work tiles to load Q in time.
  FAE_DEVICE void load_k_and_q() const {
    maps.q.prefetch_descriptor();
    maps.k.prefetch_descriptor();
    uint32_t steps = 0;
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      if (kPrefetchesQ) prefetch_queries(maps.q, item);
      load_k_and_descales(item, steps, [&](int tile) {
        if (tile == item.kv_tiles.first()) load_queries(maps.q, work_tiles, shared);
        if (tile == item.kv_tiles.before_last(kFetchAheadTiles))
          arrive_as_warp(shared.k_nearly_loaded);
      });
    }
  }

  FAE_DEVICE void load_v_and_q() const {
    maps.q.prefetch_descriptor();
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    PipelineState pipeline(shared.raw_pipeline);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      if (kPrefetchesQ) prefetch_queries(maps.q, item);
      for (int const tile : item.kv_tiles) {
        load(Kv::values, maps.v, item, tile, shared.raw, pipeline);
        // Q may have to wait for the previous work tile, so it follows the first V tile, which is
        // transposed in the meantime.
        if (tile == item.kv_tiles.first()) load_queries(maps.q, work_tiles, shared);
        pipeline.advance();
      }
    }
    finish_cache_streams();
  }

  // The epilogue warp. It is idle during a main loop, and fetches the next work tile near its end.
  FAE_DEVICE void fetch_work_and_store_outputs() const {
    maps.out.prefetch_descriptor();
    WorkProducer work_tiles(shared.work_pipeline);
    WorkFetcher fetcher(params.schedule, shared.cluster_fetch);
    auto const fetch = [&](int count, bool is_early) {
      uint32_t const phase = work_tiles.current_index() % 2;
      if (!is_early) spin_until([&] { return shared.k_nearly_loaded.try_wait(phase); });
      return fetcher.fetch(count);
    };
    for (bool goes_on = true; goes_on;) {
      goes_on = work_tiles.next(params, fetch);
      if (work_tiles.current_index() > 0)
        store_output(work_tiles.previous(), work_tiles.current_index() - 1);
    }
    wait_bulk_writes();
  }

  // `warp` is the index among the transposing warps, which divide each tile's keys between them.
  FAE_DEVICE void transpose_v(int warp) const {
    constexpr int kKeys = Cfg::kTileKv / Config::kTransposingWarps;
    Transposer<typename Config::RawTile, typename Config::VTile, kKeys> const transposer(warp);
    PipelineState raw_pipeline(shared.raw_pipeline);
    PipelineState v_pipeline(shared.v_pipeline);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      for (int left = uniform(work_tiles.current().kv_tiles.count()); left > 0; --left) {
        auto const& raw = shared.raw[raw_pipeline.wait_full()];
        transposer.run(raw, shared.v[v_pipeline.wait_empty()]);
        fence_async_proxy();
        v_pipeline.publish();
        raw_pipeline.release();
      }
    }
  }

 private:
  template <class AfterTile>
  FAE_DEVICE void load_k_and_descales(WorkInfo const& item, uint32_t& steps,
                                      AfterTile after_tile) const {
    DescaleLoader descales(params, item);
    for (int const tile : item.kv_tiles) {
      PipelineState pipeline = nth_use(shared.k_pipeline, steps++);
      descales.advance_to(tile);
      load(Kv::keys, maps.k, item, tile, shared.k, pipeline);
      descales.write(shared.descales[pipeline.stage()]);
      pipeline.publish();
      after_tile(tile);
    }
  }

  // Of this CTA's `nth` work tile. All consumers share one staging buffer, so a stored chunk is
  // released to the next consumer.
  FAE_DEVICE void store_output(WorkInfo const& item, uint32_t nth) const {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      PipelineState own(shared.out_pipeline[consumer], nth % 2);
      PipelineState next(shared.out_pipeline[(consumer + 1) % Config::kConsumers]);
#pragma unroll 1
      for (int chunk = 0; chunk < Config::kChunks; ++chunk, own.advance()) {
        own.wait_full();
        fence_async_proxy();
        maps.out.store(shared.chunks.out[chunk], item.queries(consumer), chunk * Cfg::kChunkCols);
        wait_bulk_reads();
        next.release();
      }
    }
  }

  // `pipeline` is passed by value, so the caller's state stays at the stage that is being filled.
  template <class Tile, int kStages>
  FAE_DEVICE void load(Kv which, TileMap<Tile> const& map, WorkInfo const& item, int tile,
                       Tile* stages, PipelineState<kStages> pipeline) const {
    if (params.is_cache) {
      stream_cache(item.cached(params, which), map, maps.box_rows, {tile, tile + 1}, stages,
                   pipeline);
    } else {
      fill_stage(map, item.keys(tile), stages, pipeline,
                 {params.schedule, shared.peer_empty, which});
    }
  }
};

}  // namespace fae::sm90
