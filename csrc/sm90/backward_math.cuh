// A backward math warpgroup. It keeps its share of dK and dV in registers for a whole item.
#pragma once

#include "sm90/backward_block.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardMath {
  using Block = BackwardBlock<Row>;
  using ScoreShare = typename Block::ScoreShare;
  using DqShare = typename Block::DqShare;
  using DkShare = typename Block::DkShare;
  using DvShare = typename Block::DvShare;
  using ScoreTile = typename Block::ScoreTile;
  using Scores = Fragment<ScoreShare::kCols>;
  using PackedScores = PackedFragment<ScoreShare::kCols>;
  static constexpr DType kDType = Row::kDType;
  static constexpr bool kOwnKeys = Block::kOwnKeys;
  // Whether P and delta fit in registers beside S and dP.
  static constexpr bool kRoomy = ScoreShare::kCols <= 64;
  static constexpr bool kEarlyDv = kOwnKeys && kRoomy;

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
        dout_ring_(shared.dout_ring),
        out_ring_(shared.out_ring[group_]) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      dv_.clear();
      BackwardWalk walk = items_.current().walk;
      if (!walk.done()) {
        uncut_ = items_.current().uncut[group_];
        v_ring_.wait_full();
        k_ring_.wait_full();
        do {
          step(walk);
          walk.advance();
        } while (!walk.done());
      }
      store<DvShare>(dv_, params_.dropout.keep_scale, &Block::Outbox::dv, params_.dv,
                     params_.dv_acc);
      store<DkShare>(dk_, params_.score.scale, &Block::Outbox::dk, params_.dk, params_.dk_acc);
    }
  }

 private:
  // A load from shared memory takes some 400 clocks while MMAs run, so the statistics are asked for
  // well before their use.
  FAE_DEVICE void step(BackwardWalk const& walk) {
    Work const& work = items_.current().work;
    Corner const mine = ScoreShare::of_warp(warp_);
    SoftmaxGradient<kDType, Row::kPath, ScoreShare::kCols> const softmax(
        params_, Mask(params_.window, work.sequence), work.sequence.batch, walk.head(),
        {work.tile * Row::kTileKv + mine.row, walk.q_tile() * Row::kTileQ + mine.col},
        shared_.stats[q_ring_.wait_full()], mine.col, !uncut_.contains(walk.q_tile()));
    auto const lse = softmax.lse();
    Scores scores, dprobs;
    start_scores(scores);
    dout_ring_.wait_full();
    start_dprobs(dprobs);

    finish_mmas<1>(scores);
    PackedScores probs = softmax.probabilities(scores, lse);
    auto const early_delta = softmax.delta();
    if constexpr (kEarlyDv) {
      start_dv(probs);
    } else if constexpr (kOwnKeys) {
      compute_now(probs);
    } else {
      probs_tile().write(probs, mine.row, mine.col);
    }

    finish_mmas<kEarlyDv ? 1 : 0>(dprobs);
    if (walk.on_last_step()) v_ring_.release();
    PackedScores dscores =
        softmax.score_gradient(scores, dprobs, kRoomy ? early_delta : softmax.delta());
    dscores_tile().write(dscores, mine.row, mine.col);
    if constexpr (!kOwnKeys) exchange_scores();
    if constexpr (!kEarlyDv) start_dv(probs);
    start_dk(dscores);
    if constexpr (kOwnKeys) exchange_scores();

    Fragment<DqShare::kCols> dq;
    start_dq(dq);
    finish_mmas<0>(dq, dk_, dv_);
    if (walk.on_last_step()) k_ring_.release();
    hand_over(dq);
    score_stage_ ^= 1;
  }

  FAE_DEVICE void exchange_scores() const {
    fence_async_proxy();
    NamedBarrier{1, Block::kMathGroups * kGroupThreads}.sync();
  }

  // S' = K Q' and dP' = V dO'
  FAE_DEVICE void start_scores(Scores& scores) { start_key_by_query(scores, k_tile(), q_tile()); }
  FAE_DEVICE void start_dprobs(Scores& dprobs) {
    start_key_by_query(dprobs, v_tile(), dout_tile());
  }

  template <class KeyTile, class QueryTile>
  FAE_DEVICE void start_key_by_query(Scores& result, KeyTile const& keys,
                                     QueryTile const& queries) {
    Corner const ours = ScoreShare::of_group(group_);
    start_mmas<kDType>(Into::fresh, result,
                       keys.template operand<Sum::over_cols, kGroupRows>(ours.row),
                       queries.template operand<Sum::over_cols, ScoreShare::kCols>(ours.col));
  }

  // dV += P' dO and dK += dS' Q
  FAE_DEVICE void start_dv(PackedScores& probs) {
    start_key_sum<DvShare>(dv_, probs, probs_tile(), dout_tile());
  }
  FAE_DEVICE void start_dk(PackedScores& dscores) {
    start_key_sum<DkShare>(dk_, dscores, dscores_tile(), q_tile());
  }

  template <class Share, class QueryTile>
  FAE_DEVICE void start_key_sum(Fragment<Share::kCols>& sum, PackedScores& own,
                                ScoreTile const& exchanged, QueryTile const& queries) {
    auto const right =
        queries.template operand<Sum::over_rows, Share::kCols>(0, Share::of_group(group_).col);
    if constexpr (kOwnKeys) {
      start_mmas<kDType>(Into::sum, sum, own, right);
    } else {
      start_mmas<kDType>(Into::sum, sum, exchanged.template operand<Sum::over_cols, kGroupRows>(),
                         right);
    }
  }

  // dQ = dS K
  FAE_DEVICE void start_dq(Fragment<DqShare::kCols>& dq) {
    Corner const ours = DqShare::of_group(group_);
    start_mmas<kDType>(Into::fresh, dq,
                       dscores_tile().template operand<Sum::over_rows, kGroupRows>(0, ours.row),
                       k_tile().template operand<Sum::over_rows, DqShare::kCols>(0, ours.col));
  }

  // Gives dQ to the storing warp, and ends the step.
  FAE_DEVICE void hand_over(Fragment<DqShare::kCols> const& dq) {
    if constexpr (Block::kHasOutbox) {
      q_ring_.release();
      dout_ring_.release();
    } else {
      NamedBarrier{2 + group_, kGroupThreads}.sync();  // every warp has read its Q and dO
      q_ring_.advance();                               // the storing warps release them
      dout_ring_.advance();
    }
    store_blocks(dq, shared_.dq_slab(out_ring_.wait_empty(), group_, warp_ % kGroupWarps));
    out_ring_.publish();
  }

  template <class Share, class OutTile>
  FAE_DEVICE void store(Fragment<Share::kCols> const& sum, float scale,
                        OutTile Block::Outbox::* tile, Rows const& to, Accumulator const& parts) {
    Work const& work = items_.current().work;
    Sequence const& sequence = work.sequence;
    Corner corner = Share::of_warp(warp_);
    corner.row += work.tile * Row::kTileKv;
    if (params_.schedule.splits > 1) {
      int const slab = parts.first_slab(sequence.batch, sequence.k.start) +
                       div_down(corner.row, Accumulator::kSlabRows);
      if (corner.row < sequence.k.len) {
        store_blocks(sum,
                     parts.slab(work.head, slab, work.split) + corner.col * Accumulator::kSlabRows);
      }
    } else if constexpr (Block::kHasOutbox) {
      (shared_.outbox[out_ring_.wait_empty()][group_].*tile)
          .write(pack<kDType>(sum, {scale, scale}), warp_ % kGroupWarps * 16, 0);
      out_ring_.publish();
    } else {
      // No group still reads the dS stage that comes next, and this part of it is the warp's own.
      Corner const mine = ScoreShare::of_warp(warp_);
      auto* stage = reinterpret_cast<StoreStage<4>*>(dscores_tile().values +
                                                     ScoreTile::offset(mine.row, mine.col));
      store_rows<kDType>(sum, {scale, scale}, *stage, to, sequence.batch, sequence.k, work.head,
                         corner);
    }
    __syncwarp();
  }

  FAE_DEVICE auto const& v_tile() const { return shared_.v[v_ring_.stage()]; }
  FAE_DEVICE auto const& k_tile() const { return shared_.k[k_ring_.stage()]; }
  FAE_DEVICE auto const& q_tile() const { return shared_.q[q_ring_.stage()]; }
  FAE_DEVICE auto const& dout_tile() const { return shared_.dout[dout_ring_.stage()]; }
  FAE_DEVICE ScoreTile& dscores_tile() const { return shared_.scores[score_stage_][0]; }
  FAE_DEVICE ScoreTile& probs_tile() const { return shared_.scores[score_stage_][!kOwnKeys]; }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<Row::kVStages> v_ring_;
  Cursor<Row::kQStages> q_ring_;
  Cursor<Row::kQStages> dout_ring_;
  Cursor<Block::kOutStages> out_ring_;
  Range uncut_;
  int score_stage_ = 0;

  Fragment<DkShare::kCols> dk_;
  Fragment<DvShare::kCols> dv_;
};

}  // namespace fae::sm90
