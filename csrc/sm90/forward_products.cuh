// A forward math warpgroup's two products, with their operands and the turn at the tensor cores.
#pragma once

#include "sm90/forward_block.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class ForwardProducts {
  using Block = ForwardBlock<Row>;
  using Turn = Turns<Block::kMathGroups>;
  using Scores = Fragment<Row::kTileKv>;
  // With more groups the turn is scarce, so the wait for V stands before it.
  static constexpr bool kWaitsForBoth = Block::kMathGroups > 2;

 public:
  // Whether the step before is known to have left a P.
  enum class Probs { some, maybe };

  PackedFragment<Row::kTileKv> probs;
  Fragment<Row::kHeadDimV> out;
  bool has_probs = true;  // false after a step without keys

  FAE_DEVICE ForwardProducts(typename Block::Shared& shared, int group, bool keys_need_fence)
      : shared_(shared),
        group_(group),
        keys_need_fence_(keys_need_fence),
        q_ring_(shared.q_ring[group]),
        k_ring_(shared.k_ring),
        v_ring_(shared.v_ring) {
    if (group == Block::kMathGroups - 1) Turn::pass(group);
  }

  // `first_row` is the warp's, counted from the group's.
  FAE_DEVICE void take_queries(int first_row) {
    int const stage = q_ring_.wait_full();
    if constexpr (Row::kQInRegisters) {
      q_ = shared_.q[stage][group_].read(first_row);
      q_ring_.release();
    }
  }

  // The groups start their MMAs in turn, so that one's softmax runs beside another's MMAs. Without
  // turns, head size 64 is a fifth slower (H200).

  FAE_DEVICE void take_first_turn(Scores& scores) {
    k_ring_.wait_full();
    fence_if_needed();
    Turn::wait(group_);
    start_qk(scores);
    Turn::pass(group_);
  }

  template <Probs kProbs>
  FAE_DEVICE void take_turn(Scores& scores) {
    take_turn_with<kProbs>([&] { start_qk(scores); });
  }

  FAE_DEVICE void take_turn_without_qk() {
    take_turn_with<Probs::maybe>([] {});
  }

  FAE_DEVICE void start_last_pv() {
    v_ring_.wait_full();
    fence_if_needed();
    start_pv<Probs::maybe>();
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const k = shared_.k[k_ring_.stage()].template operand<Sum::over_cols, Row::kTileKv>();
    if constexpr (Row::kQInRegisters) {
      start_mmas<Row::kDType>(Into::fresh, scores, q_, k);
    } else {
      auto q = shared_.q[q_ring_.stage()][group_].template operand<Sum::over_cols, kGroupRows>();
      asm volatile("" : "+r"(q.first.reg32_[0]));  // or all its descriptors are kept, and spill
      start_mmas<Row::kDType>(Into::fresh, scores, q, k);
    }
  }

  // Once QK has ended, and if it will not be repeated.
  FAE_DEVICE void release_keys(bool ends_item, bool is_final = true) {
    k_ring_.release_if(is_final);
    if constexpr (!Row::kQInRegisters) q_ring_.release_if(is_final && ends_item);
  }

  FAE_DEVICE void finish_pv() {
    finish_mmas<0>(out);
    v_ring_.release();
  }

  // The next PV overwrites `out`.
  FAE_DEVICE void forget_out() { next_pv_ = Into::fresh; }

 private:
  template <Probs kProbs, class StartQk>
  FAE_DEVICE void take_turn_with(StartQk start_qk) {
    if constexpr (kWaitsForBoth) {
      spin_until([&] { return k_ring_.is_full() & v_ring_.is_full(); });
    } else {
      // One fence then serves both tiles, and stands outside the turn.
      if (keys_need_fence_) v_ring_.wait_full();
      k_ring_.wait_full();
    }
    fence_if_needed();
    Turn::wait(group_);
    start_qk();
    if constexpr (!kWaitsForBoth) v_ring_.wait_full();
    start_pv<kProbs>();
    Turn::pass(group_);
  }

  template <Probs kProbs>
  FAE_DEVICE void start_pv() {
    if (kProbs == Probs::some || __builtin_expect(has_probs, true)) {
      auto const v = shared_.v[v_ring_.stage()].template operand<Sum::over_rows, Row::kHeadDimV>();
      start_mmas<Row::kDType>(next_pv_, out, probs, v);
      next_pv_ = Into::sum;
    } else {
      // An empty group of MMAs, so that the waits count as always.
      cute::warpgroup_arrive();
      cute::warpgroup_commit_batch();
    }
  }

  FAE_DEVICE void fence_if_needed() const {
    if (keys_need_fence_) fence_async_proxy();
  }

  typename Block::Shared& shared_;
  int const group_;
  bool const keys_need_fence_;  // K and V come by cp.async, which is an ordinary write
  Cursor<Row::kQStages> q_ring_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<Row::kVStages> v_ring_;
  Into next_pv_ = Into::fresh;
  PackedFragment<Row::kHeadDim> q_;  // only if kQInRegisters
};

}  // namespace fae::sm90
