// A backward math warpgroup. It keeps dK and dV of its 64 keys in registers for a whole item.
#pragma once

#include "sm90/backward_block.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardMath {
  using Block = BackwardBlock<Row>;
  using Scores = Fragment<Row::kTileQ>;
  using PackedScores = PackedFragment<Row::kTileQ>;
  using Dq = Fragment<Block::kDqCols>;
  static constexpr DType kDType = Row::kDType;
  static constexpr int kNoTile = -1;

  struct Factors {
    PackedScores probs;    // of dV
    PackedScores dscores;  // of dK and dQ
  };

 public:
  // `warp` counts the math warps.
  FAE_DEVICE BackwardMath(BackwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed),
        k_ring_(shared.k_ring),
        v_ring_(shared.v_ring),
        q_ring_(shared.q_ring),
        out_ring_(shared.out_ring[group_]),
        sum_ring_(shared.sum_ring[group_]) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      dv_.clear();
      BackwardWalk walk = items_.current().walk;
      uncut_ = items_.current().uncut[group_];
      dq_ends_ = items_.current().dq_ends;
      int owed_tile = kNoTile;
      if (!walk.done()) k_ring_.wait_full();
      v_ring_.wait_full();
      for (; !walk.done(); walk.advance()) {
        step(walk, owed_tile);
        owed_tile = walk.q_tile();
      }
      store_dv();
      if (owed_tile != kNoTile) compute_last_dq(owed_tile);
      store_dk();
    }
  }

 private:
  // `owed_tile` is the query tile of the step before, whose dQ is computed now.
  FAE_DEVICE void step(BackwardWalk const& walk, int owed_tile) {
    q_ring_.wait_full();
    Factors factors = differentiate_softmax(walk);
    if (owed_tile == kNoTile) {
      start_key_sums(factors);
      write_dscores(factors.dscores);
      publish_dscores();
      finish_mmas<0>(dk_, dv_);
    } else {
      Dq dq;
      start_dq(dq);
      write_dscores(factors.dscores);
      start_key_sums(factors);
      out_ring_.wait_empty();
      finish_mmas<2>(dq);
      publish_dscores();
      hand_over(dq, owed_tile);
      finish_mmas<0>(dk_, dv_);
    }
    q_ring_.release();
  }

  FAE_DEVICE void compute_last_dq(int q_tile) {
    Dq dq;
    start_dq(dq);
    out_ring_.wait_empty();
    finish_mmas<0>(dq);
    k_ring_.release();
    hand_over(dq, q_tile);
  }

  FAE_DEVICE Factors differentiate_softmax(BackwardWalk const& walk) {
    auto const& stats = shared_.stats[q_ring_.stage()];
    constexpr bool kRoomForLse =
        Row::kTileQ <= 64;  // in the registers, while the mask is worked out
    PerQuery<Row::kTileQ> lse;
    if constexpr (kRoomForLse) lse = stats.template lse_of<Row::kTileQ>(0, lane_);
    typename Block::Item::Softmax softmax(params_, stats.has_large_lse);
    Scores scores, dprobs;
    start_key_by_query(scores, shared_.k[k_ring_.stage()], q_tile());  // S' = K Q'
    start_key_by_query(dprobs, shared_.v, dout_tile());                // dP' = V dO'
    items_.current().place(softmax, params_, walk, first_key(), !uncut_.contains(walk.q_tile()));
    if constexpr (!kRoomForLse) lse = stats.template lse_of<Row::kTileQ>(0, lane_);
    finish_mmas<1>(scores);
    PackedScores const probs = softmax.probabilities(scores, lse);
    auto const delta = stats.template delta_of<Row::kTileQ>(0, lane_);
    finish_mmas<0>(dprobs);
    return {probs, softmax.score_gradient(scores, dprobs, delta)};
  }

  template <class KeyTile, class QueryTile>
  FAE_DEVICE void start_key_by_query(Scores& result, KeyTile const& keys,
                                     QueryTile const& queries) {
    start_mmas<kDType>(Into::fresh, result,
                       keys.template operand<Sum::over_cols, kGroupRows>(group_ * kGroupRows),
                       queries.template operand<Sum::over_cols, Row::kTileQ>());
  }

  // dV += P' dO and dK += dS' Q
  FAE_DEVICE void start_key_sums(Factors& factors) {
    start_mmas<kDType>(Into::sum, dv_, factors.probs,
                       dout_tile().template operand<Sum::over_rows, Row::kHeadDimV>());
    start_mmas<kDType>(Into::sum, dk_, factors.dscores,
                       q_tile().template operand<Sum::over_rows, Row::kHeadDim>());
  }

  // A group publishes a step's dS only after its dQ of the step before. So the same barrier tells
  // the other group that it may read this stage of dS, and that it may overwrite the other.
  static FAE_DEVICE NamedBarrier dscores_barrier(int reader, int stage) {
    return {1 + 2 * reader + stage, Block::kMathGroups * kGroupThreads};
  }

  FAE_DEVICE void write_dscores(PackedScores const& dscores) {
    shared_.dscores[published_stage_ ^ 1].write(dscores, first_key(), 0, lane_);
  }

  FAE_DEVICE void publish_dscores() {
    published_stage_ ^= 1;
    fence_async_proxy();
    dscores_barrier(group_ ^ 1, published_stage_).arrive();
  }

  // dQ = dS K, over the keys of both groups.
  FAE_DEVICE void start_dq(Dq& dq) {
    Corner const ours = Block::dq_corner(group_);
    auto const& dscores = shared_.dscores[published_stage_];
    auto const& keys = shared_.k[k_ring_.stage()];
    dscores_barrier(group_, published_stage_).sync();
    start_mmas<kDType>(Into::fresh, dq,
                       dscores.template operand<Sum::over_rows, kGroupRows>(0, ours.row),
                       keys.template operand<Sum::over_rows, Block::kDqCols>(0, ours.col));
  }

  FAE_DEVICE void hand_over(Dq& dq, int q_tile) {
    auto& slab = shared_.outbox[out_ring_.stage()][group_].dq[warp_ % kGroupWarps];
    if (!dq_ends_.finishes(q_tile)) {
      store_blocks(dq, slab.sum, lane_);
    } else {
      if (!dq_ends_.stores(q_tile)) {
        sum_ring_.wait_full();
        sum_ring_.advance();
        Dq others;
        load_blocks(others, slab.sum, lane_);
#pragma unroll
        for (int i = 0; i < Dq::kSize; ++i) dq[i] += others[i];
        __syncwarp();
      }
      slab.finished.write(scaled(dq, params_.score.scale), 0, 0);
    }
    out_ring_.publish();
  }

  // A warp's rows of V were read only by its own MMAs.
  FAE_DEVICE void store_dv() {
    if (params_.schedule.splits > 1) {
      items_.current().store_part(dv_, params_.dv_acc, first_key());
    } else {
      shared_.v.write(scaled(dv_, params_.dropout.keep_scale), first_key(), 0);
    }
    v_ring_.release();
  }

  FAE_DEVICE void store_dk() {
    if (params_.schedule.splits > 1) {
      items_.current().store_part(dk_, params_.dk_acc, first_key());
    } else {
      auto const packed = scaled(dk_, params_.score.scale);
      auto& tile = shared_.outbox[out_ring_.wait_empty()][group_].dk;
      tile.write(packed, first_key() % kGroupRows, 0);
      out_ring_.publish();
    }
  }

  template <int kCols>
  static FAE_DEVICE PackedFragment<kCols> scaled(Fragment<kCols> const& sum, float scale) {
    return pack<kDType>(sum, {scale, scale});
  }

  FAE_DEVICE unsigned first_key() const { return 16 * warp_; }  // in the tile
  FAE_DEVICE auto const& q_tile() const { return shared_.q[q_ring_.stage()]; }
  FAE_DEVICE auto const& dout_tile() const { return shared_.dout[q_ring_.stage()]; }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  int const lane_ = kept_lane_index();
  ItemFollower<typename Block::Item> items_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<1> v_ring_;
  Cursor<Row::kQStages> q_ring_;
  Cursor<Row::kOutStages> out_ring_;
  Cursor<1> sum_ring_;
  Range uncut_;
  DqEnds dq_ends_;
  int published_stage_ = 0;

  Fragment<Row::kHeadDim> dk_;
  Fragment<Row::kHeadDimV> dv_;
};

}  // namespace fae::sm90
