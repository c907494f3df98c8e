// The two producer warps of the sm100 forward kernel, which load Q, K and V with TMA.
#pragma once

#include "kernels/sm100/forward/config.cuh"

namespace fae::sm100 {

template <class Cfg>
struct ForwardProducer {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;

  ForwardParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // Stages of K and V become empty alternately, so one warp serves both. This warp runs furthest
  // ahead, and so it also fetches the work tiles.
  FAE_DEVICE void load_kv() const {
    maps.k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    hw::PipelineState<Cfg::kKStages> k_pipeline(shared.k_pipeline);
    hw::PipelineState<Cfg::kVStages> v_pipeline(shared.v_pipeline);
    for (WorkProducer work_tiles(shared.work_pipeline); work_tiles.next(params);) {
      WorkInfo const& item = work_tiles.current();
      for (int const kv_tile : item.kv_tiles) {
        maps.k.load(shared.k[k_pipeline.wait_empty()], k_pipeline.full(), item.keys(kv_tile));
        k_pipeline.advance();
        maps.v.load(shared.v[v_pipeline.wait_empty()], v_pipeline.full(), item.keys(kv_tile));
        v_pipeline.advance();
      }
    }
  }

  FAE_DEVICE void load_q() const {
    maps.q.prefetch_descriptor();
    uint32_t phase = 0;
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current(), phase ^= 1) {
      WorkInfo const& item = work_tiles.current();
      // A Q buffer becomes empty only one step before it is needed, so Q is prefetched into L2.
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        maps.q.prefetch(item.queries(item.first_row(tile)));
      }
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        hw::PipelineState<1> const pipeline(shared.q_pipeline[tile], phase);
        pipeline.wait_empty();
        maps.q.load(shared.q[tile], pipeline.full(), item.queries(item.first_row(tile)),
                    CacheHint::EVICT_FIRST);
      }
    }
  }
};

}  // namespace fae::sm100
