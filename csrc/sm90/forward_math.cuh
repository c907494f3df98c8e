// A forward math warpgroup: 64 query rows, step by step through its items.
//
// A step lasts as long as its chain of instructions, in which a branch or a barrier counts as
// dozens. And the instruction cache holds about 2,000, for all roles: with a body for each width of
// step, the warps waited for it a fifth of the time (H200). So the steps have few bodies.
#pragma once

#include "sm90/forward_weights.cuh"

namespace fae::sm90 {

template <class Row>
class ForwardMath {
  using Block = ForwardBlock<Row>;
  using Probs = typename ForwardProducts<Row>::Probs;
  using Scores = Fragment<Row::kTileKv>;
  using Weights = ForwardWeights<Row>;
  static constexpr int kKeys = Row::kTileKv;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE ForwardMath(ForwardParams const& params, typename Block::Shared& shared, int warp,
                         bool keys_need_fence)
      : params_(params),
        shared_(shared),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed),
        out_ring_(shared.out_ring[group_], /*lap=*/group_ >= Block::kOutTiles),
        products_(shared, group_, keys_need_fence) {}

  FAE_DEVICE void run() {
    if (!start_item()) return;
    opening_step();
    while (true) {
      // With no branch between tanh and exp, all else runs in the shadow of the unit that does
      // both. That gains 5%; moving some exponentials to a polynomial gains nothing (H200).
      if (ScoreEdits<Row>::only_cap(params_.score)) {
        steady_steps</*kOnlyCap=*/true>();
      } else {
        steady_steps</*kOnlyCap=*/false>();
      }
      bool const opens_item = kv_tile_-- == first_kv_tile_;
      if (opens_item && !start_item()) break;
      bool const is_wide = seen_.end > kv_tile_ * kKeys + Weights::kFirstKeys;
      RowPair const out_factor =
          sees_tile() ? careful_step(opens_item, is_wide) : idle_step(opens_item);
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
    ScoreEdits<Row> const edits = prepare_edits(/*cut=*/true);
    finish_mmas<0>(scores);
    release_keys();
    edits.apply(scores);
    weights().weigh_alone(scores);
    edits.drop(products_.probs);
    // As after an idle step, or NaN in V would reach other rows in a block's first item.
    products_.has_probs = sees_tile();
  }

  // For a tile of which the group sees nothing.
  FAE_DEVICE RowPair idle_step(bool opens_item) {
    products_.take_turn_without_qk();
    release_keys();
    RowPair const out_factor = opens_item ? close_previous_item() : RowPair{};
    products_.finish_pv();
    products_.has_probs = uniform(false);
    return out_factor;
  }

  // Masks if need be, and finds the maximum.
  FAE_DEVICE RowPair careful_step(bool opens_item, bool is_wide) {
    WarpRows const rows = items_.current().rows_of(warp_);
    Range const seen_by_all = items_.current().keys_of_all[group_].shifted(-kv_tile_ * kKeys);
    Scores scores;
    products_.template take_turn<Probs::maybe>(scores);
    int const uncut_keys = uniform(seen_by_all.begin > 0 ? 0 : seen_by_all.end);
    ScoreEdits<Row> const edits(params_, rows, kv_tile_, uncut_keys < kKeys);
    RowPair const out_factor = opens_item ? close_previous_item() : RowPair{};
    products_.template finish_qk<Probs::maybe>(scores);
    release_keys();
    RowPair const factor = weights().weigh_carefully(scores, edits, uncut_keys, is_wide);
    if (!opens_item) rescale(products_.out, factor);
    edits.drop(products_.probs);
    products_.has_probs = true;
    return out_factor;
  }

  // The warps of a group may leave the inner loop at different tiles, but take the same steps.
  template <bool kOnlyCap>
  FAE_DEVICE void steady_steps() {
    while (steady_.contains(kv_tile_ - 1)) {
      Scores scores;
      RowPair const offset = weights().steady_offset();
      bool in_range;
      do {
        --kv_tile_;
        in_range = steady_step<kOnlyCap>(scores, offset);
      } while (in_range & (kv_tile_ > steady_.begin));
      if (__builtin_expect(in_range, true)) return;
      ScoreEdits<Row> const edits = prepare_edits(/*cut=*/false);
      rescale(products_.out, weights().weigh_alone(scores));
      edits.drop(products_.probs);
    }
  }

  // No mask, no maximum and no rescaling. False if that will not do for this warp.
  template <bool kOnlyCap>
  FAE_DEVICE bool steady_step(Scores& scores, RowPair offset) {
    products_.template take_turn<Probs::some>(scores);
    ScoreEdits<Row> const edits = prepare_edits(/*cut=*/false);
    products_.template finish_qk<Probs::some>(scores);
    release_keys();
    kOnlyCap ? edits.apply_cap(scores) : edits.apply(scores);
    bool const in_range = weights().try_to_weigh(scores, offset);
    edits.drop(products_.probs);
    return in_range;
  }

  // The parts of a step.

  FAE_DEVICE bool sees_tile() const {
    Range const seen = seen_.shifted(-kv_tile_ * kKeys);
    return seen.end > 0 && seen.begin < kKeys;
  }

  // As a member, it would point into this object, and so keep all of it out of registers.
  FAE_DEVICE Weights weights() { return {params_, products_, softmax_}; }

  FAE_DEVICE ScoreEdits<Row> prepare_edits(bool cut) const {
    return {params_, items_.current(), int(warp_), kv_tile_, cut};
  }

  FAE_DEVICE void release_keys() { products_.release_keys(kv_tile_ == first_kv_tile_); }

  // An item's beginning and end.

  FAE_DEVICE bool start_item() {
    if (!items_.next()) return false;
    auto const& item = items_.current();
    first_kv_tile_ = uniform(item.kv_tiles.begin);
    kv_tile_ = uniform(item.kv_tiles.end) - 1;
    seen_ = {uniform(item.keys_of_any[group_].begin), uniform(item.keys_of_any[group_].end)};
    steady_ = {uniform(item.steady[group_].begin), uniform(item.steady[group_].end)};
    products_.take_queries(row_in_group());
    return true;
  }

  // Returns the factors that turn its O into the output.
  FAE_DEVICE RowPair close_previous_item() {
    WarpRows const rows = items_.previous().rows_of(warp_);
    RowPair const factor = softmax_.finish(params_, rows.work, rows.first_row);
    softmax_ = {};
    return factor;
  }

  FAE_DEVICE void store_previous_item(RowPair factor) {
    out_ring_.wait_empty();
    shared_.out[group_ % Block::kOutTiles].write(pack<Row::kDType>(products_.out, factor),
                                                 row_in_group(), 0);
    out_ring_.publish();
    items_.release_previous();
    products_.forget_out();
  }

  FAE_DEVICE int row_in_group() const { return warp_ % kGroupWarps * 16; }

  ForwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<1> out_ring_;
  ForwardProducts<Row> products_;
  Softmax<Row::kDType> softmax_;

  int kv_tile_;
  int first_kv_tile_;
  Range seen_;    // keys
  Range steady_;  // tiles
};

}  // namespace fae::sm90
