// The value group of the backward kernel for wide heads: S' = K Q', P', and dV += P' dO. It keeps
// dV of the block's 64 keys in registers for a whole item.
#pragma once

#include "kernels/sm90/backward/two_cta/dq_reduce.cuh"

namespace fae::sm90 {

template <class Row>
class WideValueMath {
  using Block = WideBlock<Row>;
  using Dq = WideDq<Row, 0, Block::kValueDqCols>;
  using PackedScores = PackedFragment<Row::kTileQ>;
  static constexpr DType kDType = Row::kDType;

 public:
  // `warp` counts within the group.
  FAE_DEVICE WideValueMath(BackwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dv_.clear();
      BackwardWalk walk = item().walk;
      Range const uncut = item().q_tiles[Block::half()].uncut;
      dq_.begin_item(item());
      if (!walk.done()) k_ring_.wait_full();
      for (; !walk.done(); walk.advance()) step(walk, !uncut.contains(walk.q_tile()));
      weights_ring_.wait_empty();
      Block::store_key_sum(params_, item(), warp_, dv_, params_.dropout.keep_scale,
                           shared_.weights[warp_].stage, params_.dv, params_.dv_acc);
      if (dq_.is_owed()) dq_.end_item(k_ring_, item());
    }
  }

 private:
  FAE_DEVICE void step(BackwardWalk const& walk, bool cut) {
    PackedScores probs = compute_probs(walk, cut);
    if (dq_.is_owed()) {
      typename Dq::Terms terms;
      dq_.start(terms);
      start_key_sum<kDType>(dv_, probs, shared_.dout[dout_ring_.wait_full()]);
      finish_mmas<1>(terms);
      dq_done_ring_.publish();
      dq_.deliver(terms, item());
      finish_mmas<0>(dv_);
    } else {
      start_key_sum<kDType>(dv_, probs, shared_.dout[dout_ring_.wait_full()]);
      finish_mmas<0>(dv_);
    }
    dout_ring_.release();
    dq_.owe(walk);
  }

  // Also passes the weights of dS to the key group.
  FAE_DEVICE PackedScores compute_probs(BackwardWalk const& walk, bool cut) {
    int const stage = q_ring_.wait_full();
    Fragment<Row::kTileQ> scores;
    start_key_by_query<kDType>(scores, shared_.k, shared_.q[stage]);
    auto const lse = shared_.stats[stage].lse_of(0, lane_);
    typename Block::Item::Softmax softmax(params_, shared_.stats[stage].has_large_lse);
    item().place(softmax, params_, walk, Block::first_key(warp_), cut);
    finish_mmas<0>(scores);
    PackedScores const probs = softmax.probabilities(scores, lse);
    q_ring_.release();
    weights_ring_.wait_empty();
    store_blocks(scores, shared_.weights[warp_].values, lane_);
    weights_ring_.publish();
    return probs;
  }

  FAE_DEVICE auto const& item() const { return items_.current(); }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const lane_ = kept_lane_index();
  ItemFollower<typename Block::Item> items_{shared_.feed};
  Cursor<1> k_ring_{shared_.k_ring};
  Cursor<Row::kQStages> q_ring_{shared_.q_ring};
  Cursor<Block::kDoutStages> dout_ring_{shared_.dout_ring};
  Cursor<1> weights_ring_{shared_.weights_ring};
  Cursor<1> dq_done_ring_{shared_.dq_done_ring};
  Dq dq_{params_, shared_, int(warp_), lane_};
  Fragment<Row::kHeadDimV> dv_;
};

}  // namespace fae::sm90
