// The e4m3 kernel's copying warps, except those that deal with slots. kernel.cuh says who does
// what.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Cfg>
struct Fp8Producer {
  using Config = Fp8Config<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  static constexpr bool kPrefetchesQueries = Cfg::kQStages == 1;

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  FAE_DEVICE void load_keys() const {
    // With slots, V's warp waits too long between items to load Q in time.
    bool const has_queries = params.vt_cache.are_used();
    maps.q.prefetch_descriptor();
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    uint32_t steps = 0;
    WorkFetcher draws(params.schedule, shared.draws);
    auto const draw = [&](int count, bool) { return draws.fetch(count); };
    for (WorkProducer items(shared.work_pipeline); items.next(params, draw);) {
      WorkInfo const& item = items.current();
      if (has_queries && kPrefetchesQueries) prefetch_queries(maps.q, item);
      DescaleWalk descales(params, item);
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile) {
        PipelineState pipeline = nth_use(shared.k_pipeline, steps++);
        descales.go_to(tile);
        load(Kv::keys, maps.k, item, tile, shared.k, pipeline);
        descales.write(shared.descales[pipeline.stage()]);
        pipeline.publish();
        if (has_queries && tile == item.kv_tiles.end - 1) load_queries(maps.q, items, shared);
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void load_values_and_queries() const {
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    PipelineState pipeline(shared.raw_pipeline);
    for (WorkConsumer items(shared.work_pipeline); items.next(); items.release_current()) {
      WorkInfo const& item = items.current();
      if (kPrefetchesQueries) prefetch_queries(maps.q, item);
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin;
           --tile, pipeline.advance()) {
        load(Kv::values, maps.v, item, tile, shared.raw, pipeline);
        // Q may have to wait for the item before. One tile of V is transposed meanwhile.
        if (tile == item.kv_tiles.end - 1) load_queries(maps.q, items, shared);
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void store_outputs() const {
    maps.out.prefetch_descriptor();
    for (WorkConsumer items(shared.work_pipeline); items.next(); items.release_current()) {
#pragma unroll 1
      for (int group = 0; group < Config::kConsumers; ++group) {
        PipelineState own(shared.out_pipeline[group], items.current_index() % 2);
        PipelineState next(shared.out_pipeline[(group + 1) % Config::kConsumers]);
#pragma unroll 1
        for (int strip = 0; strip < Config::kStrips; ++strip, own.advance()) {
          own.wait_full();
          fence_async_proxy();
          maps.out.store(shared.strips.out[strip], items.current().queries(group),
                         strip * Cfg::kChunkCols);
          wait_bulk_reads();
          next.release();
        }
      }
    }
    wait_bulk_writes();
  }

  // `warp` counts the transposing warps, which divide each tile's keys.
  FAE_DEVICE void transpose_values(int warp) const {
    constexpr int kKeys = Cfg::kTileKv / Config::kTransposingWarps;
    Transposer<typename Config::RawTile, typename Config::VTile, kKeys> const transposer(warp);
    PipelineState raw_pipeline(shared.raw_pipeline);
    PipelineState v_pipeline(shared.v_pipeline);
    for (WorkConsumer items(shared.work_pipeline); items.next(); items.release_current()) {
      for (int left = uniform(items.current().kv_tiles.size()); left > 0; --left) {
        auto const& raw = shared.raw[raw_pipeline.wait_full()];
        transposer.run(raw, shared.v[v_pipeline.wait_empty()]);
        fence_async_proxy();
        v_pipeline.publish();
        raw_pipeline.release();
      }
    }
  }

 private:
  // Leaves the cursor at the stage that is being filled.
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
