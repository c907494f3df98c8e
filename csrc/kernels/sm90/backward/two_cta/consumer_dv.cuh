// The dV consumer warpgroup of the two-CTA backward kernel. It computes S' = K Q', then P', and dV
// += P' dO. It keeps dV of the CTA's 64 keys in registers for a whole work tile.
#pragma once

#include "kernels/sm90/backward/two_cta/dq_reduce.cuh"

namespace fae::sm90 {

template <class Cfg>
class ConsumerDv {
  using Config = TwoCtaConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using Dq = DqReduce<Cfg, 0, Config::kDqColsOfDv>;
  using PackedScores = PackedFragment<Cfg::kTileQ>;
  static constexpr DType kDType = Cfg::kDType;

 public:
  // `warp` counts within the warpgroup.
  FAE_DEVICE ConsumerDv(BackwardParams const& params, typename Config::SharedStorage& shared,
                        int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
    for (; work_tiles_.next(); work_tiles_.release_current()) {
      dv_.clear();
      Loop loop = item().loop;
      auto const step_mask = item().step_mask(Config::half());
      dq_.begin_work_tile(item());
      if (!loop.done()) k_pipeline_.wait_full();
      for (; !loop.done(); loop.advance()) step(loop, step_mask.needs_mask(loop));
      weights_pipeline_.wait_empty();
      Config::store_dkv(params_, item(), warp_, dv_, params_.dropout.keep_scale,
                        shared_.weights[warp_].stage, params_.dv, params_.dv_acc);
      if (dq_.is_pending()) dq_.end_work_tile(k_pipeline_, item());
    }
  }

 private:
  FAE_DEVICE void step(Loop const& loop, bool needs_mask) {
    PackedScores probs = compute_probs(loop, needs_mask);
    if (dq_.is_pending()) {
      typename Dq::Terms terms;
      dq_.start(terms);
      issue_dkv<kDType>(dv_, probs, shared_.dout[dout_pipeline_.wait_full()]);
      wgmma_wait<1>(terms);
      dq_done_pipeline_.publish();
      dq_.write(terms, item());
      wgmma_wait<0>(dv_);
    } else {
      issue_dkv<kDType>(dv_, probs, shared_.dout[dout_pipeline_.wait_full()]);
      wgmma_wait<0>(dv_);
    }
    dout_pipeline_.release();
    dq_.defer(loop);
  }

  // Also passes the weights of dS to the dK consumer.
  FAE_DEVICE PackedScores compute_probs(Loop const& loop, bool needs_mask) {
    int const stage = q_pipeline_.wait_full();
    Fragment<Cfg::kTileQ> scores;
    issue_key_by_query<kDType>(scores, shared_.k, shared_.q[stage]);
    auto const lse = shared_.stats[stage].lse_of(0, lane_);
    typename Config::WorkInfo::Softmax softmax(params_, shared_.stats[stage].has_large_lse);
    item().place(softmax, params_, loop, Config::first_key(warp_), needs_mask);
    wgmma_wait<0>(scores);
    PackedScores const probs = softmax.probabilities(scores, lse);
    q_pipeline_.release();
    weights_pipeline_.wait_empty();
    store_blocks(scores, shared_.weights[warp_].values, lane_);
    weights_pipeline_.publish();
    return probs;
  }

  FAE_DEVICE auto const& item() const { return work_tiles_.current(); }

  BackwardParams const& params_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const lane_ = kept_lane_index();
  WorkConsumer<typename Config::WorkInfo> work_tiles_{shared_.work_pipeline};
  PipelineState<1> k_pipeline_{shared_.k_pipeline};
  PipelineState<Cfg::kQStages> q_pipeline_{shared_.q_pipeline};
  PipelineState<Config::kDoutStages> dout_pipeline_{shared_.dout_pipeline};
  PipelineState<1> weights_pipeline_{shared_.weights_pipeline};
  PipelineState<1> dq_done_pipeline_{shared_.dq_done_pipeline};
  Dq dq_{params_, shared_, int(warp_), lane_};
  Fragment<Cfg::kHeadDimV> dv_;
};

}  // namespace fae::sm90
