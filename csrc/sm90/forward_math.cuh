// A forward math warpgroup: 64 query rows, from the scores to the output.
#pragma once

#include "common/dropout.cuh"
#include "common/score.cuh"
#include "common/softmax.cuh"
#include "sm90/forward_block.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class ForwardMath {
  using Block = ForwardBlock<Row>;
  using Scores = Fragment<Row::kTileKv>;
  using RowSoftmax = Softmax<Row::kDType>;
  static constexpr DType kDType = Row::kDType;
  static constexpr bool kGeneral = Row::kPath == Path::general;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE ForwardMath(ForwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed),
        q_ring_(shared.q_ring[group_]),
        k_ring_(shared.k_ring),
        v_ring_(shared.v_ring) {}

  FAE_DEVICE void run() {
    if (group_ == Block::kMathGroups - 1) pass_turn();
    if (!start_item()) return;
    opening_step();
    while (true) {
      while (kv_tile_ > first_kv_tile_) {
        --kv_tile_;
        if (Row::kFrozen && steady_.contains(kv_tile_)) {
          steady_step();
        } else {
          careful_step();
        }
      }
      RowSoftmax const finished = softmax_;
      if (!start_item()) {
        start_pv();
        finish_pv();
        return store_previous_item(finished);
      }
      bridging_step();
      store_previous_item(finished);
    }
  }

 private:
  // The steps. Each ends with P in `probs_`, for the next one to multiply by V.

  // The block's very first has no PV to start.
  FAE_DEVICE void opening_step() {
    Scores scores;
    k_ring_.wait_full();
    wait_turn();
    start_qk(scores);
    pass_turn();
    finish_mmas<0>(scores);
    release_k();
    careful_softmax(scores);
    out_.clear();
    keep_probabilities(scores);
  }

  // The first QK of an item, beside the last PV of the item before.
  FAE_DEVICE void bridging_step() {
    Scores scores;
    compute_scores_beside_pv(scores);
    release_k();
    careful_softmax(scores);
    finish_pv();
    keep_probabilities(scores);
  }

  FAE_DEVICE void careful_step() {
    Scores scores;
    compute_scores_beside_pv(scores);
    release_k();
    RowPair const factor = careful_softmax(scores);
    finish_pv();
    rescale(out_, factor);
    keep_probabilities(scores);
  }

  // No mask, no maximum and no rescaling. K is held until the result is known to be in range.
  FAE_DEVICE void steady_step() {
    Scores scores;
    compute_scores_beside_pv(scores);
    change(scores);
    RowPair const sums = softmax_.attempt(scores, params_.score);
    // A wgmma takes the whole group, so its warps must agree.
    bool const in_range = group_barrier().all(RowSoftmax::in_range(sums));
    finish_pv();
    if (__builtin_expect(in_range, true)) {
      softmax_.accept(sums);
    } else {
      start_qk(scores);
      finish_mmas<0>(scores);
      change(scores);
      rescale(out_, softmax_.update(scores, params_.score));
    }
    release_k();
    keep_probabilities(scores);
  }

  // The parts of a step.

  // Returns with PV still running.
  FAE_DEVICE void compute_scores_beside_pv(Scores& scores) {
    k_ring_.wait_full();
    wait_turn();
    start_qk(scores);
    start_pv();
    pass_turn();
    finish_mmas<1>(scores);
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const k = shared_.k[k_ring_.stage()].template operand<Sum::over_cols, Row::kTileKv>();
    if constexpr (Row::kQInRegisters) {
      start_mmas<kDType, Into::fresh>(scores, q_, k);
    } else {
      auto const q = shared_.q[group_].template operand<Sum::over_cols, kGroupRows>();
      start_mmas<kDType, Into::fresh>(scores, q, k);
    }
  }

  FAE_DEVICE void release_k() {
    k_ring_.release();
    if (!Row::kQInRegisters && kv_tile_ == first_kv_tile_) q_ring_.release();
  }

  FAE_DEVICE void start_pv() {
    auto const v =
        shared_.v[v_ring_.wait_full()].template operand<Sum::over_rows, Row::kHeadDimV>();
    start_mmas<kDType, Into::sum>(out_, probs_, v);
  }

  FAE_DEVICE void finish_pv() {
    finish_mmas<0>(out_);
    v_ring_.release();
  }

  FAE_DEVICE void change(Scores& scores) const {
    if constexpr (kGeneral) {
      ScoreChange(params_.score, items_.current().slope)
          .apply<RowsAre::queries>(scores, mask(), corner());
    }
  }

  FAE_DEVICE RowPair careful_softmax(Scores& scores) {
    change(scores);
    if (!items_.current().uncut[group_].contains(kv_tile_)) {
      visible_scores<Row::kTileKv, RowsAre::queries>(mask(), corner())
          .fill_others(scores, -kInfinity);
    }
    return softmax_.update(scores, params_.score);
  }

  FAE_DEVICE void keep_probabilities(Scores const& scores) {
    probs_ = pack<kDType>(scores);
    if (kGeneral && params_.dropout.threshold != 0) {
      Dropout(params_.dropout, work().sequence.batch, work().head)
          .kept<Row::kTileKv, RowsAre::queries>(corner())
          .zero_others(probs_);
    }
  }

  // An item's beginning and end.

  FAE_DEVICE bool start_item() {
    if (!items_.next()) return false;
    auto const& item = items_.current();
    first_kv_tile_ = uniform(item.kv_tiles.begin);
    kv_tile_ = uniform(item.kv_tiles.end) - 1;
    steady_ = {uniform(item.steady[group_].begin), uniform(item.steady[group_].end)};
    softmax_ = {};
    q_ring_.wait_full();
    if constexpr (Row::kQInRegisters) {
      q_ = shared_.q[group_].read(warp_ % kGroupWarps * 16);
      q_ring_.release();
    }
    return true;
  }

  FAE_DEVICE void store_previous_item(RowSoftmax const& softmax) {
    Work const& work = items_.previous().work;
    int const row = first_row_of(work);
    RowPair const factor = softmax.finish(params_, work, row);
    store_rows<kDType>(out_, factor, shared_.out[warp_], params_.out, work.sequence.batch,
                       work.sequence.q, work.head, {row, 0});
    items_.release_previous();
    out_.clear();
  }

  FAE_DEVICE Work const& work() const { return items_.current().work; }
  FAE_DEVICE int first_row_of(Work const& work) const {
    return work.tile * Row::kTileQ + 16 * warp_;
  }
  FAE_DEVICE Corner corner() const { return {first_row_of(work()), kv_tile_ * Row::kTileKv}; }
  FAE_DEVICE Mask mask() const { return Mask(params_.window, work().sequence); }

  // The groups start their MMAs in turn, so that one's softmax runs beside another's MMAs.
  static FAE_DEVICE NamedBarrier turn_of(int group) { return {1 + group, 2 * kGroupThreads}; }
  FAE_DEVICE void wait_turn() const { turn_of(group_).sync(); }
  FAE_DEVICE void pass_turn() const {
    turn_of(group_ + 1 == Block::kMathGroups ? 0 : group_ + 1).arrive();
  }
  FAE_DEVICE NamedBarrier group_barrier() const {
    return {1 + Block::kMathGroups + group_, kGroupThreads};
  }

  ForwardParams const& params_;
  typename Block::Shared& shared_;
  int const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<1> q_ring_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<Row::kVStages> v_ring_;

  int kv_tile_;
  int first_kv_tile_;
  Range steady_;

  RowSoftmax softmax_;
  PackedFragment<Row::kHeadDim> q_;  // only if kQInRegisters
  PackedFragment<Row::kTileKv> probs_;
  Fragment<Row::kHeadDimV> out_;
};

}  // namespace fae::sm90
