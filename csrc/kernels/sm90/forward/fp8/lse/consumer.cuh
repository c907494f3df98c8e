// A consumer warpgroup of the lse kernel. It keeps its 64 query rows in registers, and for each KV
// tile runs QK and adds up the exponentials.
#pragma once

#include "kernels/sm90/forward/fp8/lse/config.cuh"
#include "kernels/sm90/forward/fp8/lse/row_sums.cuh"
#include "kernels/sm90/forward/score_layout.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Cfg>
class LseConsumer {
  using Config = LseConfig<Cfg>;
  using Queries = PackedFragment<Cfg::kHeadDim>;
  using Scores = Fragment<Cfg::kTileKv>;

 public:
  // `warp` is the index among the consumer warps.
  FAE_DEVICE LseConsumer(InferenceParams const& params, typename Config::SharedStorage& shared,
                         int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        consumer_(floor_div(warp, kWarpgroupWarps)),
        work_tiles_(shared.work_pipeline),
        k_pipeline_(shared.k_pipeline) {}

  FAE_DEVICE void run() {
    // With the wait at the head of the loop, ptxas would treat the whole loop as divergent.
    if (!work_tiles_.next()) return;
    do {
      store(mainloop());
      work_tiles_.release_current();
    } while (work_tiles_.next());
  }

 private:
  static FAE_DEVICE Range in_all_lanes(Range range) {
    return {uniform(range.begin), uniform(range.end)};
  }

  FAE_DEVICE RowSums mainloop() {
    auto const& item = work_tiles_.current();
    Range const keys = in_all_lanes(item.visible_keys[consumer_]);
    Range const visible = {floor_div(keys.begin, Cfg::kTileKv), ceil_div(keys.end, Cfg::kTileKv)};
    Range const full = in_all_lanes(item.full_tiles[consumer_]);
    Queries q = read_q();
    RowSums sums;
    for (int const tile : item.kv_tiles.with([](int bound) { return uniform(bound); })) {
      if (!visible.contains(tile)) {
        skip_step();
        continue;
      }
      Scores scores;
      float const descale = compute_qk(q, scores);
      float const c = modify_scores(scores, descale, tile, !full.contains(tile));
      sums.add(scores, c, tile == visible.end - 1);
    }
    return sums;
  }

  FAE_DEVICE Queries read_q() const {
    PipelineState pipeline = nth_use(shared_.q_pipeline[consumer_], work_tiles_.current_index());
    auto& tile = shared_.q[consumer_][pipeline.wait_full()];
    Queries const q = widened(tile.read(warp_ % kWarpgroupWarps * 16, fresh_lane_index()));
    pipeline.release();
    return q;
  }

  // Returns the descale of the scores.
  FAE_DEVICE float compute_qk(Queries& q, Scores& scores) {
    int const stage = k_pipeline_.wait_full();
    float const descale = shared_.descales[stage][consumer_].scores;
    wgmma_issue<DType::fp16>(Accumulate::no, scores, q,
                             shared_.k[stage].template operand<Major::K, Cfg::kTileKv>());
    wgmma_wait<0>(scores);
    k_pipeline_.release();
    return descale;
  }

  // For a tile that only other consumers see. This one must still release its stage.
  FAE_DEVICE void skip_step() {
    k_pipeline_.wait_full();
    k_pipeline_.release();
  }

  // Returns the positive factor that turns the modified scores into exponents of two. Usually all
  // scales are folded into that factor, and the scores stay as they are.
  FAE_DEVICE float modify_scores(Scores& scores, float descale, int tile, bool needs_mask) const {
    ScoreParams const& score = params_.score;
    float prescale = score.prescale * descale;
    float const folded = score.exp_scale_log2 * prescale;
    bool const folds = !score.capped & !score.slopes & __all_sync(kWholeWarp, folded > 0.f);
    if (__builtin_expect(folds & !needs_mask, true)) return folded;

    WarpRows const rows = work_tiles_.current().rows_of(warp_);
    if (score.capped && params_.score_offsets) {
      scores.scale_and_add(descale, {score_offset(rows, 0), score_offset(rows, 1)});
      prescale = score.prescale;
    }
    ScoreLayout<Cfg> const layout(params_, rows, tile, needs_mask);
    layout.score_mod(NoBias{}).apply_prescaled(scores, folds ? 1.f : prescale);
    return folds ? folded : score.exp_scale_log2;
  }

  FAE_DEVICE float score_offset(WarpRows const& rows, int half) const {
    return params_.score_offset(rows.work.sequence, rows.work.head,
                                TileCoord{rows.first_row, 0}.lane_row(half));
  }

  // Stores the lse, or for a split the rows' states.
  FAE_DEVICE void store(RowSums const& sums) const {
    auto const& item = work_tiles_.current();
    ScoreParams const& score = params_.score;
    WarpRows const rows = item.rows_of(warp_);
    RowStates states = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const [max_log2, sum] = sums.state(half);
      // Without a softcap, a row's offset moves all its scores alike, and so can be added last.
      float const offset = score.capped ? 0.f : score.prescale * score_offset(rows, half);
      if (sum != 0.f && !item.is_empty_split)
        states.states[half] = {max_log2 / score.exp_scale_log2 + offset, sum};
    }
    SplitRows(params_, rows.work, rows.first_row, uniform(item.partial)).store_states(states);
  }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const consumer_;
  WorkConsumer<typename Config::WorkInfo> work_tiles_;
  PipelineState<Cfg::kKStages> k_pipeline_;
};

}  // namespace fae::sm90
