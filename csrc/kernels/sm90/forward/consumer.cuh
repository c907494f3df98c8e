// A consumer warpgroup of the sm90 forward kernel: the main loop for 64 query
// rows. kernel.cuh draws how its steps overlap. mma.cuh issues the MMAs, softmax.cuh turns S
// into P, steps.cuh says which step comes next, and epilogue.cuh stores the results.
//
// Every consumer takes one step for each KV tile of the work tile. The steps are of four kinds:
//
//   first_step      the CTA's very first, which has no PV to issue
//   unmasked_steps  the hot loop over full tiles, which mostly uses speculative softmax
//   masked_step     any other tile that the consumer sees, including the first of a work tile
//   skip_step       a tile that only other consumers see
//
// A step lasts as long as its chain of dependent instructions, in which a branch or a barrier
// counts as dozens. That favours specialised steps. But the instruction cache holds only about
// 2,000 instructions for all roles together. With a copy of the step for each number of visible
// keys, the warps waited for instructions a fifth of the time (H200). So there are few kinds.
#pragma once

#include "common/attention/speculation.h"
#include "kernels/sm90/forward/bias.cuh"
#include "kernels/sm90/forward/epilogue.cuh"
#include "kernels/sm90/forward/softmax.cuh"
#include "kernels/sm90/forward/steps.cuh"

namespace fae::sm90 {

template <class Cfg>
class ForwardConsumer {
  using Config = ForwardConfig<Cfg>;
  using HasProbs = typename ForwardMma<Cfg>::HasProbs;
  using Scores = Fragment<Cfg::kTileKv>;
  using TileBias = BiasOf<Cfg, Cfg::kTileKv, RowsAre::queries>;
  using SoftmaxStep = ForwardSoftmax<Cfg>;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  // `warp` is the index among the consumer warps.
  FAE_DEVICE ForwardConsumer(ParamsOf<Cfg> const& params, typename Config::SharedStorage& shared,
                             int warp, bool kv_needs_fence,
                             typename EpilogueOf<Cfg>::LocalMemory& local)
      : params_(params),
        shared_(shared),
        warp_(warp),
        consumer_(floor_div(warp, kWarpgroupWarps)),
        work_tiles_(shared.work_pipeline),
        epilogue_(params, shared, warp, local),
        mma_(shared, consumer_, kv_needs_fence) {}

  // One loop runs through all of the CTA's work tiles. Each iteration takes a run of unmasked
  // steps, which may be empty, and then one other step.
  FAE_DEVICE void run() {
    if (!start_work_tile()) return;
    first_step();
    while (true) {
      // Softcap is bound by the MUFU, which does both tanh and exp2. With no branch between them,
      // ptxas hides the other instructions under it (+5% on H200). Moving some exponentials to a
      // polynomial gains nothing.
      if (ScoreLayout<Cfg>::only_caps(params_.score)) {
        unmasked_steps</*kOnlyCap=*/true>();
      } else {
        unmasked_steps</*kOnlyCap=*/false>();
      }
      bool const starts_work_tile = steps_.is_last();
      bool const restarts =
          epilogue_.between_steps(steps_.index(), starts_work_tile, mma_, softmax_);
      if (!starts_work_tile) {
        steps_.count_down(consumer_);
      } else if (!start_work_tile()) {
        break;
      }
      bool const sees_second_half = steps_.may_see_second_half();
      Start const start = {restarts, starts_work_tile};
      RowPair const out_factor =
          steps_.sees_tile() ? masked_step(start, sees_second_half) : skip_step(start);
      if (restarts) store_previous(out_factor, starts_work_tile);
    }
    mma_.issue_last_pv();
    RowPair const out_factor = finalize_previous(/*ends_work_tile=*/true);
    mma_.wait_pv();
    store_previous(out_factor, /*ends_work_tile=*/true);
  }

 private:
  // What a step starts. Every work tile starts a softmax, and in a prefill kernel so does every
  // segment.
  struct Start {
    bool softmax;
    bool work_tile;
  };

  // The steps. Each leaves P in `mma_`, for the next step to multiply by V. So a step that starts a
  // softmax issues the last PV of the previous one. It finalises that softmax, and returns the
  // factors that normalise its O.

  FAE_DEVICE void first_step() {
    Scores scores;
    mma_.issue_first_qk(scores);
    steps_.look_ahead();
    ScoreLayout<Cfg> const layout = prepare_layout(steps_.masks_first_step());
    mma_.wait_first_qk(scores);
    release_k();
    // A staged bias is loaded only for the consumers that see the tile.
    TileBias bias = {};
    if (Cfg::kBiasStages == 0 || steps_.sees_tile()) {
      bias = biases_.for_masked_step(params_, work_tiles_.current().rows_of(warp_), steps_.tile(),
                                     [] {});
    }
    layout.score_mod(bias).apply(scores);
    softmax_step().run_first(scores, layout.limit_slopes());
    layout.drop(mma_.probs);
    // If this consumer sees no key of the tile, skip its PV. P is all zero, but 0 x NaN in V would
    // still put NaN in O.
    mma_.has_probs = steps_.sees_tile();
  }

  // The consumer must still issue its pending PV, pass the ping-pong on and release the stages.
  FAE_DEVICE RowPair skip_step(Start start) {
    mma_.issue_pv_only();
    steps_.look_ahead();
    release_k();
    RowPair const out_factor = start.softmax ? finalize_previous(start.work_tile) : RowPair{};
    mma_.wait_pv();
    mma_.has_probs = uniform(false);
    return out_factor;
  }

  // Applies the mask if the tile needs it, and always searches for the maximum.
  FAE_DEVICE RowPair masked_step(Start start, bool sees_second_half) {
    WarpRows const rows = work_tiles_.current().rows_of(warp_);
    auto const find_mask_begin = steps_.mask_begin(work_tiles_.current(), consumer_);
    Scores scores;
    mma_.template issue_qk_pv<HasProbs::maybe>(scores);
    steps_.look_ahead();
    int const mask_begin = find_mask_begin();
    ScoreLayout<Cfg> const layout(params_, rows, steps_.tile(), mask_begin < kKeys);
    RowPair out_factor = {};
    if (start.softmax) {
      out_factor = finalize_previous(start.work_tile);
    } else {
      softmax_.average_limits();
    }
    TileBias const bias = biases_.for_masked_step(params_, rows, steps_.tile(), [&] {
      mma_.template wait_qk<HasProbs::maybe>(scores);
      release_k();
    });
    RowPair const factor = softmax_step().run_masked(scores, layout, bias, mask_begin,
                                                     sees_second_half, start.softmax);
    if (!start.softmax) rescale(mma_.out, factor);
    layout.drop(mma_.probs);
    mma_.has_probs = true;
    return out_factor;
  }

  // Runs to the last of these full tiles, or to the end of the segment (epilogue.cuh).
  // Each warp decides for itself whether to speculate, while it waits for QK. The MMAs are issued
  // in one place for both choices, because all warps of a warpgroup must execute the same wgmma
  // instruction.
  template <bool kOnlyCap>
  FAE_DEVICE void unmasked_steps() {
    int const last = uniform(max(steps_.last_unmasked(), epilogue_.segment_begin(steps_.index())));
    if (!steps_.may_run_unmasked(mma_.has_probs) || biases_.needs_masked_steps(params_)) return;
    while (steps_.next_is_unmasked(last, consumer_)) speculate_until_search<kOnlyCap>(last);
  }

  // Takes speculative steps, and returns after the step with index `last`, or before one that needs
  // the mask, or after one step that searched for the maximum.
  template <bool kOnlyCap>
  FAE_DEVICE void speculate_until_search(int last) {
    int const first = steps_.index() - 1;
    Scores scores;
    RowPair offset;
    bool in_range;
    do {
      steps_.count_down(consumer_);
      mma_.template issue_qk_pv<HasProbs::yes>(scores);
      steps_.look_ahead();
      if (__builtin_expect((steps_.index() == first) | speculation_.searches(steps_.index()),
                           false)) {
        softmax_.average_limits();
        bool const has_limits = softmax_.has_limits();
        if (!has_limits | speculation_.searches(steps_.index())) {
          return step_with_max<kOnlyCap>(scores, has_limits);
        }
        offset = softmax_step().frozen_offset();
      }
      ScoreLayout<Cfg> const layout = wait_unmasked_scores<kOnlyCap>(scores);
      in_range = softmax_step().try_without_max(scores, offset);
      layout.drop(mma_.probs);
    } while (in_range & steps_.next_is_unmasked(last, consumer_));
    if (__builtin_expect(in_range, true)) return;
    softmax_step().template run_unmasked</*kPvRuns=*/false>(scores);
    prepare_layout(/*needs_mask=*/false).drop(mma_.probs);
    speculation_.note_miss_or_sink(steps_.index());
  }

  // In a row without a limit, any rise changes the row max, so that does not count as a miss.
  template <bool kOnlyCap>
  FAE_DEVICE void step_with_max(Scores& scores, bool has_limits) {
    ScoreLayout<Cfg> const layout = wait_unmasked_scores<kOnlyCap>(scores);
    bool const moved = softmax_step().template run_unmasked</*kPvRuns=*/true>(scores);
    if (moved && has_limits) speculation_.note_miss_or_sink(steps_.index());
    layout.drop(mma_.probs);
  }

  template <bool kOnlyCap>
  FAE_DEVICE ScoreLayout<Cfg> wait_unmasked_scores(Scores& scores) {
    ScoreLayout<Cfg> const layout = prepare_layout(/*needs_mask=*/false);
    auto const score_mod = layout.score_mod(biases_.for_unmasked_step([&] {
      mma_.template wait_qk<HasProbs::yes>(scores);
      release_k();
    }));
    kOnlyCap ? score_mod.apply_cap(scores) : score_mod.apply(scores);
    return layout;
  }

  // The parts of a step.

  // As a member, the SoftmaxStep would point into this object, and so keep all of it out of
  // registers.
  FAE_DEVICE SoftmaxStep softmax_step() { return {params_, mma_, softmax_}; }

  FAE_DEVICE ScoreLayout<Cfg> prepare_layout(bool needs_mask) const {
    return {params_, work_tiles_.current().rows_of(warp_), steps_.tile(), needs_mask};
  }

  FAE_DEVICE void release_k() { mma_.release_k(steps_.is_last()); }

  // A work tile's prologue and epilogue.

  FAE_DEVICE bool start_work_tile() {
    if (!work_tiles_.next()) return false;
    int const previous_index = steps_.index();
    steps_.start(work_tiles_.current(), consumer_);
    speculation_.start_work_tile(previous_index, steps_.index());
    mma_.wait_q(work_tiles_.current(), warp_ % kWarpgroupWarps * 16, fresh_lane_index());
    return true;
  }

  FAE_DEVICE RowPair finalize_previous(bool ends_work_tile) {
    RowPair const factor = epilogue_.finalize(work_tiles_, softmax_, ends_work_tile);
    softmax_ = {};
    return factor;
  }

  FAE_DEVICE void store_previous(RowPair factor, bool ends_work_tile) {
    epilogue_.store(work_tiles_, mma_, factor, ends_work_tile);
    mma_.reset_out();
  }

  ParamsOf<Cfg> const& params_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const consumer_;
  WorkConsumer<typename Config::WorkInfo> work_tiles_;
  EpilogueOf<Cfg> epilogue_;
  ForwardMma<Cfg> mma_;
  Softmax<kMmaDType<Cfg>> softmax_;
  Speculation speculation_;
  StepsOf<Cfg> steps_;
  BiasReader<Cfg> biases_{shared_, warp_};
};

}  // namespace fae::sm90
