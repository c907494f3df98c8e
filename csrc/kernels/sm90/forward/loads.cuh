// The TMA loads of Q, K and V, which the 16-bit and the FP8 forward kernel share.
#pragma once

#include "common/params/inference.h"
#include "common/pipeline/paged_kv.cuh"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

template <class QTile, class KTile, class VTile>
struct InputMaps {
  TileMap<QTile> q;
  TileMap<KTile> k;
  TileMap<VTile> v;
  int box_rows;  // of k and v

  cudaError_t init(ForwardParams const& params) {
    box_rows = KTile::kRows;
    if (cudaError_t const error = q.init(params.q, params.q)) return error;
    if (cudaError_t const error = k.init(params.k, params.q)) return error;
    return v.init(params.v, params.q);
  }

  cudaError_t init_for_cache(InferenceParams const& params) {
    if (cudaError_t const error = q.init(params.q, params.q)) return error;
    if (params.fp8_inputs == Fp8Inputs::kv) return cudaSuccess;  // widen_kv.cuh needs no maps
    box_rows = cache_box_rows(params.k, params.k_pages, bool(params.first_slot), KTile::kRows);
    if (cudaError_t const error =
            init_for_boxes(k, params.k, box_rows, params.schedule.reads_kv_once))
      return error;
    return init_for_boxes(v, params.v, box_rows, params.schedule.reads_kv_once);
  }

  // Whether the cache's pages do not suit TMA. K and V are then copied row by row with cp.async,
  // and have no tensor maps.
  FAE_DEVICE bool go_by_rows() const { return box_rows == 0; }
};

// Waits until the pipeline's stage is empty, and starts the TMA load of a K or V tile into it.
template <class Tile, int kStages>
FAE_DEVICE void fill_stage(TileMap<Tile> const& map, TileRows rows, Tile* stages,
                           PipelineState<kStages> const& pipeline, KvMulticast pair) {
  Tile& tile = stages[pipeline.wait_empty()];
  if (is_elected_lane()) pipeline.full().arrive_and_expect_tx(Tile::kBytes);
  pair.fill(pipeline, [&](MulticastMask receivers) {
    // The box is located inside this lambda, so that the CTA which only receives the multicast
    // skips the work (+1% on H200).
    Box const box = map.locate(rows);
    if (is_elected_lane()) map.load_box(tile, 0, pipeline.full(), box, receivers);
  });
}

// Loads the current work tile's Q for each consumer, once that consumer's stage is empty. A stage
// counts kWriters arrivals.
template <int kWriters = 1, class Tile, class WorkTiles, class SharedStorage>
FAE_DEVICE void load_queries(TileMap<Tile> const& map, WorkTiles const& work_tiles,
                             SharedStorage& shared) {
#pragma unroll 1
  for (int consumer = 0; consumer < work_tiles.current().kConsumers; ++consumer) {
    PipelineState const pipeline = nth_use(shared.q_pipeline[consumer], work_tiles.current_index());
    Box const box = map.locate(work_tiles.current().queries(consumer));
    Tile& tile = shared.q[consumer][pipeline.wait_empty()];
    // A consumer that takes Q into registers releases the stage while its ldmatrix may still be
    // queued. Under heavy K and V traffic, the next TMA load could overtake that read.
    fence_async_proxy();
    if (is_elected_lane()) {
      if constexpr (kWriters > 1) arrive_many<kWriters - 1>(pipeline.full());
      pipeline.full().arrive_and_expect_tx(Tile::kBytes);
      map.load_box(tile, 0, pipeline.full(), box, MulticastMask::cta, CacheHint::EVICT_FIRST);
    }
  }
}

// Prefetches Q into L2, for a Q buffer that is released less than a step before it is needed again.
template <class Tile, class WorkInfo>
FAE_DEVICE void prefetch_queries(TileMap<Tile> const& map, WorkInfo const& item) {
#pragma unroll 1
  for (int consumer = 0; consumer < WorkInfo::kConsumers; ++consumer)
    map.prefetch(item.queries(consumer));
}

}  // namespace fae::sm90
