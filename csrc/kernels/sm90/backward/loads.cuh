// How both backward kernels load a step's Q and statistics.
#pragma once

#include "kernels/sm90/backward/work_tile.cuh"

namespace fae::sm90 {

// For one whole warp. The kernels differ in where dO goes, so that is left to them.
template <class Cfg, class Config>
class QueryLoader {
 public:
  FAE_DEVICE QueryLoader(BackwardParams const& params, typename Config::Maps const& maps,
                         typename Config::SharedStorage& shared)
      : params_(params), maps_(maps), shared_(shared), pipeline_(shared.q_pipeline) {
    maps.q.prefetch_descriptor();
    maps.dout.prefetch_descriptor();
  }

  // Waits for a stage, and starts to load Q. Returns the step's rows.
  FAE_DEVICE TileRows start(BackwardWorkTile<Cfg> const& item, BackwardLoop const& step) {
    TileRows const rows = item.queries(step);
    if (item.dq_writers.stores(step.q_tile())) {  // no other key tile has brought them into L2
      maps_.q.prefetch(rows);
      maps_.dout.prefetch(rows);
    }
    stats_ = fetch_stats<Cfg::kTileQ>(params_, item.work.sequence, rows.head, rows.first_row);
    int const stage = pipeline_.wait_empty();
    maps_.q.load(shared_.q[stage], pipeline_.full(), rows);
    return rows;
  }

  // At that stage, until `finish`.
  FAE_DEVICE PipelineState<Cfg::kQStages> const& pipeline() const { return pipeline_; }

  // Waits for the statistics.
  FAE_DEVICE void finish() {
    shared_.stats[pipeline_.stage()].store(stats_);
    pipeline_.publish();
  }

 private:
  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  PipelineState<Cfg::kQStages> pipeline_;
  FetchedStats<Cfg::kTileQ> stats_;
};

}  // namespace fae::sm90
