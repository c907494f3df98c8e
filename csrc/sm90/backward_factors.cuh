// The first half of a backward step: from K, V, Q and dO to P' and dS', the factors of its sums.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardFactors {
  using Block = BackwardBlock<Row>;
  using Softmax = typename Block::Item::Softmax;
  static constexpr int kQueries = Row::kTileQ;
  // Of 128 queries, half wait for `finish`, so that the MMAs of dQ can run beside their exps.
  static constexpr int kEarlyQueries = Block::kMmasSubtract ? 64 : kQueries;

 public:
  struct Stages {
    int k;
    int q;
  };

  PackedFragment<kQueries> probs;    // of dV
  PackedFragment<kQueries> dscores;  // of dK and dQ

  // `place(softmax)` tells it where the fragment lies. No MMA runs after this.
  template <class Place>
  FAE_DEVICE void start(BackwardParams const& params, typename Block::Shared const& shared,
                        Stages stages, int group, int lane, Place place) {
    auto const& stats = shared.stats[stages.q];
    if constexpr (Block::kMmasSubtract) {
      Softmax softmax(params, stats.has_large_lse());
      start_key_by_query(scores_, shared.k[stages.k], group, shared.q[stages.q]);
      stats.start_subtracting(Stat::lse, scores_, lane);
      start_key_by_query(dprobs_, shared.v, group, shared.dout[stages.q]);
      stats.start_subtracting(Stat::delta, dprobs_, lane);
      place(softmax);
      finish_mmas<2>(scores_);
      softmax.to_exponents(scores_, [&](int i) { return stats.large_lse(i, lane); });
      finish_mmas<0>(dprobs_);
      Softmax::template from_exponents<0, kEarlyQueries>(scores_, dprobs_, probs, dscores);
    } else {
      auto const lse = stats.template lse_of<kQueries>(0, lane);
      Softmax softmax(params, stats.has_large_lse);
      start_key_by_query(scores_, shared.k[stages.k], group, shared.q[stages.q]);
      start_key_by_query(dprobs_, shared.v, group, shared.dout[stages.q]);
      place(softmax);
      finish_mmas<1>(scores_);
      probs = softmax.probabilities(scores_, lse);
      auto const delta = stats.template delta_of<kQueries>(0, lane);
      finish_mmas<0>(dprobs_);
      dscores = softmax.score_gradient(scores_, dprobs_, delta);
    }
  }

  FAE_DEVICE void finish() {
    Softmax::template from_exponents<kEarlyQueries, kQueries>(scores_, dprobs_, probs, dscores);
  }

 private:
  template <class KeyTile, class QueryTile>
  static FAE_DEVICE void start_key_by_query(Fragment<kQueries>& result, KeyTile const& keys,
                                            int group, QueryTile const& queries) {
    start_mmas<Row::kDType>(Into::fresh, result,
                            keys.template operand<Sum::over_cols, kGroupRows>(group * kGroupRows),
                            queries.template operand<Sum::over_cols, kQueries>());
  }

  Fragment<kQueries> scores_;  // S' = K Q'
  Fragment<kQueries> dprobs_;  // dP' = V dO'
};

}  // namespace fae::sm90
