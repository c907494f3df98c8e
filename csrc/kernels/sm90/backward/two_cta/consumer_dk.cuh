// The key group of the backward kernel for wide heads: dP' = V dO', dS', and dK += dS' Q. It keeps
// dK of the block's 64 keys in registers for a whole item.
#pragma once

#include "kernels/sm90/backward/two_cta/dq_reduce.cuh"

namespace fae::sm90 {

template <class Row>
class WideKeyMath {
  using Block = WideBlock<Row>;
  using Dq = WideDq<Row, Block::kValueDqCols, Block::kDqCols - Block::kValueDqCols>;
  using PackedScores = PackedFragment<Row::kTileQ>;
  static constexpr DType kDType = Row::kDType;

 public:
  // `warp` counts within the group.
  FAE_DEVICE WideKeyMath(BackwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      BackwardWalk walk = item().walk;
      if (!walk.done()) {
        dq_.begin_item(item());
        v_ring_.wait_full();
        k_ring_.wait_full();
        for (; !walk.done(); walk.advance()) step(walk);
        v_ring_.release();
        dq_.end_item(k_ring_, item());
      }
      Block::store_key_sum(params_, item(), warp_, dk_, params_.score.scale,
                           shared_.store_stages[warp_], params_.dk, params_.dk_acc);
    }
  }

 private:
  // A block sends a step's dS only after both its groups have done the dQ of the step before. So
  // once that dS has come, the other stage is free in both blocks, and nobody needs to release it.
  FAE_DEVICE void step(BackwardWalk const& walk) {
    PackedScores dscores = compute_dscores(walk);
    if (dq_.is_owed()) {
      typename Dq::Terms terms;
      dq_.start(terms);
      write_dscores(dscores);
      start_key_sum<kDType>(dk_, dscores, shared_.q[q_ring_.stage()]);
      dq_done_ring_.wait_full();
      dq_done_ring_.advance();
      finish_mmas<1>(terms);
      send_dscores();
      dq_.deliver(terms, item());
      finish_mmas<0>(dk_);
    } else {
      start_key_sum<kDType>(dk_, dscores, shared_.q[q_ring_.stage()]);
      write_dscores(dscores);
      send_dscores();
      finish_mmas<0>(dk_);
    }
    q_ring_.release();
    dq_.owe(walk);
  }

  FAE_DEVICE PackedScores compute_dscores(BackwardWalk const& walk) {
    Fragment<Row::kTileQ> dprobs, weights;
    start_key_by_query<kDType>(dprobs, shared_.v, shared_.dout[dout_ring_.wait_full()]);
    // The lse and the mask are already in the weights.
    typename Block::Item::Softmax softmax(params_, /*has_large_lse=*/false);
    item().place(softmax, params_, walk, Block::first_key(warp_), /*cut=*/false);
    auto const delta = shared_.stats[q_ring_.wait_full()].delta_of(0, lane_);
    weights_ring_.wait_full();
    load_blocks(weights, shared_.weights[warp_].values, lane_);
    finish_mmas<0>(dprobs);
    dout_ring_.release();
    PackedScores const dscores = softmax.score_gradient(weights, dprobs, delta);
    weights_ring_.release();
    return dscores;
  }

  FAE_DEVICE void write_dscores(PackedScores const& dscores) {
    shared_.dscores[dq_.dscores_ring().stage()].write(dscores, 16 * warp_, 0, lane_);
  }

  FAE_DEVICE void send_dscores() {
    constexpr int kCount = 16 * Row::kTileQ;
    int const stage = dq_.dscores_ring().stage();
    Barrier& full = dq_.dscores_ring().full();
    fence_async_proxy();
    __syncwarp();
    if (is_elected_lane()) {
      full.arrive_and_expect_tx(kCount * sizeof(uint16_t));
      send_to_peer(shared_.peer_dscores[stage].values + warp_ * kCount,
                   shared_.dscores[stage].values + warp_ * kCount, kCount, full);
    }
    __syncwarp();
  }

  FAE_DEVICE auto const& item() const { return items_.current(); }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const lane_ = kept_lane_index();
  ItemFollower<typename Block::Item> items_{shared_.feed};
  Cursor<1> k_ring_{shared_.k_ring};
  Cursor<1> v_ring_{shared_.v_ring};
  Cursor<Row::kQStages> q_ring_{shared_.q_ring};
  Cursor<Block::kDoutStages> dout_ring_{shared_.dout_ring};
  Cursor<1> weights_ring_{shared_.weights_ring};
  Cursor<1> dq_done_ring_{shared_.dq_done_ring};
  Dq dq_{params_, shared_, int(warp_), lane_};
  Fragment<Row::kHeadDim> dk_;
};

}  // namespace fae::sm90
