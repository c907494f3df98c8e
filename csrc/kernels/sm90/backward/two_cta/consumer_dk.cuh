// The dK consumer warpgroup of the two-CTA backward kernel. It computes dP' = V dO', then dS' with
// the weights from the dV consumer, and dK += dS' Q. It keeps dK of the CTA's 64 keys in registers
// for a whole work tile, and sends each dS' to the other CTA.
#pragma once

#include "kernels/sm90/backward/two_cta/dq_reduce.cuh"

namespace fae::sm90 {

template <class Cfg>
class ConsumerDk {
  using Config = TwoCtaConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using Dq = DqReduce<Cfg, Config::kDqColsOfDv, Config::kDqCols - Config::kDqColsOfDv>;
  using PackedScores = PackedFragment<Cfg::kTileQ>;
  static constexpr DType kDType = Cfg::kDType;

 public:
  // `warp` counts within the warpgroup.
  FAE_DEVICE ConsumerDk(BackwardParams const& params, typename Config::SharedStorage& shared,
                        int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
    for (; work_tiles_.next(); work_tiles_.release_current()) {
      dk_.clear();
      Loop loop = item().loop;
      if (!loop.done()) {
        dq_.begin_work_tile(item());
        v_pipeline_.wait_full();
        k_pipeline_.wait_full();
        for (; !loop.done(); loop.advance()) step(loop);
        v_pipeline_.release();
        dq_.end_work_tile(k_pipeline_, item());
      }
      Config::store_dkv(params_, item(), warp_, dk_, params_.score.scale,
                        shared_.store_stages[warp_], params_.dk, params_.dk_acc);
    }
  }

 private:
  // A CTA sends a step's dS only after both its consumers have finished the dQ of the step before.
  // So once that dS has arrived, the other stage of dS is free in both CTAs, and dscores_pipeline
  // needs no release.
  FAE_DEVICE void step(Loop const& loop) {
    PackedScores dscores = compute_dscores(loop);
    if (dq_.is_pending()) {
      typename Dq::Terms terms;
      dq_.start(terms);
      write_dscores(dscores);
      issue_dkv<kDType>(dk_, dscores, shared_.q[q_pipeline_.stage()]);
      dq_done_pipeline_.wait_full();
      dq_done_pipeline_.advance();
      wgmma_wait<1>(terms);
      send_dscores();
      dq_.write(terms, item());
      wgmma_wait<0>(dk_);
    } else {
      issue_dkv<kDType>(dk_, dscores, shared_.q[q_pipeline_.stage()]);
      write_dscores(dscores);
      send_dscores();
      wgmma_wait<0>(dk_);
    }
    q_pipeline_.release();
    dq_.defer(loop);
  }

  FAE_DEVICE PackedScores compute_dscores(Loop const& loop) {
    Fragment<Cfg::kTileQ> dprobs, weights;
    issue_key_by_query<kDType>(dprobs, shared_.v, shared_.dout[dout_pipeline_.wait_full()]);
    // The lse and the mask are already in the weights.
    typename Config::WorkInfo::Softmax softmax(params_, /*has_large_lse=*/false);
    item().place(softmax, params_, loop, Config::first_key(warp_), /*needs_mask=*/false);
    auto const delta = shared_.stats[q_pipeline_.wait_full()].delta_of(0, lane_);
    weights_pipeline_.wait_full();
    load_blocks(weights, shared_.weights[warp_].values, lane_);
    wgmma_wait<0>(dprobs);
    dout_pipeline_.release();
    PackedScores const dscores = softmax.score_gradient(weights, dprobs, delta);
    weights_pipeline_.release();
    return dscores;
  }

  FAE_DEVICE void write_dscores(PackedScores const& dscores) {
    shared_.dscores[dq_.dscores_pipeline().stage()].write(dscores, 16 * warp_, 0, lane_);
  }

  // Each warp copies its 16 rows of dS' to the other CTA, and expects as many bytes from there.
  FAE_DEVICE void send_dscores() {
    constexpr int kCount = 16 * Cfg::kTileQ;
    int const stage = dq_.dscores_pipeline().stage();
    Barrier& full = dq_.dscores_pipeline().full();
    fence_async_proxy();
    __syncwarp();
    if (is_elected_lane()) {
      full.arrive_and_expect_tx(kCount * sizeof(uint16_t));
      send_to_peer(shared_.peer_dscores[stage].values + warp_ * kCount,
                   shared_.dscores[stage].values + warp_ * kCount, kCount, full);
    }
    __syncwarp();
  }

  FAE_DEVICE auto const& item() const { return work_tiles_.current(); }

  BackwardParams const& params_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const lane_ = kept_lane_index();
  WorkConsumer<typename Config::WorkInfo> work_tiles_{shared_.work_pipeline};
  PipelineState<1> k_pipeline_{shared_.k_pipeline};
  PipelineState<1> v_pipeline_{shared_.v_pipeline};
  PipelineState<Cfg::kQStages> q_pipeline_{shared_.q_pipeline};
  PipelineState<Config::kDoutStages> dout_pipeline_{shared_.dout_pipeline};
  PipelineState<1> weights_pipeline_{shared_.weights_pipeline};
  PipelineState<1> dq_done_pipeline_{shared_.dq_done_pipeline};
  Dq dq_{params_, shared_, int(warp_), lane_};
  Fragment<Cfg::kHeadDim> dk_;
};

}  // namespace fae::sm90
