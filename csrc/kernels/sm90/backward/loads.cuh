// How both backward kernels load a step's Q and statistics.
#pragma once

#include "kernels/sm90/backward/work_tile.cuh"

namespace fae::sm90 {

// For one whole warp. The kernels differ in where dO goes, so that is left to them.
template <class Row, class Block>
class QueryLoader {
 public:
  FAE_DEVICE QueryLoader(BackwardParams const& params, typename Block::Maps const& maps,
                         typename Block::Shared& shared)
      : params_(params), maps_(maps), shared_(shared), ring_(shared.q_ring) {
    maps.q.prefetch_descriptor();
    maps.dout.prefetch_descriptor();
  }

  // Waits for a stage, and starts to load Q. Returns the step's rows.
  FAE_DEVICE TileRows start(BackwardItem<Row> const& item, BackwardWalk const& step) {
    TileRows const rows = item.queries(step);
    if (item.dq_ends.stores(step.q_tile())) {  // no other key tile has brought them into L2
      maps_.q.prefetch(rows);
      maps_.dout.prefetch(rows);
    }
    stats_ = fetch_stats<Row::kTileQ>(params_, item.work.sequence, rows.head, rows.first_row);
    int const stage = ring_.wait_empty();
    maps_.q.load(shared_.q[stage], ring_.full(), rows);
    return rows;
  }

  // At that stage, until `finish`.
  FAE_DEVICE Cursor<Row::kQStages> const& ring() const { return ring_; }

  // Waits for the statistics.
  FAE_DEVICE void finish() {
    shared_.stats[ring_.stage()].store(stats_);
    ring_.publish();
  }

 private:
  BackwardParams const& params_;
  typename Block::Maps const& maps_;
  typename Block::Shared& shared_;
  Cursor<Row::kQStages> ring_;
  FetchedStats<Row::kTileQ> stats_;
};

}  // namespace fae::sm90
