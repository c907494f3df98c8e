// A backward math warpgroup. It keeps dK and dV of its 64 keys in registers for a whole item.
#pragma once

#include "kernels/sm90/backward/one_cta/softmax.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardMath {
  using Block = BackwardBlock<Row>;
  using Factors = BackwardFactors<Row>;
  using PackedScores = PackedFragment<Row::kTileQ>;
  using Dq = Fragment<Block::kDqCols>;
  static constexpr DType kDType = Row::kDType;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE BackwardMath(BackwardParams const& params, typename Block::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), group_(div_down(warp, kGroupWarps)) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      dv_.clear();
      BackwardWalk walk = items_.current().walk;
      q_tiles_ = items_.current().q_tiles[group_];
      dq_ends_ = items_.current().dq_ends;
      bool const has_steps = !walk.done();
      if (has_steps) walk_queries(walk);
      if (!Block::kDqCrossesItems || !has_steps) settle_dq();
      store_key_sums();
    }
    if (Block::kDqCrossesItems) settle_dq();
  }

 private:
  // A step's dQ is computed in the next one.
  struct OwedDq {
    bool exists = false;
    bool stores;  // these two as in DqEnds
    bool finishes;
    bool ends_item;  // and so frees its K
  };

  FAE_DEVICE void walk_queries(BackwardWalk& walk) {
    k_ring_.wait_full();
    v_ring_.wait_full();
    for (; !walk.done(); walk.advance()) {
      int const tile = walk.q_tile();
      q_ring_.wait_full();
      q_tiles_.visible.contains(tile) ? step(walk) : skip_step(walk);
      q_ring_.release();
      owed_ = {true, dq_ends_.stores(tile), dq_ends_.finishes(tile), walk.steps_left() == 1};
    }
    k_ring_.advance();
  }

  FAE_DEVICE void step(BackwardWalk const& walk) {
    Factors factors(params_, shared_, {k_ring_.stage(), q_ring_.stage()}, lane_);
    factors.start(group_ * kGroupRows, [&](auto& softmax) {
      bool const cut = !q_tiles_.uncut.contains(walk.q_tile());
      items_.current().place(softmax, params_, walk, first_key(), cut);
    });
    v_ring_.release_if(walk.steps_left() == 1);
    if (!owed_.exists) {
      factors.finish();
      start_key_sums(factors);
      write_dscores(factors.dscores);
      publish_dscores();
      finish_mmas<0>(dk_, dv_);
    } else {
      Dq dq;
      start_dq(dq);
      factors.finish();
      write_dscores(factors.dscores);
      start_key_sums(factors);
      out_ring_.wait_empty();
      finish_mmas<2>(dq);
      publish_dscores();
      hand_over(dq);
      if (Block::kDqCrossesItems) dq_k_ring_.release_if(owed_.ends_item);
      finish_mmas<0>(dk_, dv_);
    }
  }

  // For queries that see none of the group's keys.
  FAE_DEVICE void skip_step(BackwardWalk const& walk) {
    v_ring_.release_if(walk.steps_left() == 1);
    if (!owed_.exists) {
      write_dscores({});
      publish_dscores();
    } else {
      Dq dq;
      start_dq(dq);
      write_dscores({});
      finish_mmas<0>(dq);
      publish_dscores();
      if (Block::kDqCrossesItems) dq_k_ring_.release_if(owed_.ends_item);
      out_ring_.wait_empty();
      hand_over(dq);
    }
  }

  // An item's last dQ, if no step follows.
  FAE_DEVICE void settle_dq() {
    if (!owed_.exists) return;
    Dq dq;
    start_dq(dq);
    finish_mmas<0>(dq);
    dq_k_ring_.release();
    out_ring_.wait_empty();
    hand_over(dq);
    owed_.exists = false;
  }

  // dV += P' dO and dK += dS' Q
  FAE_DEVICE void start_key_sums(Factors& factors) {
    start_key_sum<kDType>(dv_, factors.probs, dout_tile());
    start_key_sum<kDType>(dk_, factors.dscores, q_tile());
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
    auto const& dscores = shared_.dscores[published_stage_];
    auto const& keys = shared_.k[dq_k_ring_.stage()];
    dscores_barrier(group_, published_stage_).sync();
    start_dq_terms<kDType>(Into::fresh, dq, dscores, keys, Block::dq_corner(group_));
  }

  FAE_DEVICE void hand_over(Dq& dq) {
    auto& slab = shared_.outbox[out_ring_.stage()][group_].dq[warp_ % kGroupWarps];
    if (!owed_.finishes) {
      store_blocks(dq, slab.sum, lane_);
    } else {
      if (!owed_.stores) {
        sum_ring_.wait_full();
        sum_ring_.advance();
        Dq others;
        load_blocks(others, slab.sum, lane_);
#pragma unroll
        for (int i = 0; i < Dq::kSize; ++i) dq[i] += others[i];
        __syncwarp();
      }
      slab.finished.write(scaled(dq, params_.score.scale), 0, 0, lane_);
    }
    out_ring_.publish();
  }

  FAE_DEVICE void store_key_sums() {
    if (params_.schedule.splits > 1) {
      items_.current().store_part(dk_, params_.dk_acc, first_key());
      items_.current().store_part(dv_, params_.dv_acc, first_key());
    } else {
      hand_over_key_sums();
    }
  }

  FAE_DEVICE void hand_over_key_sums() {
    auto const write = [&](auto& tile, auto const& sum, float scale) {
      tile.write(scaled(sum, scale), first_key() % kGroupRows, 0, lane_);
    };
    Block::pass_key_sums([&]() -> auto& { return shared_.outbox[out_ring_.wait_empty()][group_]; },
                         [&](auto& tile) { write(tile, dk_, params_.score.scale); },
                         [&](auto& tile) { write(tile, dv_, params_.dropout.keep_scale); },
                         [&] { out_ring_.publish(); });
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
  ItemFollower<typename Block::Item> items_{shared_.feed};
  Cursor<Row::kKStages> k_ring_{shared_.k_ring};     // at the K of this step
  Cursor<Row::kKStages> dq_k_ring_{shared_.k_ring};  // at that of the owed dQ
  Cursor<1> v_ring_{shared_.v_ring};
  Cursor<Row::kQStages> q_ring_{shared_.q_ring};
  Cursor<Row::kOutStages> out_ring_{shared_.out_ring[group_]};
  Cursor<Row::kOutStages> sum_ring_{shared_.sum_ring[group_]};
  TileRanges q_tiles_;
  DqEnds dq_ends_;
  OwedDq owed_;
  int published_stage_ = 0;

  Fragment<Row::kHeadDim> dk_;
  Fragment<Row::kHeadDimV> dv_;
};

}  // namespace fae::sm90
