// A consumer warpgroup of the Hopper dbias kernel, which sums 64 rows of each tile of dbias.
#pragma once

#include "common/attention/dbias_store.cuh"
#include "kernels/sm90/dbias/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class DbiasConsumer {
  using Config = DbiasConfig<Cfg>;
  static constexpr int kCols = Cfg::kTileKv;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;
  using Scores = Fragment<kCols>;

 public:
  // `warp` is the index among the consumer warps.
  FAE_DEVICE DbiasConsumer(BackwardParams const& params, typename Config::SharedStorage& shared,
                           int warp)
      : params_(params), shared_(shared), first_row_(16 * warp) {}

  FAE_DEVICE void run() {
    for_each_work_tile(params_.dbias.schedule, [&](Range tiles, int split) {
      int next_tile = typename Config::Steps(params_, tiles, split).next().tile;
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        Scores sums;
        sums.clear();
        bias_phase_ ^= next_tile == tile;
#pragma unroll 1
        while (next_tile == tile) next_tile = step(sums);
        TileIndex const at = params_.dbias.schedule.tile(tile);
        dbias::TargetMatrix<Cfg::kDType>(params_.dbias, at, split).store(sums, coord_of(at));
      }
    });
  }

 private:
  // Returns DbiasStep::next_tile.
  FAE_DEVICE int step(Scores& sums) {
    int const stage = pipeline_.wait_full();
    DbiasStep const& told = shared_.steps[stage];
    int const q_stage = uniform_by_reduction(told.q_stage);
    Scores scores, dprobs;
    issue(scores, shared_.q[q_stage], shared_.k[stage]);
    if constexpr (!kGeneral) issue(dprobs, shared_.dout[q_stage], shared_.v[stage]);

    int const next_tile = uniform_by_reduction(told.next_tile);
    dbias::Step step = told.step;
    step.needs_mask = __any_sync(kWholeWarp, step.needs_mask);
    dbias::ScoreLayout<kCols> const layout = layout_of(step);
    dbias::LaneStats stats(shared_.stats[stage], first_row_);
    stats.has_large_lse = __any_sync(kWholeWarp, stats.has_large_lse);
    spin_until([&] { return shared_.bias_full.try_wait(bias_phase_); });

    wgmma_wait<kGeneral ? 0 : 1>(scores);
    PackedBias<Cfg::kDType, kCols> const bias = {shared_.bias.read(first_row_)};
    dbias::to_exponents<Cfg::kPath>(scores, params_.score, layout, bias, stats);
    // The general path has registers for dP only once it is done with the bias.
    if constexpr (kGeneral) issue(dprobs, shared_.dout[q_stage], shared_.v[stage]);
    wgmma_wait<0>(dprobs);
    pipeline_.release();

    if constexpr (kGeneral) {
      dbias::apply_dropout(dprobs, params_.dropout, step.scores, coord_of(step.scores));
      dbias::add_term<true>(sums, scores, dprobs, stats.delta, params_.dropout.keep_scale);
    } else if (step.needs_mask) {
      dbias::add_term<true>(sums, scores, dprobs, stats.delta, 1.f);
    } else {
      dbias::add_term<false>(sums, scores, dprobs, stats.delta, 1.f);
    }
    return next_tile;
  }

  // S = Q K', or dP = dO V'.
  template <class QueryTile, class KeyTile>
  FAE_DEVICE void issue(Scores& result, QueryTile const& queries, KeyTile const& keys) const {
    wgmma_issue<Cfg::kDType>(
        Accumulate::no, result,
        queries.template operand<Major::K, kWarpgroupRows>(first_row_ & -kWarpgroupRows),
        keys.template operand<Major::K, kCols>());
  }

  FAE_DEVICE dbias::ScoreLayout<kCols> layout_of(dbias::Step const& step) const {
    if (!kGeneral && !step.needs_mask) return {};
    return {params_, dbias::sequence_of(params_, step.scores.batch), step, coord_of(step.scores)};
  }

  // The warp's first query and key.
  FAE_DEVICE TileCoord coord_of(TileIndex tile) const {
    return {tile.q_tile * Cfg::kTileQ + first_row_, tile.kv_tile * kCols};
  }

  BackwardParams const& params_;
  typename Config::SharedStorage& shared_;
  int const first_row_;  // of the warp, in a tile
  PipelineState<Cfg::kStages> pipeline_{shared_.pipeline};
  uint32_t bias_phase_ = 1;
};

}  // namespace fae::sm90
