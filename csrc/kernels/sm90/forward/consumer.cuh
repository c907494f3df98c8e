// A forward math warpgroup: 64 query rows, step by step through its items.
//
// A step lasts as long as its chain of instructions, in which a branch or a barrier counts as
// dozens. And the instruction cache holds about 2,000, for all roles: with a body for each width of
// step, the warps waited for it a fifth of the time (H200). So the steps have few bodies.
#pragma once

#include "common/attention/promoted_rows.cuh"
#include "common/attention/speculation.h"
#include "kernels/sm90/forward/softmax.cuh"

namespace fae::sm90 {

template <class Cfg>
class ForwardConsumer {
  using Config = ForwardConfig<Cfg>;
  using Probs = typename ForwardProducts<Cfg>::Probs;
  using Scores = Fragment<Cfg::kTileKv>;
  using Weights = ForwardSoftmax<Cfg>;
  static constexpr int kKeys = Cfg::kTileKv;
  static constexpr unsigned kSegment = kSegmentTiles<kKeys>;

 public:
  using Promoted = PromotedRows<Cfg::kDType, Cfg::kHeadDimV>;

  // `warp` counts the math warps.
  FAE_DEVICE ForwardConsumer(ForwardParams const& params, typename Config::SharedStorage& shared,
                             int warp, bool keys_need_fence, Promoted& promoted)
      : params_(params),
        shared_(shared),
        promoted_(promoted),
        warp_(warp),
        group_(floor_div(warp, kWarpgroupWarps)),
        items_(shared.work_pipeline),
        out_pipeline_(shared.out_pipeline[group_], /*phase=*/group_ >= Config::kOutTiles),
        products_(shared, group_, keys_need_fence) {}

  FAE_DEVICE void run() {
    if (!start_item()) return;
    opening_step();
    while (true) {
      // With no branch between tanh and exp, all else runs in the shadow of the unit that does
      // both. That gains 5%; moving some exponentials to a polynomial gains nothing (H200).
      if (ScoreLayout<Cfg>::Mod::only_caps(params_.score)) {
        unmasked_steps</*kOnlyCap=*/true>();
      } else {
        unmasked_steps</*kOnlyCap=*/false>();
      }
      bool const opens_item = kv_tile_ == first_kv_tile_;
      if (__builtin_expect(has_promoted_ | ends_segment(), false)) sum_long_rows(opens_item);
      if (!opens_item) {
        --kv_tile_;
      } else if (!start_item()) {
        break;
      }
      bool const is_wide = seen_.end > kv_tile_ * kKeys + Weights::kFirstKeys;
      RowPair const out_factor =
          sees_tile() ? masked_step(opens_item, is_wide) : skip_step(opens_item);
      if (opens_item) store_previous_item(out_factor);
    }
    products_.start_last_pv();
    RowPair const out_factor = close_previous_item();
    products_.finish_pv();
    store_previous_item(out_factor);
  }

 private:
  // The steps. Each ends with P in `products_`, for the next one to multiply by V. One that
  // opens an item has the last PV of the item before, closes that item, and returns its factors.

  // The block's very first has no PV to start.
  FAE_DEVICE void opening_step() {
    Scores scores;
    products_.take_first_turn(scores);
    ScoreLayout<Cfg> const layout = prepare_layout(/*needs_mask=*/true);
    wgmma_wait<0>(scores);
    release_keys();
    layout.score_mod().apply(scores);
    weights().weigh_alone(scores, layout.limit_slopes());
    layout.drop(products_.probs);
    // As after an idle step, or NaN in V would reach other rows in a block's first item.
    products_.has_probs = sees_tile();
  }

  // For a tile of which the group sees nothing.
  FAE_DEVICE RowPair skip_step(bool opens_item) {
    products_.take_turn_without_qk();
    release_keys();
    RowPair const out_factor = opens_item ? close_previous_item() : RowPair{};
    products_.finish_pv();
    products_.has_probs = uniform(false);
    return out_factor;
  }

  // Masks if need be, and finds the maximum.
  FAE_DEVICE RowPair masked_step(bool opens_item, bool is_wide) {
    WarpRows const rows = items_.current().view_of(warp_);
    Range const seen_by_all = items_.current().keys_of_all[group_].shifted(-kv_tile_ * kKeys);
    Scores scores;
    products_.template take_turn<Probs::maybe>(scores);
    int const uncut_keys = uniform(seen_by_all.begin > 0 ? 0 : seen_by_all.end);
    ScoreLayout<Cfg> const layout(params_, rows, kv_tile_, uncut_keys < kKeys);
    RowPair out_factor = {};
    if (opens_item) {
      out_factor = close_previous_item();
    } else {
      softmax_.share_limits();
    }
    products_.template finish_qk<Probs::maybe>(scores);
    release_keys();
    RowPair const factor =
        weights().weigh_carefully(scores, layout, uncut_keys, is_wide, opens_item);
    if (!opens_item) rescale(products_.out, factor);
    layout.drop(products_.probs);
    products_.has_probs = true;
    return out_factor;
  }

  // No mask. Each warp decides for itself whether to speculate, while it waits for QK. The MMAs
  // start in one place, as a group's warps must run the same ones.
  template <bool kOnlyCap>
  FAE_DEVICE void unmasked_steps() {
    int const last_tile = uniform(max(steady_.begin, kv_tile_ / kSegment * kSegment));
    if (kv_tile_ > steady_.end) return;
    while (kv_tile_ > last_tile) speculate_until_search<kOnlyCap>(last_tile);
  }

  template <bool kOnlyCap>
  FAE_DEVICE void speculate_until_search(int last_tile) {
    int const first_tile = kv_tile_ - 1;
    Scores scores;
    RowPair offset;
    bool in_range;
    do {
      --kv_tile_;
      products_.template take_turn<Probs::some>(scores);
      if (__builtin_expect((kv_tile_ == first_tile) | speculation_.searches(kv_tile_), false)) {
        softmax_.share_limits();
        bool const has_limits = softmax_.has_limits();
        if (!has_limits | speculation_.searches(kv_tile_)) {
          return search<kOnlyCap>(scores, has_limits);
        }
        offset = weights().steady_offset();
      }
      ScoreLayout<Cfg> const layout = take_steady_scores<kOnlyCap>(scores);
      in_range = weights().try_to_weigh(scores, offset);
      layout.drop(products_.probs);
    } while (in_range & (kv_tile_ > last_tile));
    if (__builtin_expect(in_range, true)) return;
    weights().template weigh_steadily</*kPvRuns=*/false>(scores);
    prepare_layout(/*needs_mask=*/false).drop(products_.probs);
    speculation_.note_excess_or_sink(kv_tile_);
  }

  // A row that has no limit moves with any rise, which says nothing of its scores.
  template <bool kOnlyCap>
  FAE_DEVICE void search(Scores& scores, bool has_limits) {
    ScoreLayout<Cfg> const layout = take_steady_scores<kOnlyCap>(scores);
    bool const moved = weights().template weigh_steadily</*kPvRuns=*/true>(scores);
    if (moved && has_limits) speculation_.note_excess_or_sink(kv_tile_);
    layout.drop(products_.probs);
  }

  template <bool kOnlyCap>
  FAE_DEVICE ScoreLayout<Cfg> take_steady_scores(Scores& scores) {
    ScoreLayout<Cfg> const layout = prepare_layout(/*needs_mask=*/false);
    products_.template finish_qk<Probs::some>(scores);
    release_keys();
    kOnlyCap ? layout.score_mod().apply_cap(scores) : layout.score_mod().apply(scores);
    return layout;
  }

  // The parts of a step.

  FAE_DEVICE bool sees_tile() const {
    Range const seen = seen_.shifted(-kv_tile_ * kKeys);
    return seen.end > 0 && seen.begin < kKeys;
  }

  // As a member, it would point into this object, and so keep all of it out of registers.
  FAE_DEVICE Weights weights() { return {params_, products_, softmax_}; }

  FAE_DEVICE ScoreLayout<Cfg> prepare_layout(bool needs_mask) const {
    return {params_, items_.current().view_of(warp_), kv_tile_, needs_mask};
  }

  FAE_DEVICE void release_keys() { products_.release_keys(kv_tile_ == first_kv_tile_); }

  FAE_DEVICE bool ends_segment() const { return (kv_tile_ % kSegment == 0) & (kv_tile_ > 0); }

  // Between two steps. The latest tile's P is still to be multiplied, so it joins the next segment.
  // O is only read: ptxas serialises all MMAs if it is written here.
  FAE_DEVICE void sum_long_rows(bool ends_item) {
    if (ends_segment()) {
      promoted_.take(softmax_, products_.out_or_zero(), params_.score, !has_promoted_);
      products_.forget_out();
      has_promoted_ = true;
    }
    if (ends_item) promoted_.return_sums(softmax_, params_.score);
  }

  // An item's beginning and end.

  FAE_DEVICE bool start_item() {
    if (!items_.next()) return false;
    auto const& item = items_.current();
    int const last_tile = kv_tile_;
    first_kv_tile_ = uniform(item.kv_tiles.range().begin);
    kv_tile_ = uniform(item.kv_tiles.range().end) - 1;
    speculation_.jump(last_tile, kv_tile_);
    seen_ = {uniform(item.keys_of_any[group_].begin), uniform(item.keys_of_any[group_].end)};
    steady_ = {uniform(item.steady[group_].begin), uniform(item.steady[group_].end)};
    products_.take_queries(row_in_group(), fresh_lane_index());
    return true;
  }

  // Returns the factors that turn its O into the output.
  FAE_DEVICE RowPair close_previous_item() {
    WarpRows const rows = items_.previous().view_of(warp_);
    RowPair const factor = softmax_.finish(params_, rows.work, rows.first_row);
    softmax_ = {};
    return factor;
  }

  FAE_DEVICE void store_previous_item(RowPair factor) {
    auto const write = [&](auto const& out) {
      shared_.out[group_ % Config::kOutTiles].write(pack<Cfg::kDType>(out, factor), row_in_group(),
                                                    0, fresh_lane_index());
    };
    out_pipeline_.wait_empty();
    if (__builtin_expect(has_promoted_, false)) {
      write(promoted_.plus(products_.out_or_zero()));
      has_promoted_ = false;
    } else {
      write(products_.out);
    }
    out_pipeline_.publish();
    items_.release_previous();
    products_.forget_out();
  }

  FAE_DEVICE int row_in_group() const { return warp_ % kWarpgroupWarps * 16; }

  // Or the addresses made from the lane's index would stay in registers between items, and spill.
  static FAE_DEVICE int fresh_lane_index() {
    int lane = lane_index();
    asm volatile("" : "+r"(lane));
    return lane;
  }

  ForwardParams const& params_;
  typename Config::SharedStorage& shared_;
  Promoted& promoted_;
  unsigned const warp_;
  int const group_;
  WorkConsumer<typename Config::WorkInfo> items_;
  PipelineState<1> out_pipeline_;
  ForwardProducts<Cfg> products_;
  Softmax<Cfg::kDType> softmax_;
  Speculation speculation_;
  int has_promoted_ = false;  // in this item

  int kv_tile_ = 0;
  int first_kv_tile_;
  Range seen_;    // keys
  Range steady_;  // tiles
};

}  // namespace fae::sm90
