// The first half of a backward step: recomputes P' from K, Q and the lse, and derives dS' from it
// with V, dO and delta. Both stay in registers, as the A operands of dV and dK.
#pragma once

#include "kernels/sm90/backward/mma.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class ProbsAndDScores {
  using Config = BackwardConfig<Cfg>;
  static constexpr int kQueries = Cfg::kTileQ;
  // With 128 queries, those from kLate on are left to `finish`, so that their exponentials overlap
  // the MMAs of dQ. That gains 4% at head size 64 (H200).
  static constexpr int kLate = 64;

 public:
  struct Stages {
    int k;
    int q;
  };

  PackedFragment<kQueries> probs;    // for dV
  PackedFragment<kQueries> dscores;  // for dK and dQ

  FAE_DEVICE ProbsAndDScores(BackwardParams const& params,
                             typename Config::SharedStorage const& shared, Stages stages, int lane)
      : shared_(shared), stages_(stages), lane_(lane), softmax_(params, stats().has_large_lse) {}

  // `place(softmax)` tells the softmax where the fragment lies, and is called while the MMAs run.
  // All MMAs are complete when this returns.
  template <class Place>
  FAE_DEVICE void start(int first_key, Place place) {
    auto const lse = stats().lse_of(0, lane_);
    issue_key_by_query<Cfg::kDType>(scores_, shared_.k[stages_.k], shared_.q[stages_.q], first_key);
    if constexpr (Config::kMmasSubtract) stats().issue_subtraction(Stat::lse, scores_, lane_);
    issue_key_by_query<Cfg::kDType>(dprobs_, shared_.v, shared_.dout[stages_.q], first_key);
    if constexpr (Config::kMmasSubtract) stats().issue_subtraction(Stat::delta, dprobs_, lane_);
    place(softmax_);

    wgmma_wait<Config::kMmasSubtract ? 2 : 1>(scores_);
    probs = softmax_.template probabilities<kLate>(scores_, lse);
    auto const delta = stats().delta_of(0, lane_);
    wgmma_wait<0>(dprobs_);
    dscores = softmax_.template score_gradient<kLate>(scores_, dprobs_, delta);
  }

  FAE_DEVICE void finish() {
    if constexpr (kLate < kQueries) {
      softmax_.template finish<kLate>(scores_, dprobs_, stats().delta_of(0, lane_), probs, dscores);
    }
  }

 private:
  FAE_DEVICE auto const& stats() const { return shared_.stats[stages_.q]; }

  typename Config::SharedStorage const& shared_;
  Stages const stages_;
  int const lane_;
  typename Config::WorkInfo::Softmax softmax_;
  Fragment<kQueries> scores_;  // S' = K Q'
  Fragment<kQueries> dprobs_;  // dP' = V dO'
};

}  // namespace fae::sm90
