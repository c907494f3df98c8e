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
  static constexpr bool kEarlyDv = Row::kEarlyDv;
  static_assert(Block::kOwnKeys || !(kEarlyDv || Row::kVInRegisters));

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
        dq_ring_(shared.dq_ring[group_]) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      dv_.clear();
      BackwardWalk walk = items_.current().walk;
      if (!walk.done()) {
        v_ring_.wait_full();
        if constexpr (Row::kVInRegisters) {
          v_ = shared_.v[v_ring_.stage()].read(ScoreShare::of_warp(warp_).row);
          v_ring_.release();
        }
        k_ring_.wait_full();
        do {
          step(walk);
          walk.advance();
        } while (!walk.done());
      }
      store<DvShare>(dv_, params_.dv, params_.dv_acc, params_.dropout.keep_scale);
      store<DkShare>(dk_, params_.dk, params_.dk_acc, params_.score.scale);
    }
  }

 private:
  // Each stretch of arithmetic has an MMA of this group running beside it.
  FAE_DEVICE void step(BackwardWalk const& walk) {
    Work const& work = items_.current().work;
    auto const& stats = shared_.stats[q_ring_.wait_full()];
    Scores scores, dprobs;
    start_scores(scores, dprobs);

    Mask const mask(params_.window, work.sequence);
    Corner const mine = ScoreShare::of_warp(warp_);
    SoftmaxGradient<kDType, Row::kPath, ScoreShare::kCols> const softmax(
        params_, mask, work.sequence.batch, walk.head(),
        {work.tile * Row::kTileKv + mine.row, walk.q_tile() * Row::kTileQ + mine.col}, mine.col);
    bool const cut = !items_.current().uncut[group_].contains(walk.q_tile());

    finish_mmas<1>(scores);
    PackedScores probs = softmax.probabilities(scores, stats, cut);
    if constexpr (kEarlyDv) start_dv(probs);
    if constexpr (!Block::kOwnKeys) probs_tile().write(probs, mine.row, mine.col);

    finish_mmas<kEarlyDv ? 1 : 0>(dprobs);
    if (!Row::kVInRegisters && walk.on_last_step()) v_ring_.release();
    PackedScores dscores = softmax.score_gradient(scores, dprobs, stats);
    dscores_tile().write(dscores, mine.row, mine.col);
    if constexpr (Block::kOwnKeys && !kEarlyDv) start_dv(probs);
    publish_to_async_proxy();
    NamedBarrier{1, Block::kMathGroups * kGroupThreads}.sync();

    Fragment<DqShare::kCols> dq;
    start_dq(dq);
    if constexpr (!Block::kOwnKeys) start_dv(probs);
    start_dk(dscores);
    finish_mmas<Block::kOwnKeys ? 1 : 2>(dq);
    if (walk.on_last_step()) k_ring_.release();
    hand_over(dq);
    score_stage_ ^= 1;
  }

  // S' = K Q' and dP' = V dO'
  FAE_DEVICE void start_scores(Scores& scores, Scores& dprobs) {
    Corner const ours = ScoreShare::of_group(group_);
    start_mmas<kDType, Into::fresh>(
        scores, k_tile().template operand<Sum::over_cols, kGroupRows>(ours.row),
        q_tile().template operand<Sum::over_cols, ScoreShare::kCols>(ours.col));
    auto const dout = dout_tile().template operand<Sum::over_cols, ScoreShare::kCols>(ours.col);
    if constexpr (Row::kVInRegisters) {
      start_mmas<kDType, Into::fresh>(dprobs, v_, dout);
    } else {
      auto const& v = shared_.v[v_ring_.stage()];
      start_mmas<kDType, Into::fresh>(
          dprobs, v.template operand<Sum::over_cols, kGroupRows>(ours.row), dout);
    }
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
    if constexpr (Block::kOwnKeys) {
      start_mmas<kDType, Into::sum>(sum, own, right);
    } else {
      start_mmas<kDType, Into::sum>(sum, exchanged.template operand<Sum::over_cols, kGroupRows>(),
                                    right);
    }
  }

  // dQ = dS K
  FAE_DEVICE void start_dq(Fragment<DqShare::kCols>& dq) {
    Corner const ours = DqShare::of_group(group_);
    start_mmas<kDType, Into::fresh>(
        dq, dscores_tile().template operand<Sum::over_rows, kGroupRows>(0, ours.row),
        k_tile().template operand<Sum::over_rows, DqShare::kCols>(0, ours.col));
  }

  // Gives dQ to the warp that adds it to global memory, and ends the step.
  FAE_DEVICE void hand_over(Fragment<DqShare::kCols> const& dq) {
    if constexpr (Block::kDqOverwrites) {
      finish_mmas<0>(dk_, dv_);
      NamedBarrier{2 + group_, kGroupThreads}.sync();  // every warp has read its Q and dO
    }
    store_blocks(dq, shared_.dq_slab(warp_, dq_ring_.wait_empty()));
    publish_to_async_proxy();
    dq_ring_.publish();
    if constexpr (Block::kDqOverwrites) {
      q_ring_.advance();  // the adding warps release this stage
    } else {
      finish_mmas<0>(dk_, dv_);
      q_ring_.release();
    }
  }

  template <class Share>
  FAE_DEVICE void store(Fragment<Share::kCols> const& sum, Rows const& to, Accumulator const& parts,
                        float scale) {
    Work const& work = items_.current().work;
    Sequence const& sequence = work.sequence;
    Corner corner = Share::of_warp(warp_);
    corner.row += work.tile * Row::kTileKv;
    if (corner.row >= sequence.k.len) return;
    if (params_.schedule.splits > 1) {
      int const slab = parts.first_slab(sequence.batch, sequence.k.start) +
                       div_down(corner.row, Accumulator::kSlabRows);
      store_blocks(sum,
                   parts.slab(work.head, slab, work.split) + corner.col * Accumulator::kSlabRows);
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

  FAE_DEVICE auto const& k_tile() const { return shared_.k[k_ring_.stage()]; }
  FAE_DEVICE auto const& q_tile() const { return shared_.q[q_ring_.stage()]; }
  FAE_DEVICE auto const& dout_tile() const { return shared_.dout[q_ring_.stage()]; }
  FAE_DEVICE ScoreTile& dscores_tile() const { return shared_.scores[score_stage_][0]; }
  FAE_DEVICE ScoreTile& probs_tile() const {
    return shared_.scores[score_stage_][!Block::kOwnKeys];
  }

  BackwardParams const& params_;
  typename Block::Shared& shared_;
  int const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<Row::kVStages> v_ring_;
  Cursor<Row::kQStages> q_ring_;
  Cursor<Block::kDqStages> dq_ring_;
  int score_stage_ = 0;

  PackedFragment<Row::kHeadDimV> v_;  // only if kVInRegisters
  Fragment<DkShare::kCols> dk_;
  Fragment<DvShare::kCols> dv_;
};

}  // namespace fae::sm90
