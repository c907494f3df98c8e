// The K and V warps of the sm90 forward kernels that follow a TileList. The K warp also loads the
// bias, and the V warp prefetches the mask's bits. The other two warps are those of producer.cuh.
#pragma once

#include "kernels/sm90/forward/producer.cuh"
#include "kernels/sm90/forward/steps.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ListedProducer : ForwardProducer<Cfg> {
  using Base = ForwardProducer<Cfg>;
  using Base::maps, Base::params, Base::shared;
  using WorkInfo = ListedWorkTile<Cfg>;
  using Config = ForwardConfig<Cfg>;
  static constexpr int kConsumers = Config::kConsumers;
  using BiasPipeline = PipelineState<Config::kBiasStages>;
  static constexpr int kFetchAheadTiles = Base::kFetchAheadTiles + 1;  // finding a list takes time

  FAE_DEVICE void load_k() const {
    maps.k.prefetch_descriptor();
    PipelineState pipeline(shared.k_pipeline);
    BiasPipeline bias_pipelines[] = {BiasPipeline(shared.bias_pipeline[0]),
                                     BiasPipeline(shared.bias_pipeline[1])};
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      int const fetch_at = min(kFetchAheadTiles, uniform(item.steps) - 1);
      Box bias_rows[kConsumers];
      if constexpr (Cfg::kBiasStages > 0) {
#pragma unroll
        for (int consumer = 0; consumer < kConsumers; ++consumer) {
          bias_rows[consumer] = maps.bias.locate(item.queries(consumer));
        }
      }
      stream(item, maps.k, shared.k, pipeline, [&](TileStep step, int index) {
        arrive_as_warp_if(shared.k_nearly_loaded, index == fetch_at);
        if constexpr (Cfg::kBiasStages > 0) load_bias(step, bias_rows, bias_pipelines);
      });
    }
  }

  FAE_DEVICE void load_v() const {
    maps.v.prefetch_descriptor();
    PipelineState pipeline(shared.v_pipeline);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      if (work_tiles.current_index() == 0) this->first_queries_started().sync();
      TileRows const queries = item.queries(0);
      stream(item, maps.v, shared.v, pipeline, [&](TileStep step, int) {
        if (!step.is_partial) return;
        prefetch_mask<RowsAre::queries, Cfg::kTileQ, Cfg::kTileKv>(params.block_mask, queries.batch,
                                                                   queries.head, queries.first_row,
                                                                   step.tile * Cfg::kTileKv);
      });
    }
  }

 private:
  // Loads a work tile's K or V, and calls `after_tile(step, steps left)` for each tile.
  template <class Tile, int kStages, class AfterTile>
  static FAE_DEVICE void stream(WorkInfo const& item, TileMap<Tile> const& map, Tile* stages,
                                PipelineState<kStages>& pipeline, AfterTile after_tile) {
    TileRows rows = item.keys(0);
    TileCursor cursor = item.cursor.with(ToUniform{});
    for (int index = uniform(item.steps) - 1; index >= 0; --index) {
      TileStep const step = cursor.peek();
      rows.first_row = step.tile * Tile::kRows;
      fill_stage(map, rows, stages, pipeline, KvMulticast{});
      pipeline.advance();
      advance_uniform(cursor);
      after_tile(step, index);
    }
  }

  // Loads the bias of a step for each half of the consumers that computes it.
  FAE_DEVICE void load_bias(TileStep step, Box const (&rows)[kConsumers],
                            BiasPipeline (&pipelines)[2]) const {
    int const first_key = step.tile * Cfg::kTileKv;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!step.is_seen[half]) continue;
      Range const consumers = WorkInfo::consumers_of(half);
      int const stage = pipelines[half].wait_empty();
      Barrier& full = pipelines[half].full();
      fence_async_proxy();  // as in load_queries
      if (is_elected_lane()) {
        full.arrive_and_expect_tx(consumers.size() * Config::BiasTile::kBytes);
#pragma unroll
        for (int consumer = consumers.begin; consumer < consumers.end; ++consumer) {
          maps.bias.load_box(shared.bias[consumer][stage], 0, full, rows[consumer],
                             MulticastMask::cta, CacheHint::EVICT_NORMAL, first_key);
        }
      }
      __syncwarp();
      pipelines[half].advance();
    }
  }
};

}  // namespace fae::sm90
