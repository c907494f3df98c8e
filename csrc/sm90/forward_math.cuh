// A forward math warpgroup: 64 query rows, from the scores to the output.
#pragma once

#include "common/softmax.cuh"
#include "sm90/forward_scores.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class ForwardMath {
  using Block = ForwardBlock<Row>;
  using Scores = Fragment<Row::kTileKv>;
  using RowSoftmax = Softmax<Row::kDType>;
  static constexpr DType kDType = Row::kDType;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE ForwardMath(ForwardParams const& params, typename Block::Shared& shared, int warp,
                         bool keys_need_fence)
      : params_(params),
        shared_(shared),
        keys_need_fence_(keys_need_fence),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed),
        q_ring_(shared.q_ring[group_]),
        k_ring_(shared.k_ring),
        v_ring_(shared.v_ring),
        out_ring_(shared.out_ring[group_]) {}

  FAE_DEVICE void run() {
    if (group_ == Block::kMathGroups - 1) pass_turn();
    if (!start_item()) return;
    opening_step();
    while (true) {
      while (kv_tile_ > first_kv_tile_) {
        --kv_tile_;
        if (steady_.contains(kv_tile_)) {
          steady_step();
        } else {
          careful_step<false>();
        }
      }
      RowSoftmax const finished = softmax_;
      if (!start_item()) {
        if (keys_need_fence_) wait_for_tile(v_ring_);
        start_pv();
        finish_pv();
        return store_previous_item(finished);
      }
      careful_step<true>();
      store_previous_item(finished);
    }
  }

 private:
  // The steps. Each ends with P in `probs_`, for the next one to multiply by V.

  // The block's very first has no PV to start.
  FAE_DEVICE void opening_step() {
    Scores scores;
    wait_for_tile(k_ring_);
    wait_turn();
    start_qk(scores);
    pass_turn();
    ScoreEdits<Row> const edits = prepare_edits(is_cut());
    finish_mmas<0>(scores);
    release_k();
    update_softmax(scores, edits);
    probs_ = pack<kDType>(scores);
    edits.drop(probs_);
  }

  // Masks if need be, and finds the maximum. The first step of an item has nothing to rescale: its
  // PV is the last of the item before.
  template <bool kOpensItem>
  FAE_DEVICE void careful_step() {
    Scores scores;
    start_qk_and_pv(scores);
    ScoreEdits<Row> const edits = prepare_edits(is_cut());
    finish_mmas<1>(scores);
    release_k();
    RowPair const factor = update_softmax(scores, edits);
    finish_pv();
    if constexpr (!kOpensItem) rescale(out_, factor);
    probs_ = pack<kDType>(scores);
    edits.drop(probs_);
  }

  // No mask, no maximum and no rescaling. K is held until the result is known to be in range.
  FAE_DEVICE void steady_step() {
    Scores scores;
    start_qk_and_pv(scores);
    ScoreEdits<Row> const edits = prepare_edits(false);
    finish_mmas<1>(scores);
    RowPair const sums = attempt_softmax(scores, edits);
    // A wgmma takes the whole group, so its warps must agree.
    if (__builtin_expect(group_barrier().all(RowSoftmax::in_range(sums)), true)) {
      softmax_.accept(sums);
    } else {
      start_qk(scores);
      finish_mmas<0>(scores);
      rescale(out_, update_softmax(scores, edits));
      probs_ = pack<kDType>(scores);
    }
    release_k();
    edits.drop(probs_);
  }

  // The parts of a step.

  template <int kStages>
  FAE_DEVICE void wait_for_tile(Cursor<kStages> const& ring) const {
    ring.wait_full();
    if (keys_need_fence_) fence_async_proxy();
  }

  FAE_DEVICE void start_qk_and_pv(Scores& scores) {
    // One fence then serves both tiles, and stands outside the turn.
    if (keys_need_fence_) v_ring_.wait_full();
    wait_for_tile(k_ring_);
    wait_turn();
    start_qk(scores);
    start_pv();
    pass_turn();
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const k = shared_.k[k_ring_.stage()].template operand<Sum::over_cols, Row::kTileKv>();
    if constexpr (Row::kQInRegisters) {
      start_mmas<kDType>(Into::fresh, scores, q_, k);
    } else {
      auto const q = shared_.q[group_].template operand<Sum::over_cols, kGroupRows>();
      start_mmas<kDType>(Into::fresh, scores, q, k);
    }
  }

  FAE_DEVICE void release_k() {
    k_ring_.release();
    if (!Row::kQInRegisters && kv_tile_ == first_kv_tile_) q_ring_.release();
  }

  FAE_DEVICE void start_pv() {
    auto const v =
        shared_.v[v_ring_.wait_full()].template operand<Sum::over_rows, Row::kHeadDimV>();
    start_mmas<kDType>(next_pv_, out_, probs_, v);
    next_pv_ = Into::sum;
  }

  FAE_DEVICE void finish_pv() {
    finish_mmas<0>(out_);
    v_ring_.release();
  }

  FAE_DEVICE bool is_cut() const { return !items_.current().uncut[group_].contains(kv_tile_); }

  FAE_DEVICE ScoreEdits<Row> prepare_edits(bool cut) const {
    return {params_, items_.current(), int(warp_), kv_tile_, cut};
  }

  FAE_DEVICE RowPair update_softmax(Scores& scores, ScoreEdits<Row> const& edits) {
    edits.apply(scores);
    return softmax_.update(scores, params_.score);
  }

  // Also finishes PV, and leaves the attempt's P in `probs_`.
  FAE_DEVICE RowPair attempt_softmax(Scores& scores, ScoreEdits<Row> const& edits) {
    if (edits.is_only_a_cap()) {
      // With no branch between tanh and exp, all else runs in the shadow of the unit that does
      // both. That gains 5%; moving some exponentials to a polynomial gains nothing (H200).
      edits.apply_cap(scores);
      RowPair const sums = exponentiate_beside_pv<Scores::kSize / 4>(scores);
      asm volatile("// keeps the compiler from merging the two branches' ends");
      return sums;
    }
    edits.apply(scores);
    // PV takes about as long as this many exponentials.
    constexpr int kBesidePv = Scores::kSize * Row::kHeadDimV / 224 / 4 * 4;
    return exponentiate_beside_pv<lesser(kBesidePv, Scores::kSize)>(scores);
  }

  // Once PV has ended, packing P fills the gaps between the remaining exponentials. Waiting for it
  // before the first one costs 7% at head size 128 (H200).
  template <int kBesidePv>
  FAE_DEVICE RowPair exponentiate_beside_pv(Scores& scores) {
    RowPair const sums =
        softmax_.template attempt<kBesidePv>(scores, params_.score, [&](RowPair so_far) {
          compute_now(__float_as_uint(so_far[0] + so_far[1]));
          finish_pv();
        });
    probs_ = pack<kDType>(scores);
    pin(probs_);
    return sums;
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
    int const row = work.tile * Row::kTileQ + 16 * warp_;
    RowPair const factor = softmax.finish(params_, work, row);
    if constexpr (Block::kStoresByTma) {
      out_ring_.wait_empty();
      shared_.out[group_].write(pack<kDType>(out_, factor), warp_ % kGroupWarps * 16, 0);
      out_ring_.publish();
    } else {
      store_rows<kDType>(out_, factor, shared_.out[warp_], params_.out, work.sequence.batch,
                         work.sequence.q, work.head, {row, 0});
    }
    items_.release_previous();
    next_pv_ = Into::fresh;
  }

  // The groups start their MMAs in turn, so that one's softmax runs beside another's MMAs.
  FAE_DEVICE void wait_turn() const { Turns<Block::kMathGroups>::wait(group_); }
  FAE_DEVICE void pass_turn() const { Turns<Block::kMathGroups>::pass(group_); }
  FAE_DEVICE NamedBarrier group_barrier() const {
    return {1 + Block::kMathGroups + group_, kGroupThreads};
  }

  ForwardParams const& params_;
  typename Block::Shared& shared_;
  bool const keys_need_fence_;  // K and V come by cp.async, which is an ordinary write
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<1> q_ring_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<Row::kVStages> v_ring_;
  Cursor<1> out_ring_;

  int kv_tile_;
  int first_kv_tile_;
  Range steady_;
  Into next_pv_ = Into::fresh;

  RowSoftmax softmax_;
  PackedFragment<Row::kHeadDim> q_;  // only if kQInRegisters
  PackedFragment<Row::kTileKv> probs_;
  Fragment<Row::kHeadDimV> out_;
};

}  // namespace fae::sm90
