// The loads of a main-loop step that both sm90 backward kernels do alike: the Q tile, by TMA, and
// its rows' lse and delta, through the registers of the producer warp.
#pragma once

#include "kernels/sm90/backward/work_tile.cuh"

namespace fae::sm90 {

// A whole producer warp uses this. The kernels differ in which pipeline carries dO, so the caller
// loads that tile.
template <class Cfg, class Config>
class QueryLoader {
 public:
  FAE_DEVICE QueryLoader(BackwardParams const& params, typename Config::Maps const& maps,
                         typename Config::SharedStorage& shared)
      : params_(params), maps_(maps), shared_(shared), pipeline_(shared.q_pipeline) {
    maps.q.prefetch_descriptor();
    maps.dout.prefetch_descriptor();
  }

  // Starts to fetch the statistics, waits for a free stage, and starts to load Q into it. Returns
  // the step's rows.
  FAE_DEVICE TileRows start(BackwardWorkTile<Cfg> const& item,
                            typename BackwardWorkTile<Cfg>::Loop const& step) {
    TileRows const rows = item.queries(step);
    // If this is the first key tile to visit these queries, no other has brought them into L2.
    if (item.dq_writers.stores(step.q_tile())) {
      maps_.q.prefetch(rows);
      maps_.dout.prefetch(rows);
    }
    stats_ = fetch_stats<Cfg::kTileQ>(params_, item.work.sequence, rows.head, rows.first_row);
    int const stage = pipeline_.wait_empty();
    maps_.q.load(shared_.q[stage], pipeline_.full(), rows);
    return rows;
  }

  // Between `start` and `finish`, this points at the stage that is being filled.
  FAE_DEVICE PipelineState<Cfg::kQStages> const& pipeline() const { return pipeline_; }

  // Waits for the statistics, stores them in the stage, and publishes the stage.
  FAE_DEVICE void finish() {
    shared_.stats[pipeline_.stage()].store(stats_);
    pipeline_.publish();
  }

  // Call this last, because it waits for a load.
  FAE_DEVICE void prefetch_mask_of(BackwardWorkTile<Cfg> const& item,
                                   typename BackwardWorkTile<Cfg>::Loop const& at) const {
    if constexpr (Cfg::kListsTiles) {
      if (!at.step().is_partial) return;
      prefetch_mask<RowsAre::keys, Cfg::kTileQ, Cfg::kTileKv>(
          params_.block_mask, item.work.sequence.batch, at.head(), at.q_tile() * Cfg::kTileQ,
          item.key(0));
    }
  }

 private:
  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  PipelineState<Cfg::kQStages> pipeline_;
  FetchedStats<Cfg::kTileQ> stats_;
};

}  // namespace fae::sm90
