// How q, k and v reach shared memory, in both the 16-bit and the e4m3 forward kernel.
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
    box_rows = cache_box_rows(params.k, params.k_pages, KTile::kRows);
    if (cudaError_t const error = q.init(params.q, params.q)) return error;
    if (cudaError_t const error = init_for_boxes(k, params.k, box_rows)) return error;
    return init_for_boxes(v, params.v, box_rows);
  }

  // Then K and V come by cp.async, and have no maps.
  FAE_DEVICE bool go_by_rows() const { return box_rows == 0; }
};

// Starts to load a tile of keys or values by TMA, once the ring's stage is empty.
template <class Tile, int kStages>
FAE_DEVICE void fill_stage(TileMap<Tile> const& map, TileRows rows, Tile* stages,
                           PipelineState<kStages> const& pipeline, KvMulticast pair) {
  Tile& tile = stages[pipeline.wait_empty()];
  if (is_elected_lane()) pipeline.full().arrive_and_expect_tx(Tile::kBytes);
  pair.fill(pipeline, [&](MulticastMask receivers) {
    // Here, so that the other block of a pair is spared it, which gains 1% (H200).
    Box const box = map.locate(rows);
    if (is_elected_lane()) map.load_box(tile, 0, pipeline.full(), box, receivers);
  });
}

// Those of the current item, for each math group once its buffer is empty.
template <class Tile, class Items, class SharedStorage>
FAE_DEVICE void load_queries(TileMap<Tile> const& map, Items const& items, SharedStorage& shared) {
#pragma unroll 1
  for (int group = 0; group < items.current().kConsumers; ++group) {
    PipelineState const pipeline = nth_use(shared.q_pipeline[group], items.current_index());
    Box const box = map.locate(items.current().queries(group));
    Tile& tile = shared.q[group][pipeline.wait_empty()];
    // A warp that takes Q into registers releases it while its ldmatrix may still be queued, and a
    // load can overtake that when K and V are pouring in.
    fence_async_proxy();
    if (is_elected_lane()) {
      pipeline.full().arrive_and_expect_tx(Tile::kBytes);
      map.load_box(tile, 0, pipeline.full(), box, MulticastMask::cta, CacheHint::EVICT_FIRST);
    }
  }
}

// Into L2, for buffers that come free less than a step before they are needed.
template <class Tile, class WorkInfo>
FAE_DEVICE void prefetch_queries(TileMap<Tile> const& map, WorkInfo const& item) {
#pragma unroll 1
  for (int group = 0; group < WorkInfo::kConsumers; ++group) map.prefetch(item.queries(group));
}

}  // namespace fae::sm90
