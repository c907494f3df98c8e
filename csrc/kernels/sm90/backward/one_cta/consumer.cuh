// A backward math warpgroup. It keeps dK and dV of its 64 keys in registers for a whole item.
#pragma once

#include "kernels/sm90/backward/one_cta/softmax.cuh"

namespace fae::sm90 {

template <class Cfg>
class BackwardConsumer {
  using Config = BackwardConfig<Cfg>;
  using Factors = ProbsAndDScores<Cfg>;
  using PackedScores = PackedFragment<Cfg::kTileQ>;
  using Dq = Fragment<Config::kDqCols>;
  static constexpr DType kDType = Cfg::kDType;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE BackwardConsumer(BackwardParams const& params, typename Config::SharedStorage& shared,
                              int warp)
      : params_(params), shared_(shared), warp_(warp), group_(floor_div(warp, kWarpgroupWarps)) {}

  FAE_DEVICE void run() {
    for (; items_.next(); items_.release_current()) {
      dk_.clear();
      dv_.clear();
      BackwardLoop walk = items_.current().walk;
      q_tiles_ = items_.current().q_tiles[group_];
      dq_ends_ = items_.current().dq_writers;
      bool const has_steps = !walk.done();
      if (has_steps) walk_queries(walk);
      if (!Config::kDqCrossesItems || !has_steps) flush_dq();
      store_key_sums();
    }
    if (Config::kDqCrossesItems) flush_dq();
  }

 private:
  // A step's dQ is computed in the next one.
  struct PendingDq {
    bool exists = false;
    bool stores;  // these two as in DqWriters
    bool finishes;
    bool ends_item;  // and so frees its K
  };

  FAE_DEVICE void walk_queries(BackwardLoop& walk) {
    k_pipeline_.wait_full();
    v_pipeline_.wait_full();
    for (; !walk.done(); walk.advance()) {
      int const tile = walk.q_tile();
      q_pipeline_.wait_full();
      q_tiles_.visible.contains(tile) ? step(walk) : skip_step(walk);
      q_pipeline_.release();
      pending_dq_ = {true, dq_ends_.stores(tile), dq_ends_.finishes(tile), walk.steps_left() == 1};
    }
    k_pipeline_.advance();
  }

  FAE_DEVICE void step(BackwardLoop const& walk) {
    Factors factors(params_, shared_, {k_pipeline_.stage(), q_pipeline_.stage()}, lane_);
    factors.start(group_ * kWarpgroupRows, [&](auto& softmax) {
      bool const cut = !q_tiles_.full_tiles.contains(walk.q_tile());
      items_.current().place(softmax, params_, walk, first_key(), cut);
    });
    v_pipeline_.release_if(walk.steps_left() == 1);
    if (!pending_dq_.exists) {
      factors.finish();
      start_key_sums(factors);
      write_dscores(factors.dscores);
      publish_dscores();
      wgmma_wait<0>(dk_, dv_);
    } else {
      Dq dq;
      start_dq(dq);
      factors.finish();
      write_dscores(factors.dscores);
      start_key_sums(factors);
      out_pipeline_.wait_empty();
      wgmma_wait<2>(dq);
      publish_dscores();
      hand_over(dq);
      if (Config::kDqCrossesItems) dq_k_pipeline_.release_if(pending_dq_.ends_item);
      wgmma_wait<0>(dk_, dv_);
    }
  }

  // For queries that see none of the group's keys.
  FAE_DEVICE void skip_step(BackwardLoop const& walk) {
    v_pipeline_.release_if(walk.steps_left() == 1);
    if (!pending_dq_.exists) {
      write_dscores({});
      publish_dscores();
    } else {
      Dq dq;
      start_dq(dq);
      write_dscores({});
      wgmma_wait<0>(dq);
      publish_dscores();
      if (Config::kDqCrossesItems) dq_k_pipeline_.release_if(pending_dq_.ends_item);
      out_pipeline_.wait_empty();
      hand_over(dq);
    }
  }

  // An item's last dQ, if no step follows.
  FAE_DEVICE void flush_dq() {
    if (!pending_dq_.exists) return;
    Dq dq;
    start_dq(dq);
    wgmma_wait<0>(dq);
    dq_k_pipeline_.release();
    out_pipeline_.wait_empty();
    hand_over(dq);
    pending_dq_.exists = false;
  }

  // dV += P' dO and dK += dS' Q
  FAE_DEVICE void start_key_sums(Factors& factors) {
    issue_dkv<kDType>(dv_, factors.probs, dout_tile());
    issue_dkv<kDType>(dk_, factors.dscores, q_tile());
  }

  // A group publishes a step's dS only after its dQ of the step before. So the same barrier tells
  // the other group that it may read this stage of dS, and that it may overwrite the other.
  static FAE_DEVICE NamedBarrier dscores_barrier(int reader, int stage) {
    return {1 + 2 * reader + stage, Config::kConsumers * kWarpgroupThreads};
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
    auto const& keys = shared_.k[dq_k_pipeline_.stage()];
    dscores_barrier(group_, published_stage_).sync();
    start_dq_terms<kDType>(Accumulate::no, dq, dscores, keys, Config::dq_coord(group_));
  }

  FAE_DEVICE void hand_over(Dq& dq) {
    auto& slab = shared_.outbox[out_pipeline_.stage()][group_].dq[warp_ % kWarpgroupWarps];
    if (!pending_dq_.finishes) {
      store_blocks(dq, slab.sum, lane_);
    } else {
      if (!pending_dq_.stores) {
        sum_pipeline_.wait_full();
        sum_pipeline_.advance();
        Dq others;
        load_blocks(others, slab.sum, lane_);
#pragma unroll
        for (int i = 0; i < Dq::kSize; ++i) dq[i] += others[i];
        __syncwarp();
      }
      slab.finished.write(scaled(dq, params_.score.scale), 0, 0, lane_);
    }
    out_pipeline_.publish();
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
      tile.write(scaled(sum, scale), first_key() % kWarpgroupRows, 0, lane_);
    };
    Config::pass_key_sums(
        [&]() -> auto& { return shared_.outbox[out_pipeline_.wait_empty()][group_]; },
        [&](auto& tile) { write(tile, dk_, params_.score.scale); },
        [&](auto& tile) { write(tile, dv_, params_.dropout.keep_scale); },
        [&] { out_pipeline_.publish(); });
  }

  template <int kCols>
  static FAE_DEVICE PackedFragment<kCols> scaled(Fragment<kCols> const& sum, float scale) {
    return pack<kDType>(sum, {scale, scale});
  }

  FAE_DEVICE unsigned first_key() const { return 16 * warp_; }  // in the tile
  FAE_DEVICE auto const& q_tile() const { return shared_.q[q_pipeline_.stage()]; }
  FAE_DEVICE auto const& dout_tile() const { return shared_.dout[q_pipeline_.stage()]; }

  BackwardParams const& params_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const group_;
  int const lane_ = kept_lane_index();
  WorkConsumer<typename Config::WorkInfo> items_{shared_.work_pipeline};
  PipelineState<Cfg::kKStages> k_pipeline_{shared_.k_pipeline};     // at the K of this step
  PipelineState<Cfg::kKStages> dq_k_pipeline_{shared_.k_pipeline};  // at that of the owed dQ
  PipelineState<1> v_pipeline_{shared_.v_pipeline};
  PipelineState<Cfg::kQStages> q_pipeline_{shared_.q_pipeline};
  PipelineState<Cfg::kOutStages> out_pipeline_{shared_.out_pipeline[group_]};
  PipelineState<Cfg::kOutStages> sum_pipeline_{shared_.sum_pipeline[group_]};
  TileRanges q_tiles_;
  DqWriters dq_ends_;
  PendingDq pending_dq_;
  int published_stage_ = 0;

  Fragment<Cfg::kHeadDim> dk_;
  Fragment<Cfg::kHeadDimV> dv_;
};

}  // namespace fae::sm90
