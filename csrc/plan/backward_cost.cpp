#include "plan/backward_cost.h"

#include <algorithm>
#include <cmath>

namespace fae {

BackwardCost::BackwardCost(BatchLayout const& layout, Sequence const& mean, Window window,
                           Kernel const& kernel, int sm_count)
    : tile_q_(kernel.tile_q), sm_count_(sm_count) {
  int const keys = mean.k.len;
  if (keys == 0) return;
  Mask const mask(window, mean);
  auto const steps_at = [&](int key) {
    int const first_key = key / kernel.tile_kv * kernel.tile_kv;
    return double(layout.group) *
           mask.query_tiles(first_key, kernel.tile_kv, tile_q_).visible.size();
  };
  double const samples[] = {steps_at(0), steps_at(keys / 2), steps_at(keys - 1)};
  key_tiles_ = double(layout.batch) * layout.k.heads * ceil_div(keys, kernel.tile_kv);
  tile_fill_ = std::min(1.0, double(keys) / kernel.tile_kv);
  mean_steps_ = (samples[0] + 2 * samples[1] + samples[2]) / 4;
  max_steps_ = std::ranges::max(samples);
  loops_shorten_ = samples[0] > samples[1] && samples[1] > samples[2] && !mask.slides();
}

// On an H200, this model's choice was within 6% of the best number of splits for four small calls.
double BackwardCost::time(int splits) const {
  constexpr double kRowsPerWorkTile = 64;  // to load K and V, and store dK and dV
  constexpr double kRowsPerPartial = 3;    // to write a partial and read it back, on the whole GPU
  auto const tile_time = [&](double steps) {
    return std::ceil(steps / splits) * tile_q_ + kRowsPerWorkTile;
  };
  double const work_tiles = key_tiles_ * splits;
  double const waves = work_tiles / sm_count_;
  double const busy =
      (mean_steps_ == max_steps_ ? std::ceil(waves) : waves) * tile_time(mean_steps_);
  return std::max(busy, tile_time(max_steps_)) +
         (splits > 1 ? work_tiles * tile_fill_ * kRowsPerPartial : 0);
}

int BackwardCost::best_splits(int max_splits) const {
  int best = 1;
  for (int splits = 2; splits <= max_splits; ++splits) {
    if (time(splits) < 0.97 * time(best)) best = splits;
  }
  return best;
}

// Without the gap, deterministic causal N=4096 takes over twice as long (H200).
int BackwardCost::heads_for_gap(int steps) const {
  // A short main loop cannot afford a long gap: 6 steps in a loop of 9 cost 8% (H200).
  double const gap = std::min<double>(steps, std::max(mean_steps_ / 5, 2.0));
  return int(std::ceil(gap * sm_count_ / std::max(mean_steps_, 2.0)));
}

}  // namespace fae
