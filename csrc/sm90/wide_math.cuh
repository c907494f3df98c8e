// The two math groups of the backward kernel for wide heads.
#pragma once

#include "sm90/wide_dq.cuh"

namespace fae::sm90 {

// What the two have in common. Each keeps one gradient of the block's 64 keys for a whole item, and
// computes some columns of dQ at every step.
template <class Row, int kSumCols, class Dq>
class WideGroup {
 public:
  using Block = WideBlock<Row>;
  using Softmax = typename Block::Item::Softmax;
  using Scores = Fragment<Row::kTileQ>;
  using PackedScores = PackedFragment<Row::kTileQ>;

  // `warp` counts within the group.
  FAE_DEVICE WideGroup(BackwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        items_(shared.feed),
        k_ring_(shared.k_ring),
        q_ring_(shared.q_ring),
        dout_ring_(shared.dout_ring),
        weights_ring_(shared.weights_ring),
        dq_done_ring_(shared.dq_done_ring),
        dq_(params, shared, warp) {}

 protected:
  template <class KeyTile, class QueryTile>
  static FAE_DEVICE void start_key_by_query(Scores& result, KeyTile const& keys,
                                            QueryTile const& queries) {
    start_mmas<Row::kDType>(Into::fresh, result,
                            keys.template operand<Sum::over_cols, kGroupRows>(),
                            queries.template operand<Sum::over_cols, Row::kTileQ>());
  }

  template <class QueryTile>
  FAE_DEVICE void start_key_sum(PackedScores& factor, QueryTile const& queries) {
    start_mmas<Row::kDType>(Into::sum, sum_, factor,
                            queries.template operand<Sum::over_rows, kSumCols>());
  }

  FAE_DEVICE void compute_last_dq() {
    typename Dq::Terms terms;
    dq_.start(terms, lane_);
    finish_mmas<0>(terms);
    k_ring_.release();
    deliver(terms);
  }

  FAE_DEVICE void deliver(typename Dq::Terms const& terms) {
    dq_.deliver(terms, items_.current().work.sequence, lane_);
  }

  template <class Stage>
  FAE_DEVICE void store_sum(float scale, Stage& stage, Rows const& to, Accumulator const& parts) {
    auto const& item = items_.current();
    if (params_.schedule.splits > 1) return item.store_part(sum_, parts, Block::first_key(warp_));
    TileRows const rows = item.keys(Block::first_key(warp_));
    store_rows<Row::kDType>(sum_, {scale, scale}, stage, to, rows.batch, rows.span, rows.head,
                            {rows.first_row, 0});
    __syncwarp();
  }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const lane_ = kept_lane_index();
  ItemFollower<typename Block::Item> items_;
  Cursor<1> k_ring_;
  Cursor<Row::kQStages> q_ring_;
  Cursor<Block::kDoutStages> dout_ring_;
  Cursor<1> weights_ring_;
  Cursor<1> dq_done_ring_;
  Dq dq_;
  Fragment<kSumCols> sum_;
};

// S' = K Q', P', and dV += P' dO.
template <class Row, class Dq = WideDq<Row, 0, WideBlock<Row>::kValueDqCols>>
class WideValueMath : WideGroup<Row, Row::kHeadDimV, Dq> {
  using Group = WideGroup<Row, Row::kHeadDimV, Dq>;
  using Block = WideBlock<Row>;
  using Group::dout_ring_, Group::dq_, Group::dq_done_ring_, Group::items_, Group::k_ring_,
      Group::lane_, Group::params_, Group::q_ring_, Group::shared_, Group::sum_, Group::warp_,
      Group::weights_ring_;

 public:
  using Group::Group;

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      sum_.clear();
      BackwardWalk walk = items_.current().walk;
      Range const uncut = items_.current().q_tiles[Block::half()].uncut;
      dq_.begin_item(items_.current());
      if (!walk.done()) k_ring_.wait_full();
      for (; !walk.done(); walk.advance()) step(walk, !uncut.contains(walk.q_tile()));
      weights_ring_.wait_empty();
      this->store_sum(params_.dropout.keep_scale, shared_.weights[warp_].stage, params_.dv,
                      params_.dv_acc);
      if (dq_.is_owed()) this->compute_last_dq();
    }
  }

 private:
  FAE_DEVICE void step(BackwardWalk const& walk, bool cut) {
    auto probs = compute_probs(walk, cut);
    if (dq_.is_owed()) {
      typename Dq::Terms terms;
      dq_.start(terms, lane_);
      this->start_key_sum(probs, shared_.dout[dout_ring_.wait_full()]);
      finish_mmas<1>(terms);
      dq_done_ring_.publish();
      this->deliver(terms);
      finish_mmas<0>(sum_);
    } else {
      this->start_key_sum(probs, shared_.dout[dout_ring_.wait_full()]);
      finish_mmas<0>(sum_);
    }
    dout_ring_.release();
    dq_.owe(walk);
  }

  FAE_DEVICE typename Group::PackedScores compute_probs(BackwardWalk const& walk, bool cut) {
    int const stage = q_ring_.wait_full();
    typename Group::Scores scores;
    this->start_key_by_query(scores, shared_.k, shared_.q[stage]);
    auto const lse = shared_.stats[stage].template lse_of<Row::kTileQ>(0, lane_);
    typename Group::Softmax softmax(params_, shared_.stats[stage].has_large_lse);
    items_.current().place(softmax, params_, walk, Block::first_key(warp_), cut);
    finish_mmas<0>(scores);
    auto const probs = softmax.probabilities(scores, lse);
    q_ring_.release();
    weights_ring_.wait_empty();
    store_blocks(scores, shared_.weights[warp_].values, lane_);
    weights_ring_.publish();
    return probs;
  }
};

// dP' = V dO', dS', and dK += dS' Q.
template <class Row, class Block = WideBlock<Row>,
          class Dq = WideDq<Row, Block::kValueDqCols, Block::kDqCols - Block::kValueDqCols>>
class WideKeyMath : WideGroup<Row, Row::kHeadDim, Dq> {
  using Group = WideGroup<Row, Row::kHeadDim, Dq>;
  using Group::dout_ring_, Group::dq_, Group::dq_done_ring_, Group::items_, Group::k_ring_,
      Group::lane_, Group::params_, Group::q_ring_, Group::shared_, Group::sum_, Group::warp_,
      Group::weights_ring_;
  using PackedScores = typename Group::PackedScores;

 public:
  using Group::Group;

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      sum_.clear();
      BackwardWalk walk = items_.current().walk;
      if (!walk.done()) {
        dq_.begin_item(items_.current());
        v_ring_.wait_full();
        k_ring_.wait_full();
        for (; !walk.done(); walk.advance()) step(walk);
        v_ring_.release();
        this->compute_last_dq();
      }
      this->store_sum(params_.score.scale, shared_.store_stages[warp_], params_.dk, params_.dk_acc);
    }
  }

 private:
  // A block sends a step's dS only after both its groups have done the dQ of the step before. So
  // once that dS has come, the other stage is free in both blocks, and nobody needs to release it.
  FAE_DEVICE void step(BackwardWalk const& walk) {
    PackedScores dscores = compute_dscores(walk);
    if (dq_.is_owed()) {
      typename Dq::Terms terms;
      dq_.start(terms, lane_);
      write_dscores(dscores);
      this->start_key_sum(dscores, shared_.q[q_ring_.stage()]);
      dq_done_ring_.wait_full();
      dq_done_ring_.advance();
      finish_mmas<1>(terms);
      send_dscores();
      this->deliver(terms);
      finish_mmas<0>(sum_);
    } else {
      this->start_key_sum(dscores, shared_.q[q_ring_.stage()]);
      write_dscores(dscores);
      send_dscores();
      finish_mmas<0>(sum_);
    }
    q_ring_.release();
    dq_.owe(walk);
  }

  FAE_DEVICE PackedScores compute_dscores(BackwardWalk const& walk) {
    typename Group::Scores dprobs, weights;
    this->start_key_by_query(dprobs, shared_.v, shared_.dout[dout_ring_.wait_full()]);
    typename Group::Softmax softmax(params_, false);  // the value group computes P
    items_.current().place(softmax, params_, walk, Block::first_key(warp_), false);
    auto const delta = shared_.stats[q_ring_.wait_full()].template delta_of<Row::kTileQ>(0, lane_);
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

  Cursor<1> v_ring_{shared_.v_ring};
};

}  // namespace fae::sm90
