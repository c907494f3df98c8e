// The first half of a backward step: from K, V, Q and dO to P' and dS', the factors of its sums.
#pragma once

#include "sm90/backward_block.cuh"
#include "sm90/backward_products.cuh"

namespace fae::sm90 {

template <int kQueries>
struct Factors {
  PackedFragment<kQueries> probs;    // of dV
  PackedFragment<kQueries> dscores;  // of dK and dQ
};

struct Stages {
  int k;
  int q;
};

// `place(softmax)` tells it where the fragment lies. No MMA runs after this.
template <class Row, class Place>
FAE_DEVICE Factors<Row::kTileQ> compute_factors(BackwardParams const& params,
                                                typename BackwardBlock<Row>::Shared const& shared,
                                                Stages stages, int group, int lane, Place place) {
  constexpr bool kMmasSubtract = BackwardBlock<Row>::kMmasSubtract;
  auto const& stats = shared.stats[stages.q];
  auto const lse = stats.lse_of(0, lane);
  typename BackwardItem<Row>::Softmax softmax(params, stats.has_large_lse);

  Fragment<Row::kTileQ> scores, dprobs;
  int const first_key = group * kGroupRows;
  start_key_by_query<Row::kDType>(scores, shared.k[stages.k], shared.q[stages.q], first_key);
  if constexpr (kMmasSubtract) stats.start_subtracting(Stat::lse, scores, lane);
  start_key_by_query<Row::kDType>(dprobs, shared.v, shared.dout[stages.q], first_key);
  if constexpr (kMmasSubtract) stats.start_subtracting(Stat::delta, dprobs, lane);
  place(softmax);

  finish_mmas<kMmasSubtract ? 2 : 1>(scores);
  auto const probs = softmax.probabilities(scores, lse);
  auto const delta = stats.delta_of(0, lane);
  finish_mmas<0>(dprobs);
  return {probs, softmax.score_gradient(scores, dprobs, delta)};
}

}  // namespace fae::sm90
