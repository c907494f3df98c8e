// A consumer warpgroup of the one-CTA backward kernel. It runs the main loop for 64 of the work
// tile's keys, and keeps their dK and dV in registers throughout. kernel.cuh draws one step.
#pragma once

#include "kernels/sm90/backward/one_cta/softmax.cuh"

namespace fae::sm90 {

template <class Cfg>
class BackwardConsumer {
  using Config = BackwardConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using Operands = ProbsAndDScores<Cfg>;
  using PackedScores = PackedFragment<Cfg::kTileQ>;
  using Dq = Fragment<Config::kDqCols>;
  static constexpr DType kDType = Cfg::kDType;

 public:
  // `warp` counts the warps of both consumers, from 0 to 7.
  FAE_DEVICE BackwardConsumer(BackwardParams const& params, typename Config::SharedStorage& shared,
                              int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        warpgroup_(floor_div(warp, kWarpgroupWarps)) {}

  FAE_DEVICE void run() {
    for (; work_tiles_.next(); work_tiles_.release_current()) {
      dk_.clear();
      dv_.clear();
      Loop loop = work_tiles_.current().loop;
      step_mask_ = work_tiles_.current().step_mask(warpgroup_);
      dq_writers_ = work_tiles_.current().dq_writers;
      bool const has_steps = !loop.done();
      if (has_steps) mainloop(loop);
      if (!Config::kDefersLastDq || !has_steps) flush_dq();
      store_dkv();
    }
    if (Config::kDefersLastDq) flush_dq();
  }

 private:
  // A step's dQ is computed during the next step, when the other consumer's dS is ready. This is
  // what must be remembered until then.
  struct PendingDq {
    bool exists = false;
    bool stores;  // these two as in DqWriters
    bool finishes;
    bool ends_work_tile;  // the work tile's last dQ, which frees its K
  };

  FAE_DEVICE void mainloop(Loop& loop) {
    k_pipeline_.wait_full();
    v_pipeline_.wait_full();
    for (; !loop.done(); loop.advance()) {
      int const tile = loop.q_tile();
      q_pipeline_.wait_full();
      step_mask_.is_visible(loop) ? step(loop) : skip_step(loop);
      q_pipeline_.release();
      pending_dq_ = {true, dq_writers_.stores(tile), dq_writers_.finishes(tile),
                     loop.steps_left() == 1};
    }
    k_pipeline_.advance();
  }

  FAE_DEVICE void step(Loop const& loop) {
    Operands operands(params_, shared_, {k_pipeline_.stage(), q_pipeline_.stage()}, lane_);
    operands.start(warpgroup_ * kWarpgroupRows, [&](auto& softmax) {
      bool const needs_mask = step_mask_.needs_mask(loop);
      work_tiles_.current().place(softmax, params_, loop, first_key(), needs_mask);
      if constexpr (Cfg::kBiasStages > 0) {
        softmax.set_bias({shared_.bias[q_pipeline_.stage()].read_transposed(first_key(), lane_)});
      }
    });
    v_pipeline_.release_if(loop.steps_left() == 1);
    if (!pending_dq_.exists) {
      operands.finish();
      issue_dv_dk(operands);
      write_dscores(operands.dscores);
      publish_dscores();
      wgmma_wait<0>(dk_, dv_);
    } else {
      Dq dq;
      issue_dq(dq);
      operands.finish();
      write_dscores(operands.dscores);
      issue_dv_dk(operands);
      epilogue_pipeline_.wait_empty();
      wgmma_wait<2>(dq);
      publish_dscores();
      stage_dq(dq);
      if (Config::kDefersLastDq) dq_k_pipeline_.release_if(pending_dq_.ends_work_tile);
      wgmma_wait<0>(dk_, dv_);
    }
  }

  // For a query tile that sees none of this consumer's keys. Its dS is zero, but the other
  // consumer's need not be, so this one still computes its part of dQ.
  FAE_DEVICE void skip_step(Loop const& loop) {
    v_pipeline_.release_if(loop.steps_left() == 1);
    if (!pending_dq_.exists) {
      write_dscores({});
      publish_dscores();
    } else {
      Dq dq;
      issue_dq(dq);
      write_dscores({});
      wgmma_wait<0>(dq);
      publish_dscores();
      if (Config::kDefersLastDq) dq_k_pipeline_.release_if(pending_dq_.ends_work_tile);
      epilogue_pipeline_.wait_empty();
      stage_dq(dq);
    }
  }

  // Computes the pending dQ when no step follows that would do so.
  FAE_DEVICE void flush_dq() {
    if (!pending_dq_.exists) return;
    Dq dq;
    issue_dq(dq);
    wgmma_wait<0>(dq);
    dq_k_pipeline_.release();
    epilogue_pipeline_.wait_empty();
    stage_dq(dq);
    pending_dq_.exists = false;
  }

  // dV += P' dO and dK += dS' Q
  FAE_DEVICE void issue_dv_dk(Operands& operands) {
    issue_dkv<kDType>(dv_, operands.probs, dout_tile());
    issue_dkv<kDType>(dk_, operands.dscores, q_tile());
  }

  // A consumer publishes a step's dS only after it has finished its dQ of the step before. So one
  // named barrier tells the other consumer both that it may read this stage of dS, and that it may
  // overwrite the other stage.
  static FAE_DEVICE NamedBarrier dscores_barrier(int reader, int stage) {
    return {1 + 2 * reader + stage, Config::kConsumers * kWarpgroupThreads};
  }

  FAE_DEVICE void write_dscores(PackedScores const& dscores) {
    shared_.dscores[published_stage_ ^ 1].write(dscores, first_key(), 0, lane_);
  }

  FAE_DEVICE void publish_dscores() {
    published_stage_ ^= 1;
    fence_async_proxy();
    dscores_barrier(warpgroup_ ^ 1, published_stage_).arrive();
  }

  // dQ = dS K, over the keys of both consumers.
  FAE_DEVICE void issue_dq(Dq& dq) {
    auto const& dscores = shared_.dscores[published_stage_];
    auto const& keys = shared_.k[dq_k_pipeline_.stage()];
    dscores_barrier(warpgroup_, published_stage_).sync();
    issue_ds_k<kDType>(Accumulate::no, dq, dscores, keys, Config::dq_coord(warpgroup_));
  }

  // Passes dQ to the epilogue warp, in a stage that the caller has waited for. The last writer of a
  // dQ tile adds the other key tiles' sum, and passes the finished 16-bit values.
  FAE_DEVICE void stage_dq(Dq& dq) {
    auto& slab =
        shared_.epilogue_stages[epilogue_pipeline_.stage()][warpgroup_].dq[warp_ % kWarpgroupWarps];
    if (!pending_dq_.finishes) {
      store_blocks(dq, slab.sum, lane_);
    } else {
      if (!pending_dq_.stores) {
        dq_acc_pipeline_.wait_full();
        dq_acc_pipeline_.advance();
        Dq others;
        load_blocks(others, slab.sum, lane_);
#pragma unroll
        for (int i = 0; i < Dq::kSize; ++i) dq[i] += others[i];
        __syncwarp();
      }
      slab.finished.write(scaled(dq, params_.score.scale), 0, 0, lane_);
    }
    epilogue_pipeline_.publish();
  }

  FAE_DEVICE void store_dkv() {
    if (params_.schedule.splits > 1) {
      work_tiles_.current().store_partial(dk_, params_.dk_acc, first_key());
      work_tiles_.current().store_partial(dv_, params_.dv_acc, first_key());
    } else {
      stage_dkv();
    }
  }

  FAE_DEVICE void stage_dkv() {
    auto const write = [&](auto& tile, auto const& sum, float scale) {
      tile.write(scaled(sum, scale), first_key() % kWarpgroupRows, 0, lane_);
    };
    Config::pass_dkv(
        [&]() -> auto& {
          return shared_.epilogue_stages[epilogue_pipeline_.wait_empty()][warpgroup_];
        },
        [&](auto& tile) { write(tile, dk_, params_.score.scale); },
        [&](auto& tile) { write(tile, dv_, params_.dropout.keep_scale); },
        [&] { epilogue_pipeline_.publish(); });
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
  int const warpgroup_;
  int const lane_ = kept_lane_index();
  WorkConsumer<typename Config::WorkInfo> work_tiles_{shared_.work_pipeline};
  PipelineState<Cfg::kKStages> k_pipeline_{shared_.k_pipeline};     // at the K of this step
  PipelineState<Cfg::kKStages> dq_k_pipeline_{shared_.k_pipeline};  // at that of the pending dQ
  PipelineState<1> v_pipeline_{shared_.v_pipeline};
  PipelineState<Cfg::kQStages> q_pipeline_{shared_.q_pipeline};
  PipelineState<Cfg::kOutStages> epilogue_pipeline_{shared_.epilogue_pipeline[warpgroup_]};
  PipelineState<Cfg::kOutStages> dq_acc_pipeline_{shared_.dq_acc_pipeline[warpgroup_]};
  typename Config::WorkInfo::HalfMask step_mask_;
  DqWriters dq_writers_;
  PendingDq pending_dq_;
  int published_stage_ = 0;

  Fragment<Cfg::kHeadDim> dk_;
  Fragment<Cfg::kHeadDimV> dv_;
};

}  // namespace fae::sm90
