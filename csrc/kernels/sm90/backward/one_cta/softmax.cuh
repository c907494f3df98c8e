// The first half of a backward step: from K, V, Q and dO to P' and dS', the factors of its sums.
#pragma once

#include "kernels/sm90/backward/mma.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class ProbsAndDScores {
  using Config = BackwardConfig<Cfg>;
  static constexpr int kQueries = Cfg::kTileQ;
  // Of 128 queries, half wait for `finish`, so that the MMAs of dQ can run beside their exps. That
  // gains 4% at head size 64 (H200).
  static constexpr int kLate = 64;

 public:
  struct Stages {
    int k;
    int q;
  };

  PackedFragment<kQueries> probs;    // of dV
  PackedFragment<kQueries> dscores;  // of dK and dQ

  FAE_DEVICE ProbsAndDScores(BackwardParams const& params,
                             typename Config::SharedStorage const& shared, Stages stages, int lane)
      : shared_(shared), stages_(stages), lane_(lane), softmax_(params, stats().has_large_lse) {}

  // `place(softmax)` tells it where the fragment lies. No MMA runs after this.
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
