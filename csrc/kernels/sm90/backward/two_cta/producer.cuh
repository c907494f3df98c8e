// The producer warpgroup of the two-CTA backward kernel. Each of its four warps runs one method.
#pragma once

#include "kernels/sm90/backward/loads.cuh"
#include "kernels/sm90/backward/two_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
struct TwoCtaProducer {
  using Config = TwoCtaConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using WorkInfo = typename Config::WorkInfo;

  BackwardParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // The query warp runs furthest ahead, so it is the one that fetches the work tiles.
  FAE_DEVICE void load_queries() const {
    QueryLoader<Cfg, Config> queries(params, maps, shared);
    ListedWorkProducer work_tiles(shared.work_pipeline);
    // The two CTAs get neighbouring numbers from the counter, which stand for the same work tile.
    uint32_t fetches = 0;
    auto const next_index = [&] {
      return floor_div(
          shared.cluster_fetch.fetch(&params.schedule.queue->next_work, 1, fetches++ % 2),
          kKeyHalves);
    };
    PipelineState dout_pipeline(shared.dout_pipeline);
    while (work_tiles.next(params, next_index())) {
      WorkInfo const item = work_tiles.current();
      for (Loop loop = item.loop; !loop.done(); loop.advance()) {
        TileRows const rows = queries.start(item, loop);
        queries.finish();
        dout_pipeline.wait_empty();
        maps.dout.load(shared.dout[dout_pipeline.stage()], dout_pipeline.full(), rows);
        dout_pipeline.advance();
        queries.prefetch_mask_of(item, loop);
      }
    }
  }

  FAE_DEVICE void load_keys() const {
    maps.k.prefetch_descriptor();
    maps.peer_k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    PipelineState k_pipeline(shared.k_pipeline);
    PipelineState v_pipeline(shared.v_pipeline);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      if (item.loop.done()) continue;
      TileRows const rows = item.keys(Config::first_key());
      // Prefetch K and V into L2, since their buffers come free only just before they are needed.
      maps.k.prefetch(rows);
      maps.v.prefetch(rows);
      v_pipeline.wait_empty();
      maps.v.load(shared.v, v_pipeline.full(), rows, CacheHint::EVICT_FIRST);
      v_pipeline.advance();
      k_pipeline.wait_empty();
      maps.k.load(shared.k, k_pipeline.full(), rows, CacheHint::EVICT_FIRST);
      maps.peer_k.load(shared.peer_k, k_pipeline.full(),
                       item.keys(kWarpgroupRows - Config::first_key()), CacheHint::EVICT_FIRST,
                       Config::half() * Config::kDqCols);
      k_pipeline.advance();
    }
  }

  // These two acquire and release each step's dQ semaphore on behalf of the consumers, because
  // either takes a good part of a step. Each CTA has a semaphore of its own, for its half of the
  // columns.
  FAE_DEVICE void acquire_semaphores() const {
    PipelineState pipeline(shared.semaphore_pipeline);
    for_each_step(params, shared.work_pipeline, [&](auto const& item, Loop const& step, int* pair) {
      if (int const count = item.writers_to_await(params, step))
        semaphore_wait(pair + Config::half(), count);
      pipeline.wait_empty();
      pipeline.publish();
    });
  }

  FAE_DEVICE void release_semaphores() const {
    PipelineState pipeline(shared.semaphore_pipeline);
    PipelineState dq_written(shared.dq_written_pipeline);
    for_each_step(params, shared.work_pipeline, [&](auto const& item, Loop const& step, int* pair) {
      bool const is_awaited = item.dq_writers.is_awaited(params.dq_policy(), step.q_tile());
      dq_written.wait_full();
      dq_written.advance();
      if (is_awaited && is_elected_lane()) semaphore_release(pair + Config::half());
      pipeline.release();
    });
  }
};

}  // namespace fae::sm90
