// The producer warps of the Hopper dbias kernel. One warp alone would be slower than the consumers,
// so each follows the steps by itself and loads a part of their inputs.
#pragma once

#include <climits>

#include "kernels/sm90/dbias/config.cuh"

namespace fae::sm90 {

// Remembers which queries the stages of Q and dO hold, and replaces the oldest. Lane n speaks for
// stage n.
template <int kStages>
class ResidentQueries {
 public:
  struct Place {
    int stage;
    bool needs_load;
    int last_reader;  // the last step that read the stage, or a negative number
  };

  // Called by a whole warp, for the CTA's nth step.
  FAE_DEVICE Place find(TileIndex wanted, int nth) {
    uint32_t const holders =
        __ballot_sync(kWholeWarp, (held_.q_tile == wanted.q_tile) & (held_.head == wanted.head) &
                                      (held_.batch == wanted.batch));
    int const stage = holders ? 31 - count_leading_zeros(holders) : loads_++ % kStages;
    bool const is_own = lane_index() == stage;
    int const last_reader = __reduce_max_sync(kWholeWarp, is_own ? last_reader_ : kNever);
    held_ = is_own ? wanted : held_;
    last_reader_ = is_own ? nth : last_reader_;
    return {stage, holders == 0, last_reader};
  }

 private:
  static constexpr int kNever = -(1 << 30);

  TileIndex held_ = {.batch = -1};
  int last_reader_ = kNever;
  unsigned loads_ = 0;
};

template <class Cfg>
class DbiasProducer {
  using Config = DbiasConfig<Cfg>;
  using Step = dbias::Step;
  using State = PipelineState<Cfg::kStages>;

 public:
  static constexpr int kStatsWarps = 2;

  FAE_DEVICE DbiasProducer(BackwardParams const& params, typename Config::Maps const& maps,
                           typename Config::SharedStorage& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  // Also tells the consumers of each step.
  FAE_DEVICE void load_queries() {
    ResidentQueries<Cfg::kQStages> resident;
    for_each_step([&](Step const& step, int next_tile) {
      auto const place = resident.find(step.scores, nth_);
      wait_for_release(max(nth_ - Cfg::kStages, place.needs_load ? place.last_reader : INT_MIN));
      State state = own_state();
      if (place.needs_load) load_q_and_dout(step.scores, place.stage, state.full());
      if (is_elected_lane()) shared_.steps[state.stage()] = {step, next_tile, place.stage};
      state.publish();
    });
  }

  FAE_DEVICE void load_keys_and_bias() {
    bool starts_tile = true;
    for_each_step([&](Step const& step, int next_tile) {
      TileIndex const at = step.scores;
      if (starts_tile) maps_.bias.prefetch_box(bias_box(at), at.kv_tile * Cfg::kTileKv);
      TileRows const keys = {at.batch, dbias::sequence_of(params_, at.batch).k,
                             params_.dbias.schedule.group.quotient(at.head),
                             at.kv_tile * Cfg::kTileKv};
      State const state = own_state();
      int const stage = state.wait_empty();
      maps_.k.load(shared_.k[stage], state.full(), keys);
      maps_.v.load(shared_.v[stage], state.full(), keys);
      if (starts_tile) load_bias(at);
      starts_tile = next_tile != step.tile;
    });
  }

  // The warps take turns, since a load from global memory takes about as long as a step.
  FAE_DEVICE void load_stats(int turn) {
    static_assert(kStatsWarps <= Cfg::kStages, "or a warp could mistake a barrier's phase");
    for_each_step([&](Step const& step, int) {
      if (unsigned(nth_) % kStatsWarps != turn) return;
      TileIndex const at = step.scores;
      int const first_row = at.q_tile * Cfg::kTileQ;
      auto const stats = fetch_stats<Cfg::kTileQ>(params_, dbias::sequence_of(params_, at.batch),
                                                  at.head, first_row);
      if (step.needs_mask) {
        prefetch_mask<RowsAre::queries, Cfg::kTileQ, Cfg::kTileKv>(
            params_.block_mask, at.batch, at.head, first_row, at.kv_tile * Cfg::kTileKv);
      }
      State state = own_state();
      shared_.stats[state.wait_empty()].store(stats);
      state.publish();
    });
  }

 private:
  // Calls `load(step, next_tile)`, with `next_tile` as in DbiasStep.
  template <class Load>
  FAE_DEVICE void for_each_step(Load load) {
    for_each_work_tile(params_.dbias.schedule, [&](Range tiles, int split) {
      typename Config::Steps steps(params_, tiles, split);
      Step step = {.tile = Step::kEnd};
#pragma unroll 1
      do {
        Step const next = steps.next();
        if (step.exists()) {
          load(step, next.tile);
          ++nth_;
        }
        step = next;
      } while (step.exists());
    });
  }

  FAE_DEVICE State own_state() const { return nth_use(shared_.pipeline, nth_); }

  // For one of the kStages steps before this one. The consumers release the steps in order.
  FAE_DEVICE void wait_for_release(int nth) const {
    nth_use(shared_.pipeline, nth + Cfg::kStages).wait_empty();
  }

  FAE_DEVICE void load_q_and_dout(TileIndex at, int stage, Barrier& full) const {
    TileRows const rows = {at.batch, dbias::sequence_of(params_, at.batch).q, at.head,
                           at.q_tile * Cfg::kTileQ};
    Box const q = maps_.q.locate(rows), dout = maps_.dout.locate(rows);
    if (is_elected_lane()) {
      full.expect_transaction(Config::QTile::kBytes + Config::DoutTile::kBytes);
      maps_.q.load_box(shared_.q[stage], 0, full, q, MulticastMask::cta);
      maps_.dout.load_box(shared_.dout[stage], 0, full, dout, MulticastMask::cta);
    }
  }

  // A tile of the bias serves all batch entries, so it is loaded whatever seqused says.
  FAE_DEVICE TileRows bias_rows(TileIndex at) const {
    return {at.batch, {0, params_.layout.q.rows}, at.head, at.q_tile * Cfg::kTileQ};
  }
  FAE_DEVICE Box bias_box(TileIndex at) const { return maps_.bias.locate(bias_rows(at)); }

  FAE_DEVICE void load_bias(TileIndex at) const {
    wait_for_release(nth_ - 1);
    maps_.bias.load(shared_.bias, shared_.bias_full, bias_rows(at), CacheHint::EVICT_FIRST,
                    at.kv_tile * Cfg::kTileKv);
  }

  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  int nth_ = 0;  // the step's index among all those of the CTA
};

}  // namespace fae::sm90
