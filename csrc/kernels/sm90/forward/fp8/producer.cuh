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

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // The K warp, which also fetches the work tiles and loads the descales.
  FAE_DEVICE void load_k() const {
    // With the transposed-V cache, the V warp waits too long between work tiles to load Q in time.
    bool const loads_q = params.vt_cache.are_used();
    maps.q.prefetch_descriptor();
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    uint32_t steps = 0;
    WorkFetcher fetcher(params.schedule, shared.cluster_fetch);
    auto const fetch = [&](int count, bool) { return fetcher.fetch(count); };
    for (WorkProducer work_tiles(shared.work_pipeline); work_tiles.next(params, fetch);) {
      WorkInfo const& item = work_tiles.current();
      if (loads_q && kPrefetchesQ) prefetch_queries(maps.q, item);
      DescaleLoader descales(params, item);
      for (int const tile : item.kv_tiles) {
        PipelineState pipeline = nth_use(shared.k_pipeline, steps++);
        descales.advance_to(tile);
        load(Kv::keys, maps.k, item, tile, shared.k, pipeline);
        descales.write(shared.descales[pipeline.stage()]);
        pipeline.publish();
        if (loads_q && tile == item.kv_tiles.first()) load_queries(maps.q, work_tiles, shared);
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void load_v_and_q() const {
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

  // The epilogue warp. All consumers share one staging buffer, so a stored chunk is released to the
  // next consumer.
  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
#pragma unroll 1
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        PipelineState own(shared.out_pipeline[consumer], work_tiles.current_index() % 2);
        PipelineState next(shared.out_pipeline[(consumer + 1) % Config::kConsumers]);
#pragma unroll 1
        for (int chunk = 0; chunk < Config::kChunks; ++chunk, own.advance()) {
          own.wait_full();
          fence_async_proxy();
          maps.out.store(shared.chunks.out[chunk], work_tiles.current().queries(consumer),
                         chunk * Cfg::kChunkCols);
          wait_bulk_reads();
          next.release();
        }
      }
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
