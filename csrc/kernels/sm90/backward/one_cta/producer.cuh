// Two warps of the one-CTA backward kernel's producer warpgroup: the load warp, which fetches work
// and issues the TMA loads, and the semaphore warp, which releases the dQ semaphores.
#pragma once

#include "kernels/sm90/backward/loads.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class BackwardProducer {
  using Config = BackwardConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using WorkInfo = typename Config::WorkInfo;

 public:
  FAE_DEVICE BackwardProducer(BackwardParams const& params, typename Config::Maps const& maps,
                              typename Config::SharedStorage& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  // The load warp runs furthest ahead, so it is the one that fetches the work tiles.
  FAE_DEVICE void run() {
    maps_.k.prefetch_descriptor();
    maps_.v.prefetch_descriptor();
    for (ListedWorkProducer work_tiles(shared_.work_pipeline); work_tiles.next(params_);) {
      WorkInfo const item = work_tiles.current();  // in registers: this warp has no time to spare
      Loop loop = item.loop;
      if (loop.done()) continue;
      // Prefetch K and V into L2. Their buffers come free only just before they are needed, and
      // later than the first step's stage of Q, which is why that is loaded first.
      maps_.k.prefetch(item.keys());
      maps_.v.prefetch(item.keys());
      for (bool is_first = true; !loop.done(); loop.advance(), is_first = false) {
        load_queries(item, loop);
        if (is_first) load_keys(item.keys());
        queries_.prefetch_mask_of(item, loop);
      }
    }
  }

 private:
  FAE_DEVICE void load_queries(WorkInfo const& item, Loop const& step) {
    TileRows const rows = queries_.start(item, step);
    auto const& pipeline = queries_.pipeline();
    maps_.dout.load(shared_.dout[pipeline.stage()], pipeline.full(), rows);
    if constexpr (Cfg::kBiasStages > 0) {
      maps_.bias.load(shared_.bias[pipeline.stage()], pipeline.full(), rows,
                      CacheHint::EVICT_NORMAL, item.key(0));
    }
    queries_.finish();
  }

  FAE_DEVICE void load_keys(TileRows rows) {
    v_pipeline_.wait_empty();
    maps_.v.load(shared_.v, v_pipeline_.full(), rows, CacheHint::EVICT_FIRST);
    v_pipeline_.advance();
    int const stage = k_pipeline_.wait_empty();
    maps_.k.load(shared_.k[stage], k_pipeline_.full(), rows, CacheHint::EVICT_FIRST);
    k_pipeline_.advance();
  }

  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  QueryLoader<Cfg, Config> queries_{params_, maps_, shared_};
  PipelineState<Cfg::kKStages> k_pipeline_{shared_.k_pipeline};
  PipelineState<1> v_pipeline_{shared_.v_pipeline};
};

// Releases a step's dQ semaphore once the writes of both epilogue warps are complete. This has a
// warp of its own, because a release takes over half a step: in the epilogue warps, that cost 10%
// at causal N=4096 (H200). The warp must wait for nothing else, or one CTA's delay would pass to
// the CTA that waits for the semaphore.
template <class Cfg>
FAE_DEVICE void release_semaphores(BackwardParams const& params,
                                   typename BackwardConfig<Cfg>::SharedStorage& shared) {
  PipelineState dq_written(shared.dq_written_pipeline);
  for_each_step(params, shared.work_pipeline,
                [&](auto const& item, auto const& step, int* semaphores) {
                  if (!item.dq_writers.is_awaited(params.dq_policy(), step.q_tile())) return;
                  dq_written.wait_full();
                  if (is_elected_lane()) semaphore_release(semaphores);
                  dq_written.release();
                });
}

}  // namespace fae::sm90
